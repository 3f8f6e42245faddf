"""A tensor that shows the tracer a batch's shape, and holds no data."""

import torch
from torch import Tensor


def stand_in(like: Tensor, axis: int, rows: int, device: torch.device) -> Tensor:
    """A tensor like ``like``, but with ``rows`` entries on ``axis``, that takes the memory of one number."""
    shape = list(like.shape)
    shape[axis] = rows
    return torch.empty((), dtype=like.dtype, device=device).expand(shape)
