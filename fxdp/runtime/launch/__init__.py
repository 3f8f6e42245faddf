"""Launching a stage of a program on all replicas.

Every stage goes through one `Launch`. It runs each replica's code, whose chunks Inductor may have compiled, unless the
step gives it a back end that replays CUDA graphs of that code.
"""
