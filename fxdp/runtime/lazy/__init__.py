"""Lazy tensors: large results that stay in shards on their devices until something reads them."""
