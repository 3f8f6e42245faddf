"""The ATen operators that a lazy tensor runs on its shards: pointwise ones, and those in the backward of a view."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.links import send
from fxdp.runtime.weights.buckets import is_plain

aten = torch.ops.aten


class Operand(NamedTuple):
    """A lazy operand, as its shards and the axis along which they join."""

    shards: Sequence[Tensor]
    axis: int

    @property
    def placement(self) -> list[tuple[torch.device, int]]:
        return [(shard.device, shard.shape[self.axis]) for shard in self.shards]


def runs_on_shards(op: Any) -> bool:
    return op in _RULES or _is_pointwise(op)


def run_on_shards(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Operand | None:
    """The result of ``op``, among whose arguments each lazy tensor is an `Operand`; ``None`` if it needs the whole."""
    return _RULES.get(op, _pointwise)(op, args, kwargs)


@functools.cache
def _is_pointwise(op: Any) -> bool:
    schema = _torch.schema(op)
    is_pure = not schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags and not _torch.is_composite(op)
    return torch.Tag.pointwise in op.tags and is_pure and [str(result.type) for result in schema.returns] == ["Tensor"]


def _pointwise(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Operand | None:
    first = next((value for value in args if isinstance(value, Operand)), None)
    if first is None or any(isinstance(value, (Operand, Tensor)) for value in kwargs.values()):
        return None
    axis = first.axis - first.shards[0].dim()  # from the end, as broadcasting counts
    if not all(_fits(value, first, axis) for value in args):
        return None
    results = [op(*own, **kwargs) for own in zip(*(_parts(value, first, axis) for value in args), strict=True)]
    return Operand(results, results[0].dim() + axis)


def _fits(value: Any, first: Operand, axis: int) -> bool:
    """Whether ``value`` can meet the shards of ``first``, for less than it costs to gather those."""
    if isinstance(value, Operand):
        return value.axis - value.shards[0].dim() == axis and value.placement == first.placement
    if not isinstance(value, Tensor):
        return True
    if not is_plain(value):
        return False
    if value.requires_grad and torch.is_grad_enabled():  # its gradient would be lazy, and may go to native code
        return False
    if value.device != first.shards[0].device:
        return value.is_cpu and not value.dim()
    if _is_broadcast(value, axis):
        return value.nbytes <= first.shards[0].nbytes
    return value.shape[axis] == sum(length for _, length in first.placement)


def _is_broadcast(value: Tensor, axis: int) -> bool:
    return value.dim() < -axis or value.shape[axis] == 1


def _parts(value: Any, first: Operand, axis: int) -> Sequence[Any]:
    if isinstance(value, Operand):
        return value.shards
    devices, lengths = zip(*first.placement, strict=True)
    if not isinstance(value, Tensor) or value.device != devices[0]:
        return [value] * len(devices)
    pieces = [value] * len(devices) if _is_broadcast(value, axis) else value.split(lengths, axis)
    return list(map(send, pieces, devices))


def _cast(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Operand | None:
    options = dict(kwargs)
    return _pointwise(op, args, options) if options.pop("device", None) in (None, args[0].shards[0].device) else None


def _cat(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Operand | None:
    (first, *others), dim = args[0], args[1] if len(args) > 1 else 0
    if not all(isinstance(value, Operand) for value in args[0]) or dim % first.shards[0].dim() == first.axis:
        return None
    if any((value.axis, value.placement) != (first.axis, first.placement) for value in others):
        return None
    return Operand([op(shards, dim) for shards in zip(*(value.shards for value in args[0]), strict=True)], first.axis)


def _pad_with_zeros(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Operand | None:
    """The backward of ``slice`` or ``select``, which is given the whole shape of the tensor that was indexed."""
    grad, shape, dim, *rest = args
    axis = grad.axis + (op is aten.select_backward.default and dim % len(shape) <= grad.axis)
    lengths = [length for _, length in grad.placement]
    if shape[axis] != sum(lengths):
        return None
    if dim % len(shape) == axis:  # a slice that took everything
        return Operand([shard.clone() for shard in grad.shards], axis)
    shapes = ([*shape[:axis], length, *shape[axis + 1 :]] for length in lengths)
    return Operand([op(shard, own, dim, *rest) for shard, own in zip(grad.shards, shapes, strict=True)], axis)


_RULES = {
    _torch.CAST: _cast,
    aten.cat.default: _cat,
    aten.slice_backward.default: _pad_with_zeros,
    aten.select_backward.default: _pad_with_zeros,
}
