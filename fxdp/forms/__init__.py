"""The ways in which a call can be spread: as one graph, in islands, or by replicas of the model."""
