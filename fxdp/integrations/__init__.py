"""Frameworks that choose their devices themselves. Each is imported only by the module that serves it."""
