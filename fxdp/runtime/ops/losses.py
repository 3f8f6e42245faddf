"""The terms and denominators of the standard losses.

These functions reduce nothing, so the passes can add up the shards' terms before they divide.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxdp.costs import cost_model


def cross_entropy_in_pieces(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Unreduced ``cross_entropy``, a few rows at a time. CUDA graphs would hold temporaries the size of the logits."""
    if input.dim() > 2 and input.stride(1) == 1 and target.shape == (len(input), *input.shape[2:]):
        # Transposed logits: torch's kernel for an inner class axis gives each softmax only a few threads.
        rows = input.movedim(1, -1).flatten(0, -2)
        return cross_entropy_in_pieces(rows, target.flatten(), **options).view(target.shape)
    costs = cost_model(input.device)
    count = min(-(-input.nbytes // costs.loss_piece_bytes), costs.loss_pieces)
    if count < 2 or input.dim() != 2 or target.shape[:1] != input.shape[:1]:
        return F.cross_entropy(input, target, **options)
    pieces = zip(input.chunk(count), target.chunk(count), strict=True)
    return torch.cat([F.cross_entropy(logits, labels, **options) for logits, labels in pieces])


def target_weights(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """What each class label adds to the denominator of a mean ``cross_entropy`` or ``nll_loss``."""
    counted = target != ignore_index
    if weight is None:
        return counted
    return weight[torch.where(counted, target, 0).long()] * counted
