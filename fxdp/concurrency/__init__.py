"""Locks that survive a fork, and holding Ctrl-C back."""
