"""The ATen operators that a lazy tensor runs on its shards: pointwise ones, and those in the backward of a view."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.links import send
from fxdp.runtime.lazy.memory import Spreader
from fxdp.runtime.weights.buckets import is_plain

aten = torch.ops.aten


class LazyOperand(NamedTuple):
    """A lazy operand, as its shards and the axis along which they join."""

    shards: Sequence[Tensor]
    axis: int

    @property
    def placement(self) -> list[tuple[torch.device, int]]:
        return [(shard.device, shard.shape[self.axis]) for shard in self.shards]

    def along(self, axis: int) -> "LazyOperand":
        """The same tensor, split along ``axis`` if it has a single shard, for which any axis will do."""
        return LazyOperand(self.shards, axis) if len(self.shards) == 1 else self


def runs_on_shards(op: Any) -> bool:
    return op in _RULES or _is_pointwise(op)


def run_on_shards(op: Any, args: Sequence[Any], kwargs: dict[str, Any], spreader: Spreader) -> LazyOperand | None:
    """The result of ``op``, whose lazy arguments are each a `LazyOperand`; ``None`` if it needs the whole."""
    return _RULES.get(op, _pointwise)(op, args, kwargs, spreader)


@functools.cache
def _is_pointwise(op: Any) -> bool:
    schema = _torch.schema(op)
    is_pure = not schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags and not _torch.is_composite(op)
    return torch.Tag.pointwise in op.tags and is_pure and [str(result.type) for result in schema.returns] == ["Tensor"]


def _pointwise(op: Any, args: Sequence[Any], kwargs: dict[str, Any], spreader: Spreader) -> LazyOperand | None:
    first = next((value for value in args if isinstance(value, LazyOperand)), None)
    if first is None or any(isinstance(value, (LazyOperand, Tensor)) for value in kwargs.values()):
        return None
    axis = first.axis - first.shards[0].dim()  # from the end, as broadcasting counts
    if not all(_fits(value, first, axis, spreader.home) for value in args):
        return None
    parts = [_parts(value, first, axis, spreader) for value in args]
    results = [op(*own, **kwargs) for own in zip(*parts, strict=True)]
    return LazyOperand(results, results[0].dim() + axis)


def _fits(value: Any, first: LazyOperand, axis: int, home: torch.device) -> bool:
    """Whether ``value`` can meet the shards of ``first``, for less than it costs to gather those."""
    if isinstance(value, LazyOperand):
        return value.axis - value.shards[0].dim() == axis and value.placement == first.placement
    if not isinstance(value, Tensor):
        return True
    if not is_plain(value) or not value.numel():  # a lazy tensor is never empty
        return False
    if value.requires_grad and torch.is_grad_enabled():  # its gradient would be lazy, and may go to native code
        return False
    if value.device != home:
        return value.is_cpu and not value.dim()
    if _is_broadcast(value, axis):
        return value.nbytes <= first.shards[0].nbytes
    return value.shape[axis] == sum(length for _, length in first.placement)


def _is_broadcast(value: Tensor, axis: int) -> bool:
    return value.dim() < -axis or value.shape[axis] == 1


def _parts(value: Any, first: LazyOperand, axis: int, spreader: Spreader) -> Sequence[Any]:
    if isinstance(value, LazyOperand):
        return value.shards
    if not isinstance(value, Tensor) or value.device != spreader.home:
        return [value] * len(first.shards)
    if _is_broadcast(value, axis):
        return [send(value, shard.device) for shard in first.shards]
    return spreader.operands.shards(value, axis, first.placement)


def _cast(op: Any, args: Sequence[Any], kwargs: dict[str, Any], spreader: Spreader) -> LazyOperand | None:
    options = dict(kwargs)
    return _pointwise(op, args, options, spreader) if options.pop("device", None) in (None, spreader.home) else None


def _cat(op: Any, args: Sequence[Any], kwargs: dict[str, Any], spreader: Spreader) -> LazyOperand | None:
    if not all(isinstance(value, LazyOperand) for value in args[0]):
        return None
    first, *others = args[0]
    dim = (args[1] if len(args) > 1 else 0) % first.shards[0].dim()
    if dim != first.axis and all((value.axis, value.placement) == (first.axis, first.placement) for value in others):
        return LazyOperand([op(own, dim) for own in zip(*(value.shards for value in args[0]), strict=True)], first.axis)
    return _join_entries([value.along(dim) for value in args[0]], dim, spreader)


def _stack(op: Any, args: Sequence[Any], kwargs: dict[str, Any], spreader: Spreader) -> LazyOperand | None:
    """The backward of a loop over the rows, each of which lies on one device."""
    if not all(isinstance(value, LazyOperand) and len(value.shards) == 1 for value in args[0]):
        return None
    dim = (args[1] if len(args) > 1 else 0) % (args[0][0].shards[0].dim() + 1)
    return _join_entries([LazyOperand([value.shards[0].unsqueeze(dim)], dim) for value in args[0]], dim, spreader)


def _join_entries(operands: Sequence[LazyOperand], axis: int, spreader: Spreader) -> LazyOperand | None:
    """Concatenate along the split axis, if each shard lies where the whole would have it, as those of chunks do."""
    shards = [shard for operand in operands for shard in operand.shards]
    kinds = {(shard.dtype, shard.dim(), shard.shape[:axis], shard.shape[axis + 1 :]) for shard in shards}
    if len(kinds) > 1 or any(operand.axis != axis for operand in operands):
        return None
    starts = [0, *itertools.accumulate(shard.shape[axis] for shard in shards)]
    groups = []
    for device, entries in _usual_entries(starts[-1], spreader):
        groups.append([shard for shard, start in zip(shards, starts, strict=False) if start in entries])
        if entries.stop not in starts or any(shard.device != device for shard in groups[-1]):
            return None
    return LazyOperand([torch.cat(group, axis) for group in groups], axis)


def _usual_entries(length: int, spreader: Spreader) -> list[tuple[torch.device, range]]:
    """Which of ``length`` entries each device usually has. A gradient of only some entries does not show that."""
    devices, lengths = zip(*spreader.usual_placement(length), strict=True)
    bounds = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return list(zip(devices, itertools.starmap(range, bounds), strict=True))


def _pad_with_zeros(op: Any, args: Sequence[Any], kwargs: dict[str, Any], spreader: Spreader) -> LazyOperand | None:
    """The backward of ``slice`` or ``select``, which is given the whole shape of the tensor that was indexed."""
    grad, shape, dim, *rest = args
    dim %= len(shape)
    if op is aten.select_backward.default:  # as a slice of one entry
        grad = LazyOperand([shard.unsqueeze(dim) for shard in grad.shards], grad.axis + (dim <= grad.axis))
        rest = [rest[0] % shape[dim], rest[0] % shape[dim] + 1, 1]
    entries = range(shape[dim])[slice(*rest)]
    if len(entries) == shape[dim]:
        return LazyOperand([shard.clone() for shard in grad.shards], grad.axis)
    if dim == 0 and (padded := _pad_entries(grad.along(dim), dim, entries, shape[dim], spreader)):
        return padded
    if dim == grad.axis and len(grad.shards) > 1:
        return _pad_entries(grad, dim, entries, shape[dim], spreader)
    shapes = ([*shard.shape[:dim], shape[dim], *shard.shape[dim + 1 :]] for shard in grad.shards)
    pairs = zip(grad.shards, shapes, strict=True)
    return LazyOperand([aten.slice_backward(shard, own, dim, *rest) for shard, own in pairs], grad.axis)


def _pad_entries(grad: LazyOperand, axis: int, entries: range, length: int, spreader: Spreader) -> LazyOperand | None:
    """Zeros with ``length`` entries on ``axis``, of which ``entries`` are ``grad``, if its shards lie there."""
    usual, position = _usual_entries(length, spreader), functools.partial(bisect.bisect_left, entries)
    taken = [entries[position(own.start) : position(own.stop)] for _, own in usual]
    placement = [(device, len(part)) for (device, _), part in zip(usual, taken, strict=True) if part]
    if (axis, placement) != (grad.axis, grad.placement):
        return None
    given, like, shards = iter(grad.shards), grad.shards[0], []
    for (device, own), part in zip(usual, taken, strict=True):
        shards.append(like.new_zeros([*like.shape[:axis], len(own), *like.shape[axis + 1 :]], device=device))
        if part:
            aten.slice(shards[-1], axis, part[0] - own.start, part[-1] + 1 - own.start, part.step).copy_(next(given))
    return LazyOperand(shards, axis)


_RULES = {
    _torch.CAST: _cast,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.slice_backward.default: _pad_with_zeros,
    aten.select_backward.default: _pad_with_zeros,
}
