"""torchvision: deformable convolution, and the pooling of boxes."""

import math
from typing import Any

import torch
from torch import Tensor

from fxdp.declared.counts import count_operators
from fxdp.declared.registry import declare
from fxdp.runtime.lazy.functions import SPREAD_BY_HAND
from fxdp.runtime.ops.box_pooling import pool_boxes


def _multiply_adds(input: Tensor, weight: Tensor, offset: Tensor, *_: Any) -> int:
    return offset.shape[0] * math.prod(offset.shape[2:]) * weight.numel()


count_operators("torchvision", {"deform_conv2d": _multiply_adds})  # the others select boxes or pool
if hasattr(torch.ops.torchvision, "deform_conv2d"):  # torchvision can be built without its operators
    declare(
        torch.ops.torchvision.deform_conv2d,
        {"input": 0, "offset": 0, "mask": 0},
        multiply_adds=_multiply_adds,
        is_replayable=True,
    )
    SPREAD_BY_HAND[torch.ops.torchvision.roi_align] = pool_boxes
