"""Passes that replace single operations by forms that spread better."""
