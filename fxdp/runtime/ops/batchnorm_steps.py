"""Whole-batch BatchNorm as three operators, for ``compile=True``. Inductor fuses two of them with their neighbours.

Each shard's `moments` end one stage. The next stage starts with `normalize`, which pools the moments of all shards.
"""

from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.runtime.ops.batchnorm_kernels import Formula, Fused, along_channels, shifted
from fxdp.runtime.ops.reductions import Dims, widen


def moments(x: Tensor, eps: float) -> Tensor:
    """A table with one entry: each channel's mean, inverse standard deviation and number of values."""
    return partial_moments(x, (), eps)[None]


def partial_moments(x: Tensor, dims: Dims, eps: float) -> Tensor:
    """One shard's entry in the table of `moments`. The table of the whole batch has an entry for each shard."""
    mean, scale = Formula.moments(x, eps) if _is_watched(x) else _Moments.apply(x, eps)
    return torch.stack([mean, scale, torch.full_like(mean, x.numel() // x.shape[1])])


def all_entries(table: Tensor) -> Tensor:
    return table


def update_running(table: Tensor, mean: Tensor, variance: Tensor, momentum: float, eps: float) -> None:
    table = table.detach()
    _kernels_for(table).pool(table[:, 0], table[:, 1], table[:, 2, 0], eps, (mean, variance, momentum))


def normalize(x: Tensor, table: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    means, scales, counts = table.unbind(1)
    shares, origin = (counts / counts.sum(0)).detach(), means[0].detach()  # a constant keeps exactly its value as mean
    mean = origin + (shares * (means - origin)).sum(0)
    scale = (shares * (scales**-2 + (means - mean) ** 2)).sum(0).rsqrt()
    gain, shift = scale if weight is None else scale * weight, torch.zeros_like(mean) if bias is None else bias
    return (shifted if _is_watched(x) else _Shifted.apply)(x, mean, gain, shift)


def _is_watched(x: Tensor) -> bool:
    """Whether forward-mode AD or a ``torch.func`` transform may have to see ordinary operators."""
    return not _torch.is_fake(x) and _torch.is_being_watched()


def _kernels_for(x: Tensor) -> type[Formula]:
    return Fused if x.is_cuda and not _torch.is_fake(x) else Formula


class _Moments(torch.autograd.Function):
    """`Formula.moments`, whose backward takes one pass over ``x`` instead of computing the mean again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, *(results := _kernels_for(x).moments(x, eps)))
        return results

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_scale: Tensor) -> tuple[Tensor, None]:
        x, mean, scale = ctx.saved_tensors
        count = x.numel() // x.shape[1]
        mean, shift, slope = along_channels(x, mean, of_mean / count, of_scale * scale * scale * scale / count)
        return (shift - (widen(x) - mean) * slope).to(x.dtype), None


class _Shifted(torch.autograd.Function):
    """`shifted`, which saves ``x`` itself and no copy in single precision."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        ctx.save_for_backward(x, mean, gain)
        return shifted(x, mean, gain, shift)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, mean, gain = ctx.saved_tensors
        of_shift, of_gain = Formula.gradient_sums(grad, x, mean, gain, gain)
        return (grad * along_channels(x, gain)[0]).to(x.dtype), -gain * of_shift, of_gain, of_shift
