"""Reductions over the batch, as a partial result per shard and a combine.

A ``partial_*`` function reduces ``dims`` of one shard and keeps them with size 1. Its ``combine_*`` takes the
partial results stacked along a new first axis. Plain autograd through the pair gives one device's gradient.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Dims = tuple[int, ...]


def widen(x: Tensor) -> Tensor:
    """Cast half precision up, since it overflows in a long sum."""
    return x.to(_accumulator(x))


def _accumulator(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() or x.is_complex() else torch.int64


def _count(x: Tensor, dims: Dims, like: Tensor) -> Tensor:
    return torch.full_like(like, math.prod(x.shape[dim] for dim in dims))


def finish(result: Any, dropped: Dims, dtypes: Sequence[torch.dtype]) -> Any:
    """Give a combined result the shape and the types that the original operator returns, and not as a view."""
    if isinstance(result, Tensor):
        return result.squeeze(dropped).to(dtypes[0], copy=True)
    return tuple(part.squeeze(dropped).to(dtype, copy=True) for part, dtype in zip(result, dtypes, strict=True))


def partial_sum(x: Tensor, dims: Dims) -> Tensor:
    return x.sum(dims, keepdim=True, dtype=_accumulator(x))


def partial_nansum(x: Tensor, dims: Dims) -> Tensor:
    return x.nansum(dims, keepdim=True, dtype=_accumulator(x))


def partial_count(x: Tensor, dims: Dims) -> Tensor:
    return partial_sum(x != 0, dims)


def partial_count_zeros(x: Tensor, dims: Dims) -> Tensor:
    return partial_sum(x == 0, dims)


def combine_sum(partials: Tensor) -> Tensor:
    return partials.sum(0)


def combine_any(partials: Tensor) -> Tensor:
    return partials.sum(0) > 0


def combine_none(partials: Tensor) -> Tensor:
    return partials.sum(0) == 0


def partial_mean(x: Tensor, dims: Dims) -> Tensor:
    total = partial_sum(x, dims)
    return torch.stack([total, _count(x, dims, total)])


def combine_mean(partials: Tensor) -> Tensor:
    total, count = partials.sum(0)
    return total / count.detach()


def partial_norm(x: Tensor, dims: Dims, order: float) -> Tensor:
    """The sum of powers. The shard's own norm has no second derivative where the shard is all zero."""
    return (widen(x) if order % 2 == 0 else widen(x).abs()).pow(order).sum(dims, keepdim=True)


def combine_norm(partials: Tensor, order: float) -> Tensor:
    return _root(partials.sum(0), order)


def _root(x: Tensor, order: float) -> Tensor:
    zero = x == 0  # torch's norm and std have gradient 0 there, where a root has none
    return x.masked_fill(zero, 1).pow(1 / order).masked_fill(zero, 0)


def partial_moments(x: Tensor, dims: Dims) -> Tensor:
    variance, mean = torch.var_mean(widen(x), dims, correction=0, keepdim=True)
    return torch.stack([variance, mean, _count(x, dims, mean)])


def combine_var_mean(partials: Tensor, correction: float) -> tuple[Tensor, Tensor]:
    """Pools centred moments, which unlike a sum of squares do not cancel when the mean is large."""
    variances, means, counts = partials.unbind(1)
    counts = counts.detach()
    total = counts.sum(0)
    origin = means[0].detach().nan_to_num(0, 0, 0)  # so that a constant has a variance of exactly zero
    mean = origin + (counts * (means - origin)).sum(0) / total
    squares = (counts * (variances + (means - mean).square())).sum(0)
    return squares / (total - correction).clamp(min=0), mean


def combine_std_mean(partials: Tensor, correction: float) -> tuple[Tensor, Tensor]:
    variance, mean = combine_var_mean(partials, correction)
    return _root(variance, 2), mean


def combine_var(partials: Tensor, correction: float) -> Tensor:
    return combine_var_mean(partials, correction)[0]


def combine_std(partials: Tensor, correction: float) -> Tensor:
    return combine_std_mean(partials, correction)[0]


def partial_extreme(x: Tensor, dims: Dims, largest: bool) -> Tensor:
    """The extreme and how often it occurs, since ties share the gradient evenly over the whole batch."""
    extreme = x.amax(dims, keepdim=True) if largest else x.amin(dims, keepdim=True)
    wide = widen(extreme)
    return torch.stack([wide, (x == extreme).sum(dims, keepdim=True).to(wide.dtype)])


def combine_extreme(partials: Tensor, largest: bool) -> Tensor:
    extremes, ties = partials.unbind(1)
    best = extremes.detach().amax(0) if largest else extremes.detach().amin(0)
    if not extremes.requires_grad:
        return best
    winners = ties.detach() * (extremes == best)
    return _WithSlopes.apply(extremes, best, winners / winners.sum(0))


class _WithSlopes(torch.autograd.Function):
    """``value``, whose derivative by each of ``parts`` is given. Arithmetic would turn infinities into NaN."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, value: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad * ctx.saved_tensors[0], None, None


def partial_arg_extreme(x: Tensor, dims: Dims, largest: bool) -> Tensor:
    """The extreme along one axis, its index, and the length of the axis. Doubles hold all three exactly."""
    values, indices = x.max(dims[0], keepdim=True) if largest else x.min(dims[0], keepdim=True)
    wide = values.double() if x.is_floating_point() else values.long()
    return torch.stack([wide, indices.to(wide.dtype), _count(x, dims, wide)])


def combine_arg_extreme(partials: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    extremes, indices, lengths = partials.unbind(1)
    values, shard = extremes.max(0) if largest else extremes.min(0)
    positions = (indices + lengths.cumsum(0) - lengths).detach()
    return values, positions.gather(0, shard[None])[0]
