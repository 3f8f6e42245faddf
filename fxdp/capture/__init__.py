"""Capturing a call as one graph with TorchDynamo."""
