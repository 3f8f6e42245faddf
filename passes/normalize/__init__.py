"""Passes that turn Dynamo's graph into one flat graph of plain calls."""
