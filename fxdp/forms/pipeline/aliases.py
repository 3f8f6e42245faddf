"""Keeping a tensor and its copies on other devices equal, where one device would have a single tensor.

On one device ``a.to(b.device)`` is ``a``. In a model that fxdp has placed it is a copy, so a write to either has to
reach the other. A graph cannot do that, and `fxdp.passes.analysis.moved_values` leaves such code to plain Python.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.links import send
from fxdp.devices.redirect import ASSIGNMENTS, operands_in
from fxdp.runtime.copies.later_edits import overwrite
from fxdp.runtime.copies.record import WeakTensor
from fxdp.runtime.weights.buckets import is_plain

_CHANGE_SHAPE = frozenset(["t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "resize_"])
_CHANGE_NO_VALUE = frozenset(["requires_grad_", "detach_", "share_memory_"])


def _has_memory(tensor: Tensor) -> bool:
    """Within a ``torch.func`` transform, a tensor may look plain and have no storage."""
    return is_plain(tensor) and not _torch.is_transforming()


class _Pair(NamedTuple):
    original: Tensor
    copy: WeakTensor
    storages: tuple[int, int]


class Aliases:
    """The copies of one call that stand for their originals. Each is forgotten when its memory is freed.

    Attributes:
        writes: How many writes it has been shown.
    """

    def __init__(self) -> None:
        self._pairs: dict[int, _Pair] = {}
        self._numbers, self.writes = itertools.count(), 0

    def add(self, original: Tensor, copy: Tensor) -> None:
        if _has_memory(original) and _has_memory(copy):
            pairs, number = self._pairs, next(self._numbers)
            storages = _torch.storage_id(original), _torch.storage_id(copy)
            pairs[number] = _Pair(original, WeakTensor(copy, lambda _: pairs.pop(number, None)), storages)

    def clear(self) -> None:
        self._pairs.clear()

    def follow(self, func: Callable, args: Any, kwargs: dict[str, Any]) -> None:
        """Pass on what this call, which has just been made, has changed in place."""
        if not self._pairs:
            return
        name = getattr(func, "__name__", "").partition(".")[0]
        is_writer = name in ASSIGNMENTS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        written = [*args, *kwargs.values()][:1] if is_writer and name not in _CHANGE_NO_VALUE else [kwargs.get("out")]
        for tensor in filter(_has_memory, operands_in(written)):
            self.writes += 1
            if name in _CHANGE_SHAPE:
                self._repeat(tensor, lambda other: func(other, *args[1:], **kwargs))
            else:
                self._pass_on(tensor)

    def linked(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Those of ``tensors`` that have or are a copy."""
        storages = {storage for pair in list(self._pairs.values()) for storage in pair.storages}
        return [own for own in tensors if storages and _has_memory(own) and _torch.storage_id(own) in storages]

    @contextmanager
    def watching(self, tensors: list[Tensor]) -> Iterator[None]:
        """Pass on what code that is not followed changes in these tensors."""
        before = _torch.versions(tensors)
        yield
        for tensor, earlier, now in zip(tensors, before, _torch.versions(tensors), strict=True):
            if now != earlier:
                self._pass_on(tensor)

    def pass_beyond(self, original: Tensor, copy: Tensor) -> None:
        """Pass on the values that ``original`` has just got from ``copy`` to all else that stands for it."""
        if _has_memory(original) and _has_memory(copy):
            storage = _torch.storage_id(copy)
            self._pass_on(original, [number for number, pair in list(self._pairs.items()) if storage in pair.storages])

    def _pass_on(self, written: Tensor, done: Sequence[int] = ()) -> None:
        """Copy the new values of ``written`` into all that stands for the same memory."""
        is_followed = written.requires_grad and torch.is_grad_enabled()
        for source, target in self._links(_torch.storage_id(written), set(done)):
            if is_followed:
                target.copy_(send(source, target.device))
            else:
                overwrite(target, source.detach())

    def _repeat(self, changed: Tensor, change: Callable[[Tensor], Any]) -> None:
        done = {id(changed)}
        for source, target in self._links(_torch.storage_id(changed), set()):
            if id(source) in done:
                done.add(id(target))
                change(target)

    def _links(self, storage: int, seen: set[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each pair that leads away from ``storage``, the nearer tensor first."""
        for number, pair in list(self._pairs.items()):
            if storage in pair.storages and number not in seen and (copy := pair.copy.now()) is not None:
                seen.add(number)
                is_original = storage == pair.storages[0]
                yield (pair.original, copy) if is_original else (copy, pair.original)
                yield from self._links(pair.storages[is_original], seen)
