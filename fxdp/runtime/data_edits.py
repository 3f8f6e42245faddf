"""Passing edits through ``.data`` on to the replicas' copies, so that backward sees them as it does on one device."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.runtime import later_edits
from fxdp.runtime.buckets import is_plain
from fxdp.runtime.later_edits import Copies, Copy, Cut, Original
from fxdp.runtime.lazy.memory import Geometry
from fxdp.runtime.lazy.tensor import memory_of, plain, split_axis


class _Source:
    """A tensor that was copied. Its memory may outlive it, as that of a view does."""

    def __init__(self, tensor: Tensor, on_free: Callable | None = None) -> None:
        self._tensor, self._storage = weakref.ref(tensor), weakref.ref(tensor.untyped_storage(), on_free)
        self._dtype, self._geometry = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def now(self) -> Tensor | None:
        tensor, storage = self._tensor(), self._storage()
        if tensor is not None or storage is None:
            return tensor
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._geometry)


class _Entry(NamedTuple):
    """Some copies of one tensor.

    Attributes:
        source: ``None`` while it is a lazy tensor in shards.
        given: The tensor itself and its version, unless it is a weight in the store, which has a check of its own.
    """

    source: _Source | None
    cut: Cut
    copies: Sequence[Tensor]
    given: tuple[weakref.ref, int] | None


class DataEdits:
    """The copies that one call has made, and the tensors whose ``.data`` its plain code has used.

    Args:
        is_opened: Whether the call runs any plain code.
    """

    def __init__(self, devices: Sequence[torch.device], is_opened: bool) -> None:
        self.is_opened, self._devices = is_opened, devices
        self._copies: dict[int, _Entry] = {}
        self._numbers = itertools.count()
        self._touched: list[Any] = []  # kept alive, with the memory that they had
        self._exposed: weakref.WeakSet = weakref.WeakSet()  # memory that was touched before any copy was made
        self._static: dict[int, Callable[[], bool] | None] = {}
        self._nodes: set[Any] = set()

    def touch(self, tensor: Any) -> None:
        """Note that the memory of ``tensor`` may be written without autograd seeing it."""
        if isinstance(tensor := plain(tensor), Tensor) and is_plain(tensor):
            if self._copies:
                self._touched.append((tensor, tensor.untyped_storage()))
            else:
                self._exposed.add(tensor.untyped_storage())

    def add(self, source: Tensor, cut: Cut, copies: Sequence[Tensor], is_stored: bool) -> None:
        """Remember ``copies`` until their source's memory is freed, after which nobody can edit it."""
        number, table = next(self._numbers), self._copies
        with _torch.without_torch_function():
            given = None if is_stored or source.is_inference() else (weakref.ref(source), *_torch.versions([source]))
        entry = _Entry(None, cut, copies, given)  # type: ignore[arg-type]
        if split_axis(source) is not None:
            self._add_once_gathered(number, source, entry)
        elif is_plain(source):
            if self._exposed and (storage := source.untyped_storage()) in self._exposed:
                self._touched.append((source, storage))
            table[number] = entry._replace(source=_Source(source, lambda _: table.pop(number, None)))

    def _add_once_gathered(self, number: int, source: Any, entry: _Entry) -> None:
        """Keep a place in the order for a lazy tensor, which nobody can edit while it lies in shards."""
        table, geometry, memory = self._copies, Geometry.of(source), memory_of(source)
        table[number] = entry
        forget = weakref.finalize(memory, table.pop, number, None)

        def add(whole: Tensor) -> None:
            if forget.detach() and number in table:
                gathered = _Source(whole.as_strided(*geometry), lambda _: table.pop(number, None))
                table[number] = table[number]._replace(source=gathered)

        memory.on_gather.append(add)

    def add_static(self, tensor: Tensor, is_read: Callable[[], bool] | None) -> None:
        """Note memory that outlives its use. Backward reads it while ``is_read`` says so, and without that never."""
        storage = _torch.storage_id(tensor)
        self._static[storage] = is_read or self._static.get(storage)

    def add_results(self, results: Iterable[Any]) -> None:
        """Note results of the replicas, behind which backward reads the copies."""
        self._nodes.update(value.grad_fn for value in results if isinstance(value, Tensor) and value.grad_fn)

    def finish(self, before_write: Callable[[Tensor], None], reachable: Sequence[Any] | None = None) -> None:
        """Copy again whatever may have been edited, and have backward do the same for later edits.

        ``before_write`` is shown each copy that is written now. ``reachable``, if known, is all that the script has.
        """
        self._refill(before_write)
        found = self._still_given() if self._nodes else []
        self._copies.clear()  # the copies that are still alive are now those that backward has saved
        self._touched.clear()
        saved = [(t, version, own) for source, version, own in found if (t := source()) is not None and own.are_saved]
        if saved and reachable is not None:
            memory = {_memory_id(value) for value in reachable if isinstance(value, Tensor)}
            saved = [entry for entry in saved if _memory_id(entry[0]) in memory]
        originals = [Original(*entry) for entry in saved if entry[0].device == self._devices[0]]
        if originals:
            later_edits.guard(originals, self._nodes, self._devices)
        self._nodes.clear()

    def _refill(self, before_write: Callable[[Tensor], None]) -> None:
        touched = {_torch.storage_id(tensor) for tensor, _ in self._touched}
        for original, cut, copies, _ in list(self._copies.values()) if touched else ():
            if original and (source := original.now()) is not None and _torch.storage_id(source) in touched:
                for part, copy in zip(cut(source.data), copies, strict=True):
                    if part.shape == copy.shape:
                        before_write(copy)
                        later_edits.overwrite(copy, part)
                        touched.add(_torch.storage_id(copy))  # it may have been copied in turn

    def _still_given(self) -> list[tuple[Callable[[], Tensor | None], int, Copies]]:
        """Each source that is no copy itself, with its version and all that was copied from it. None is kept alive."""
        by_source = defaultdict(list)
        for entry in list(self._copies.values()):
            if entry.given:
                by_source[id(entry.given[0]())].append(entry)
        copied = {id(copy) for entries in by_source.values() for entry in entries for copy in entry.copies}
        roots = [entry for source, entries in by_source.items() if source not in copied for entry in entries]
        return [(*entry.given, self._describe(entry, by_source)) for entry in roots]  # type: ignore[misc]

    def _describe(self, entry: _Entry, by_source: dict[int, list[_Entry]]) -> Copies:
        parts = []
        for copy in entry.copies:
            further = [self._describe(own, by_source) for own in by_source.pop(id(copy), ())]
            parts.append(Copy(self._if_saved(copy, entry), further))
        return Copies(entry.cut, parts)

    def _if_saved(self, copy: Tensor, entry: _Entry) -> Callable[[], Tensor | None]:
        source = entry.source.now() if entry.source else None
        if not is_plain(copy) or (source is not None and _torch.storage_id(source) == _torch.storage_id(copy)):
            return lambda: None
        if (storage := _torch.storage_id(copy)) not in self._static:
            return _Source(copy).now
        if (is_read := self._static[storage]) is None:
            return lambda: None
        memory = _torch.without_ownership(copy)  # after a capture, the tensor's own storage goes back to the pool
        return lambda: memory if is_read() else None


def _memory_id(tensor: Any) -> int | None:
    if split_axis(tensor) is not None:
        return id(memory_of(tensor))
    return _torch.storage_id(tensor) if is_plain(tensor := plain(tensor)) else None


current_edits: ContextVar[DataEdits | None] = ContextVar("current_edits", default=None)


def run_following_edits(run: Callable[[], Any], given: Sequence[Any], devices: Sequence[torch.device]) -> Any:
    """Run a program, and follow the edits to ``given`` and to its results. An island leaves that to its call."""
    if current_edits.get() is not None or not torch.is_grad_enabled() or _torch.is_being_watched():
        return run()
    token = current_edits.set(edits := DataEdits(devices, is_opened=False))
    try:
        results = run()
    finally:
        current_edits.reset(token)
    with _torch.without_torch_function():
        edits.finish(lambda _: None, reachable=[*given, *results])
    return results


@contextmanager
def not_following_edits() -> Iterator[None]:
    """Leave out the copies within a capture, whose memory later ones take over."""
    token = current_edits.set(None)
    try:
        yield
    finally:
        current_edits.reset(token)


def is_in_opened_model() -> bool:
    return (edits := current_edits.get()) is not None and edits.is_opened


def follow_edits(source: Tensor, copies: Sequence[Tensor], cut: Cut | None = None, is_stored: bool = False) -> None:
    """Note that backward may read ``copies`` in place of ``source``, or of its parts by ``cut``.

    ``is_stored`` says that they are a weight's copies in the store.
    """
    if (edits := current_edits.get()) is not None and torch.is_grad_enabled():
        count = len(copies)
        edits.add(source, cut or (lambda whole: [whole] * count), copies, is_stored)


def follow_results(results: Iterable[Any]) -> None:
    if (edits := current_edits.get()) is not None:
        edits.add_results(results)
