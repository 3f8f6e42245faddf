"""Passing edits through ``.data`` on to the replicas' copies, so that backward sees them as it does on one device."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.links import copy_into
from fxdp.runtime.buckets import is_plain
from fxdp.runtime.lazy.memory import Geometry
from fxdp.runtime.lazy.tensor import memory_of, plain, split_axis

# Gives the parts of a tensor that its copies were made from.
Cut = Callable[[Tensor], Sequence[Tensor]]


class _Source:
    """A tensor that was copied. Its memory may outlive it, as that of a view does."""

    def __init__(self, tensor: Tensor, on_free: Callable) -> None:
        self._tensor, self._storage = weakref.ref(tensor), weakref.ref(tensor.untyped_storage(), on_free)
        self._dtype, self._geometry = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def now(self) -> Tensor | None:
        tensor, storage = self._tensor(), self._storage()
        if tensor is not None or storage is None:
            return tensor
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._geometry)


class DataEdits:
    """The copies that the islands of one call have made, and the tensors whose ``.data`` its plain code has used."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[_Source | None, Cut, Sequence[Tensor]]] = {}
        self._numbers = itertools.count()
        self._touched: list[Any] = []  # kept alive, with the memory that they had
        self._exposed: weakref.WeakSet = weakref.WeakSet()  # memory that was touched before any copy was made

    def touch(self, tensor: Any) -> None:
        """Note that the memory of ``tensor`` may be written without autograd seeing it."""
        if isinstance(tensor := plain(tensor), Tensor) and is_plain(tensor):
            if self._copies:
                self._touched.append((tensor, tensor.untyped_storage()))
            else:
                self._exposed.add(tensor.untyped_storage())

    def add(self, source: Tensor, cut: Cut, copies: Sequence[Tensor]) -> None:
        """Remember ``copies`` until their source's memory is freed, after which nobody can edit it."""
        number, table = next(self._numbers), self._copies
        if split_axis(source) is not None:
            self._add_once_gathered(number, source, cut, copies)
        elif is_plain(source):
            if self._exposed and (storage := source.untyped_storage()) in self._exposed:
                self._touched.append((source, storage))
            table[number] = _Source(source, lambda _: table.pop(number, None)), cut, copies

    def _add_once_gathered(self, number: int, source: Any, cut: Cut, copies: Sequence[Tensor]) -> None:
        """Keep a place in the order for a lazy tensor, which nobody can edit while it lies in shards."""
        table, geometry, memory = self._copies, Geometry.of(source), memory_of(source)
        table[number] = None, cut, copies
        forget = weakref.finalize(memory, table.pop, number, None)

        def add(whole: Tensor) -> None:
            if forget.detach() and number in table:
                gathered = _Source(whole.as_strided(*geometry), lambda _: table.pop(number, None))
                table[number] = gathered, *table[number][1:]

        memory.on_gather.append(add)

    def finish(self, before_write: Callable[[Tensor], None]) -> None:
        """Copy again whatever may have been edited. ``before_write`` is shown each copy first."""
        touched = {_torch.storage_id(tensor) for tensor, _ in self._touched}
        for original, cut, copies in list(self._copies.values()) if touched else ():
            if original and (source := original.now()) is not None and _torch.storage_id(source) in touched:
                for part, copy in zip(cut(source.data), copies, strict=True):
                    if part.shape == copy.shape:
                        before_write(copy)
                        copy_into(copy.data, part)
                        touched.add(_torch.storage_id(copy))  # it may have been copied in turn
        self._copies.clear()
        self._touched.clear()


current_edits: ContextVar[DataEdits | None] = ContextVar("current_edits", default=None)


def follow_edits(source: Tensor, copies: Sequence[Tensor], cut: Cut | None = None) -> None:
    """Within an island, note that backward may read ``copies`` in place of ``source``, or of its parts by ``cut``."""
    if (edits := current_edits.get()) is not None and torch.is_grad_enabled():
        edits.add(source, cut or (lambda whole: [whole] * len(copies)), copies)
