"""The copies that a call makes of the user's tensors.

On one device, backward reads a saved tensor as it is by then, and so sees an edit that was made through ``.data`` after
forward. Replicas work on copies, so fxdp must pass such edits on. The functions in ``record`` that make a copy also
record it, and no other code needs to know how edits are found.
"""
