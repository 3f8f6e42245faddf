"""Where a model's tensors lie."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor, nn


def tensors_of(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    return chain(module.parameters(recurse), module.buffers(recurse))


def other_device(model: nn.Module, home: torch.device) -> torch.device | None:
    """Where the weights of ``model`` are, if none of them is on ``home``."""
    found = None
    for tensor in tensors_of(model):
        if tensor.device == home:
            return None
        found = found or tensor.device
    return found
