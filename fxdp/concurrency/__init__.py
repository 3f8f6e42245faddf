"""Locks that survive a fork, context variables, and holding Ctrl-C back."""
