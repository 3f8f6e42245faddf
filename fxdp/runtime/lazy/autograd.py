"""Gathering and scattering as autograd nodes that copy nothing between devices. The gradient between them is lazy."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.links import send
from fxdp.devices.streams import are_default_streams
from fxdp.runtime.lazy import tensor as lazy
from fxdp.runtime.lazy.memory import Spreader
from fxdp.runtime.lazy.one_hot import expect_one_hot
from fxdp.runtime.lazy.operators import LazyOperand
from fxdp.runtime.lazy.sent import Placement
from fxdp.runtime.unreached import skip_hooks
from fxdp.runtime.weights.buckets import is_plain


def may_stay(shards: Sequence[Tensor], dim: int) -> bool:
    """Whether a lazy tensor could hold ``shards``."""
    if not is_plain(shards[0]):
        return False
    has_entries = sum(shard.shape[dim] for shard in shards) > 1 and any(shard.numel() for shard in shards)
    return has_entries and len({shard.device.type for shard in shards}) == 1


def gather_with(make: Callable[[], Tensor], shards: Sequence[Tensor], dim: int) -> Tensor:
    """The tensor that ``make`` builds of ``shards``, with a backward that takes a lazy gradient as it lies."""
    return _torch.apply_directly(_LazyGather, make, dim, *shards)


def gather_lazily(
    shards: Sequence[Tensor], dim: int, order: Sequence[int] | None, spreader: Spreader, copies: Sequence[Tensor] = ()
) -> Tensor:
    """The lazy tensor that ``shards`` make up along ``dim``. It holds their ``copies``, or else the shards themselves.

    Nothing may write to what it holds.
    """
    whole: Any = gather_with(lambda: lazy.lazy_tensor(copies or shards, dim, order, spreader), shards, dim)
    expect_one_hot(lazy.memory_of(whole))
    return whole


def scatter_as(value: Tensor, found: LazyOperand, spreader: Spreader) -> Sequence[Tensor]:
    """Shards that are known to hold ``value``, and whose gradients reach it as a lazy tensor."""
    return _LazyScatter.apply(value, found, spreader)[1:]


def scatter_lazily(value: Any, dim: int, placement: Placement) -> Sequence[Tensor] | None:
    """The shards of ``value``, if it is a lazy tensor that lies as ``placement`` asks."""
    found = lazy.shards_of(value) if lazy.split_axis(value) == dim else None
    if found is None or found.placement != list(placement):
        return None
    return scatter_as(value, found, lazy.memory_of(value).spreader)


class _LazyGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], dim: int, *shards: Tensor) -> Tensor:
        ctx.dim, ctx.placement = dim, LazyOperand(shards, dim).placement
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (2 + len(ctx.placement))
        shards = None if _torch.is_being_watched() else scatter_lazily(grad, ctx.dim, ctx.placement)
        if shards is None:
            devices, lengths = zip(*ctx.placement, strict=True)
            shards = list(map(send, _dense(lazy.plain(grad)).split(lengths, ctx.dim), devices))
        return None, None, *shards


class _LazyScatter(torch.autograd.Function):
    """Hands out the shards of a lazy tensor.

    Autograd runs a node on the stream of its first output, and takes the address of a gradient that goes from there to
    another stream. The first shard may lie on any device, so an empty tensor on the lazy tensor's own comes before it.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, found: LazyOperand, spreader: Spreader) -> tuple[Tensor, ...]:
        ctx.dim, ctx.spreader, ctx.value = found.axis, spreader, weakref.ref(value)
        ctx.outlines = [(shard.shape, shard.device) for shard in found.shards]
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=spreader.home), *(shard.detach() for shard in found.shards)

    @staticmethod
    def backward(ctx: Any, _: None, *grads: Tensor | None) -> tuple[Tensor | None, None, None]:
        known = next((grad for grad in grads if grad is not None), None)
        if known is None:
            skip_hooks(ctx.value())
            return None, None, None
        shards = [
            torch.zeros(shape, dtype=known.dtype, device=device) if grad is None else _dense(grad)
            for grad, (shape, device) in zip(grads, ctx.outlines, strict=True)
        ]
        is_followed = _torch.is_being_watched() or _torch.is_batched(known)
        if is_followed or not are_default_streams(device for _, device in ctx.outlines):
            return torch.cat([send(shard, ctx.spreader.home) for shard in shards], ctx.dim), None, None
        return _lazy_gradient(shards, ctx.dim, ctx.spreader), None, None


def _lazy_gradient(shards: Sequence[Tensor], dim: int, spreader: Spreader) -> Tensor:
    """The lazy tensor that ``shards`` make up. Where they are expanded, as a sum's gradient is, it is expanded too."""
    is_expanded = [axis != dim and not any(own.stride(axis) for own in shards) for axis in range(shards[0].dim())]
    if torch.is_grad_enabled() or not any(is_expanded):  # a second derivative tells the entries apart
        return gather_lazily(shards, dim, None, spreader)
    once = tuple(slice(1 if flag else None) for flag in is_expanded)
    shape = [size if flag else -1 for size, flag in zip(shards[0].shape, is_expanded, strict=True)]
    return gather_lazily([shard[once] for shard in shards], dim, None, spreader).expand(shape)


def _dense(grad: Tensor) -> Tensor:
    return grad if grad.layout == torch.strided else grad.to_dense()  # which vmap would refuse for a dense one
