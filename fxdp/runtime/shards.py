"""Sending a batch to the replicas in shards, and putting their results together again.

A `Split` makes all copies of the user's tensors other than a stage's weights. They are differentiable, and backward
finds them as the originals are by then, so an operator that uses a `Split` needs to do nothing about later edits.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.devices import links
from fxdp.runtime.conditions import Conditions
from fxdp.runtime.copies.broadcast import broadcast
from fxdp.runtime.copies.later_edits import Cut
from fxdp.runtime.copies.record import copy_parts, join_parts, own_copy
from fxdp.runtime.lazy.autograd import gather_lazily, gather_with, may_stay, scatter_as, scatter_lazily
from fxdp.runtime.lazy.memory import Spreader
from fxdp.runtime.lazy.operators import LazyOperand
from fxdp.runtime.lazy.sent import Placement, SentOperands
from fxdp.runtime.lazy.tensor import LazyTensor, plain
from fxdp.runtime.profiling import profiled
from fxdp.runtime.weights.buckets import is_plain
from fxdp.runtime.weights.store import WeightStore

Shards = Sequence[Tensor]


def has_axis(tensor: Tensor, axis: int) -> bool:
    return -tensor.dim() <= axis < tensor.dim()


def has_rows(value: object, axis: int, rows: int) -> bool:
    return isinstance(value, Tensor) and has_axis(value, axis) and value.shape[axis] == rows


@dataclass(frozen=True)
class Split:
    """How many rows of one batch go to each device.

    Attributes:
        conditions: What the call may use.
        lends: Every replica copies its inputs into static memory, so they are handed over where they lie.
        send: Copies a tensor to a device. Use it only for values that the user cannot reach, such as statistics.
        spreader: Serves the functions of lazy results; without one, all results are plain.
        store: Where `replicate` keeps its copies of weights from call to call, if anywhere.
        is_pure: The program writes to nothing and is not replayed, so it may share its shards with lazy tensors.
        follows: The `home` of a split that was taken from a lazy tensor, which may have no rows on that device.
        origins: The small results of this call that were joined and will be scattered again, by ``id``. Each comes
            with the shards that it was joined from, so that scattering it sends nothing.
    """

    devices: tuple[torch.device, ...]
    sizes: tuple[int, ...]
    conditions: Conditions = field(default_factory=Conditions.now, compare=False, repr=False)
    lends: bool = field(default=False, compare=False)
    send: Callable[..., Tensor] = field(default=links.send, compare=False, repr=False)
    spreader: Spreader | None = field(default=None, compare=False, repr=False)
    store: WeightStore | None = field(default=None, compare=False, repr=False)
    is_pure: bool = field(default=False, compare=False, repr=False)
    follows: torch.device | None = field(default=None, compare=False, repr=False)
    origins: dict[int, tuple[Tensor, LazyOperand]] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, rows: int, devices: Sequence[torch.device], shares: Sequence[float], least: int = 1) -> "Split":
        """Sizes in proportion to ``shares``, on as many devices as can have ``least`` rows each."""
        count = max(1, min(len(devices), rows // least))
        ideal = [rows * share / sum(shares[:count]) for share in shares[:count]]
        sizes = [max(min(least, rows), int(size)) for size in ideal]
        while sum(sizes) < rows:
            sizes[max(range(count), key=lambda i: ideal[i] - sizes[i])] += 1
        while sum(sizes) > rows:
            sizes[max((i for i in range(count) if sizes[i] > least), key=lambda i: sizes[i] - ideal[i])] -= 1
        return cls(tuple(devices[:count]), tuple(sizes))

    @property
    def home(self) -> torch.device:
        """The device of the user's tensors."""
        return self.follows or self.devices[0]

    @property
    def rows(self) -> int:
        return sum(self.sizes)

    @property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.sizes[:-1])]

    def without_lazy_results(self) -> "Split":
        return replace(self, spreader=None, origins={}) if self.spreader else self

    def scatter(self, value: "Tensor | Sharded", dim: int = 0, outer: int = 1) -> Shards:
        """Copy each device's rows to it. Axis ``dim`` is ``outer`` blocks that each hold the whole batch."""
        if isinstance(value, Sharded):
            if (value.split, value.dim, 1) == (self, dim, outer):
                return value.parts
            value = self.gather(value.parts, value.dim)
        cut = functools.partial(self._cut, dim=dim, outer=outer)
        if outer == 1 and (parts := self._where_it_lies(value, dim)) is not None:
            return copy_parts(value, lambda _: parts, cut)
        if outer == 1 and self.is_pure and self.spreader and not value.requires_grad and is_plain(plain(value)):
            return self._scatter_once(plain(value), dim, self.spreader.operands)
        return self.scatter_by(value, cut)

    def _scatter_once(self, value: Tensor, dim: int, operands: SentOperands) -> Shards:
        """Scatter a tensor whose copies an earlier function may have made, and a later one may use."""
        storage = _torch.storage_id(value)

        def cut(whole: Tensor) -> Shards:
            operands.forget(storage)  # an edit is about to be passed on to the copies
            return self._cut(whole, dim, 1)

        with profiled("scatter"):
            return copy_parts(value, lambda _: operands.shards(value, dim, self._placement(value, dim)), cut)

    def _placement(self, value: Tensor, dim: int) -> Placement:
        per_row = value.shape[dim] // self.rows
        return [(device, size * per_row) for device, size in zip(self.devices, self.sizes, strict=True)]

    def scatter_by(self, value: Tensor, cut: Cut) -> Shards:
        """Copy the parts that ``cut`` makes of ``value`` to the devices, one to each."""
        with profiled("scatter"):
            return copy_parts(plain(value), lambda whole: self._send(cut(whole)), cut)

    def _where_it_lies(self, value: Tensor, dim: int) -> Shards | None:
        """The shards of a lazy tensor or of this call's own result, if they lie where this split wants them."""
        _, origin = self.origins.pop(id(value), (None, None))
        if origin is None and (type(value) is not LazyTensor or self.conditions.is_watched):
            return None
        placement = self._placement(value, dim)
        if origin and self.spreader and (origin.axis, origin.placement) == (dim, placement):
            return scatter_as(value, origin, self.spreader)
        return scatter_lazily(value, dim, placement)

    def _cut(self, value: Tensor, dim: int, outer: int) -> Shards:
        per_row = value.shape[dim] // (outer * self.rows)
        lengths = [size * per_row for size in self.sizes]
        if outer == 1:
            parts = value.split(lengths, dim)
        else:
            # The axes keep their order in memory, on which it depends whether a later reshape is a view.
            order = sorted(range(value.dim()), key=value.stride().__getitem__, reverse=True)
            at, back = order.index(dim), [order.index(axis) for axis in range(value.dim())]
            blocks = value.permute(order).unflatten(at, (outer, per_row * self.rows)).split(lengths, at + 1)
            parts = tuple(block.flatten(at, at + 1).permute(back) for block in blocks)
        return parts

    def scatter_row_numbers(self, numbers: Tensor, dim: int = 0, outer: int = 1) -> Shards:
        """Scatter ``arange(rows)`` for use as an index into the batch, which each shard counts from zero."""
        return [part - start for part, start in zip(self.scatter(numbers, dim, outer), self.starts, strict=True)]

    def replicate(self, value: Tensor) -> Shards:
        """Copy the whole of ``value`` to each device."""
        if self.store and value.device == self.home and _is_weight(value):
            return [own[0] for own in self.replicate_weights([value])]
        count = len(self.devices)
        return self.scatter_by(value, lambda whole: [whole] * count)

    def replicate_weights(self, weights: Sequence[Tensor]) -> list[list[Tensor]]:
        """For each device, ``weights`` on it, which may only be read. They travel together in buckets."""
        return [list(weights), *broadcast(weights, dict(enumerate(self.devices[1:], 1)), self.store)]

    def _send(self, parts: Shards) -> Shards:
        if self.lends and not parts[0].requires_grad:
            return parts
        return [self.send(part, device, copy=True) for part, device in zip(parts, self.devices, strict=True)]

    def gather(
        self,
        parts: Shards,
        dim: int = 0,
        outer: int = 1,
        order: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        lazy: bool = False,
        returns: bool = False,
        is_final: bool = True,
        copies: Shards | None = None,
    ) -> Tensor:
        """The inverse of `scatter`, in fresh memory on the first device.

        If ``lazy``, a large one stays in shards. ``returns`` says that it will be scattered again, unchanged.
        ``order`` lists the axes from the slowest in memory to the fastest, where that is not the usual order.
        Unless it ``is_final``, the shards may still be written to. If `copy_for_gathers` has made ``copies`` of them,
        the values are taken from those.
        """
        if order is not None and _is_usual(parts[0]) and not parts[0].permute(*order).is_contiguous():
            order = None  # it was that of a fake tensor, and the real kernel has made another

        def join_plainly(parts: Shards) -> Tensor:
            return self._join([self.send(part, self.home, dtype=dtype) for part in parts], dim, outer, order)

        def join(parts: Shards) -> Tensor:
            if lazy and self.spreader and outer == 1 and self.is_lazy(parts, dim):
                values = copies or [part.detach().clone() for part in parts if not self.is_pure]
                return gather_lazily(parts, dim, order, self.spreader, values)
            if copies:  # here and below, a view could not be written to afterwards
                return gather_with(lambda: self._join(copies, dim, outer, order).data, parts, dim)
            if not (lazy and returns and outer == 1 and self._may_stay(parts, dim)):
                return join_plainly(parts)
            whole = gather_with(lambda: join_plainly(parts).data, parts, dim)
            self.origins[id(whole)] = whole, LazyOperand([part.detach().clone() for part in parts], dim)
            return whole

        cut: Cut = functools.partial(self._cut, dim=dim, outer=outer)
        if outer == 1:  # the shards of a selection have other lengths than the batch's
            cut = functools.partial(torch.split, split_size_or_sections=[part.shape[dim] for part in parts], dim=dim)
        with profiled("gather"):
            return join_parts(parts, join, cut if is_final else None)

    def is_lazy(self, parts: Shards, dim: int) -> bool:
        """Whether a result that may be lazy is large enough to stay in these shards, and can."""
        is_large = self.spreader is not None and sum(part.nbytes for part in parts) > self.spreader.costs.plain_bytes
        return is_large and self._may_stay(parts, dim)

    def _may_stay(self, parts: Shards, dim: int) -> bool:
        return self.spreader is not None and (len(parts) > 1 or self.follows is not None) and may_stay(parts, dim)

    def _join(self, parts: Shards, dim: int, outer: int, order: Sequence[int] | None) -> Tensor:
        if order is not None:
            whole = self._join([part.permute(*order) for part in parts], order.index(dim), outer, None)
            return whole.permute(*(order.index(axis) for axis in range(len(order))))
        if outer == 1:
            return unpacking_first(torch.cat(list(parts), dim))[0]
        blocks = [part.unflatten(dim, (outer, part.shape[dim] // outer)) for part in parts]
        return unpacking_first(torch.cat(blocks, dim + 1))[0].flatten(dim, dim + 1)

    def keep(self, parts: Shards) -> Shards:
        """The shards where they lie, but in fresh memory: a CUDA graph will overwrite its own."""
        return list(map(own_copy, parts))

    def gather_partials(self, parts: Shards) -> Tensor:
        """Each replica's partial result, stacked on the first device."""

        def stack(parts: Shards) -> Tensor:
            return unpacking_first(torch.stack([self.send(part, self.home) for part in parts]))[0]

        with profiled("gather"):
            return join_parts(parts, stack, None)


def unpacking_first(*tensors: Tensor) -> Shards:
    """Have a checkpoint recompute before backward reaches the replicas, whose threads would each begin it at once."""
    if _torch.saved_tensor_hooks() is None or not any(tensor.requires_grad for tensor in tensors):
        return tensors
    return _Unpack.apply(*tensors)


class _Unpack(torch.autograd.Function):
    """Changes nothing, but saves an empty tensor and unpacks it in backward."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Shards:
        ctx.save_for_backward(tensors[0].new_empty(0))
        ctx.set_materialize_grads(False)
        results = tuple(tensor.detach() for tensor in tensors)  # the tensors themselves would come back as views
        ctx.mark_non_differentiable(*(r for r, wanted in zip(results, ctx.needs_input_grad, strict=True) if not wanted))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Shards:
        _ = ctx.saved_tensors
        return grads


@dataclass(frozen=True)
class Sharded:
    """A batch whose shards already lie on their devices."""

    parts: Shards
    split: Split
    dim: int


def _is_weight(value: Tensor) -> bool:
    """Whether it is a parameter or an equal part of one, such as an expert's matrix. Other views could be countless."""
    if type(_torch.base_of(value)) is nn.Parameter:
        return value.numel() > 0 and not value.storage_offset() % value.numel()
    return type(value) is nn.Parameter


def _is_usual(value: Tensor) -> bool:
    """Whether it is contiguous or channels-last, which ``torch.cat`` keeps."""
    return value.is_contiguous() or value.is_contiguous(memory_format=torch.channels_last)
