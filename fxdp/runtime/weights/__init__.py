"""Giving the replicas their weights, and summing their gradients.

`ReplicaWeights` is the one interface for both. The user's parameters on the first device are the only master copy, and
the first replica reads them where they lie.
"""
