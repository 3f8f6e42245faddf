"""The denominators that the standard losses divide by."""

import torch
from torch import Tensor


def target_weights(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """What each class label adds to the denominator of a mean ``cross_entropy`` or ``nll_loss``."""
    counted = target != ignore_index
    if weight is None:
        return counted
    return weight[torch.where(counted, target, 0).long()] * counted
