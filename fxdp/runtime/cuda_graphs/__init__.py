"""Replaying the stages of a program as CUDA graphs."""
