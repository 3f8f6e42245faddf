"""A call's arguments, and which of them hold the batch."""
