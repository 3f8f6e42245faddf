"""Bringing the replicas' sequences to one length."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxdp.errors import FxdpError
from fxdp.runtime.shards import Split, has_axis


def follows_rows(parts: Sequence[Tensor], split: Split, axis: int) -> bool:
    """Whether all parts have the same number of entries per sample on ``axis``."""
    first = parts[0]
    if not all(part.dim() == first.dim() for part in parts) or not has_axis(first, axis):
        return False
    pairs = zip(parts, split.sizes, strict=True)
    return all(part.shape[axis] * split.sizes[0] == first.shape[axis] * size for part, size in pairs)


def lengths_differ(parts: Sequence[Tensor], axis: int) -> bool:
    """Whether the parts differ on any other axis than ``axis``."""
    return len({part.movedim(axis, 0).shape[1:] for part in parts}) > 1


def pad_to_longest(parts: Sequence[Tensor], axis: int, value: float, name: str) -> Sequence[Tensor]:
    """Append ``value`` on every axis but ``axis``, up to the longest part."""
    if not lengths_differ(parts, axis):
        return parts
    dtype = parts[0].dtype
    if not (dtype.is_floating_point or dtype.is_complex) and torch.tensor(value).to(dtype).item() != value:
        raise FxdpError(
            f"fxdp cannot pad {name} with {value}, which {dtype} cannot hold. Give each output a value of its own, "
            'as in pad_value={"tokens": 1, "mask": False}.'
        )
    longest = [max(lengths) for lengths in zip(*(part.shape for part in parts), strict=True)]

    def pad(part: Tensor) -> Tensor:
        missing = [wanted - length for wanted, length in zip(longest, part.shape, strict=True)]
        missing[axis] = 0
        return F.pad(part, [width for count in reversed(missing) for width in (0, count)], value=value)

    return [pad(part) for part in parts]


def first_token(tokens: Any) -> int | None:
    """The first of some token ids, which come as a number, a list or a tensor."""
    return None if tokens is None else next(iter(torch.as_tensor(tokens).flatten().tolist()), None)
