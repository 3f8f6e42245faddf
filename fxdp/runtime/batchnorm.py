"""Training-mode BatchNorm in three steps, between which the shards' statistics can meet."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxdp.runtime.reductions import Dims, widen

_FUNCTIONAL = inspect.signature(F.batch_norm)
_BUILTIN = ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps")


def training_arguments(function: Callable | str, args: Sequence, kwargs: Mapping) -> dict[str, Any] | None:
    """The arguments by name, if this is a call of BatchNorm on the batch's own statistics."""
    if function is F.batch_norm:
        bound = _FUNCTIONAL.bind(*args, **kwargs)
        bound.apply_defaults()
        named = dict(bound.arguments)
    elif function is torch.batch_norm:
        named = dict(zip(_BUILTIN, args, strict=False)) | dict(kwargs)
    else:
        return None
    return named if named["training"] else None


def statistics_dims(rank: int) -> Dims:
    return (0, *range(2, rank))


def row_moments(x: Tensor) -> Tensor:
    """Per row and channel, the means of 1, of the values and of their squares, on a new last axis.

    Rows then pool by a plain sum, which costs the host least. Double precision keeps the variance from cancelling.
    """
    variance, mean = torch.var_mean(widen(x)[..., None], tuple(range(2, x.dim() + 1)), correction=0, keepdim=True)
    mean = mean.double()
    return torch.cat([torch.ones_like(mean), mean, variance + mean.square()], -1)


def _pooled(sums: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    mean, square = sums[..., 1] / sums[..., 0], sums[..., 2] / sums[..., 0]
    dtype = torch.promote_types(dtype, torch.float32)
    return mean.to(dtype), (square - mean.square()).clamp(min=0).to(dtype)


def update_from_sums(mean: Tensor, variance: Tensor, sums: Tensor, count: int, momentum: float) -> None:
    update_running(mean, variance, *_pooled(sums.detach(), mean.dtype), count, momentum)


def normalize_by_sums(x: Tensor, sums: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    return normalize(x, *_pooled(sums, x.dtype), weight, bias, eps)


@torch.no_grad()
def update_running(
    running_mean: Tensor, running_var: Tensor, mean: Tensor, variance: Tensor, count: int, momentum: float
) -> None:
    running_mean.mul_(1 - momentum).add_(mean.flatten(), alpha=momentum)
    running_var.mul_(1 - momentum).add_(variance.flatten(), alpha=momentum * count / (count - 1))


def normalize(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """``mean`` and ``variance`` have the rank of ``x``."""
    scale = (variance + eps).rsqrt()
    if weight is not None:
        scale = scale * weight.view(scale.shape)
    result = (widen(x) - mean) * scale
    if bias is not None:
        result = result + bias.view(scale.shape)
    return result.to(x.dtype)
