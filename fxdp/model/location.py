"""Telling whether a model has been moved off its first device."""

from itertools import chain

import torch
from torch import nn


def other_device(model: nn.Module, home: torch.device) -> torch.device | None:
    """Where the weights of ``model`` are, if none of them is on ``home``."""
    found = None
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.device == home:
            return None
        found = found or tensor.device
    return found
