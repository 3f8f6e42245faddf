"""Passes that cut the analysed graph into stages and write the parallel program."""
