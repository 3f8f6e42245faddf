"""Pooling a detector's boxes from feature maps, each box on the device that has its image."""

import bisect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxdp.devices.naming import as_current
from fxdp.runtime.shards import Shards, Split


def pool_boxes(function: Callable, split: Split, features: Tensor, boxes: Tensor, *settings: Any) -> Tensor:
    """Return ``function(features, boxes, *settings)``, or ``NotImplemented`` unless the boxes are sorted by image.

    Each row of ``boxes`` begins with the number of its image. The host waits for these numbers.
    """
    is_usual = boxes.dim() == 2 and boxes.shape[1] == 5 and boxes.is_floating_point() and boxes.device == split.home
    if not is_usual or not len(boxes) or split.rows > 2 / torch.finfo(boxes.dtype).eps:
        return NotImplemented
    images = boxes.detach()[:, 0].tolist()
    if not all(map(float.__le__, [0.0, *images], [*images, split.rows - 1.0])):
        return NotImplemented
    bounds = [*(bisect.bisect_left(images, start) for start in split.starts), len(images)]

    def cut(whole: Tensor) -> Shards:
        parts = [whole[first:stop].clone() for first, stop in itertools.pairwise(bounds)]
        for part, start in zip(parts[1:], split.starts[1:], strict=True):
            part[:, 0].sub_(start)
        return parts

    pooled = []
    for own, own_boxes in zip(split.scatter(features), split.scatter_by(boxes, cut), strict=True):
        with as_current(own.device):
            pooled.append(function(own, own_boxes, *settings))
    return split.gather(pooled)
