"""The back end that replays a launch as CUDA graphs.

A replay reads and writes static memory, which the next call overwrites. Nothing in it is ever handed to the user, and
only one call at a time may use a pool of it.
"""
