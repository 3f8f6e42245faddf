"""Taking a detector's loss, which loops over the images, on the devices that have their predictions."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxdp.devices.naming import as_current
from fxdp.runtime.shards import Shards, Split


def mean_over_images(function: Callable, split: Split, predictions: Tensor, head: Any, *lists: Shards) -> Tensor:
    """Return ``function(predictions, head, *lists)``, which is a mean of one term for each image.

    Each list has a vector of indices for each image, or else the result is ``NotImplemented``.
    """
    if not all(len(vectors) == split.rows and _are_indices(vectors, split.home) for vectors in lists):
        return NotImplemented
    terms = []
    for shard, *own in zip(split.scatter(predictions), *(_scatter(split, vectors) for vectors in lists), strict=True):
        with as_current(shard.device):
            terms.append(function(shard, head, *own) * (len(shard) / split.rows))
    return split.gather_partials(terms).sum(dtype=terms[0].dtype)


def _are_indices(values: Sequence[Any], device: torch.device) -> bool:
    return all(type(own) is Tensor and (own.device, own.dtype, own.ndim) == (device, torch.long, 1) for own in values)


def _scatter(split: Split, vectors: Shards) -> list[Shards]:
    """Give each device the vectors of its images, in one copy."""
    bounds = itertools.pairwise([*split.starts, split.rows])
    lengths = [[len(vector) for vector in vectors[start:stop]] for start, stop in bounds]
    cut = functools.partial(torch.split, split_size_or_sections=list(map(sum, lengths)))
    parts = split.scatter_by(torch.cat(list(vectors)), cut)
    return [part.split(own) for part, own in zip(parts, lengths, strict=True)]
