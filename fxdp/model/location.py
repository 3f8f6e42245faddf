"""Where a model's tensors lie."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor, nn


def tensors_of(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    """The parameters and buffers. A model's own ``parameters`` may take no argument, or leave some out."""
    return chain(nn.Module.parameters(module, recurse), nn.Module.buffers(module, recurse))


def other_device(model: nn.Module, home: torch.device) -> torch.device | None:
    """Where the weights of ``model`` are, if none of them is on ``home``."""
    found = None
    for tensor in tensors_of(model):
        if tensor.device == home:
            return None
        found = found or tensor.device
    return found
