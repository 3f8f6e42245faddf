"""Giving what the replicas of a drop-in write to plain objects the effect that it has under ``nn.DataParallel``.

A model that writes to them has its replicas take turns. Each starts from what the one before it left, so counters and
meters add up. Only a tensor that a replica assigns stays its own, until those of all replicas are joined.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxdp import tree
from fxdp.devices.links import copy_into, send
from fxdp.forms.replica.clone import Clone
from fxdp.forms.replica.lost_writes import TensorWatch
from fxdp.forms.replica.merging import assigned_keys, merge
from fxdp.forms.replica.watch import HolderWatch
from fxdp.model import objects
from fxdp.model.objects import ABSENT
from fxdp.runtime.shards import Split


class SharedWrites:
    """One call's writes to ``holders``, and in place to ``tensors``, which are neither parameters nor buffers.

    Attributes:
        has_written: Whether any replica has.
        grown: The containers that items were added to.
    """

    def __init__(
        self, holders: Sequence[Any], tensors: Sequence[Tensor], clones: Sequence[Clone], split: Split
    ) -> None:
        self.has_written = False
        self.grown: list[Any] = []
        self._holders, self._clones, self._split = {id(holder): holder for holder in holders}, clones, split
        self._watch, self._tensors, self._tensor_watch = HolderWatch(holders), tensors, TensorWatch(tensors)
        self._copy_watches = [TensorWatch(list(map(clone.of, tensors))) for clone in clones]
        self._passed_on: set[tuple[int, Any]] = set()
        self._assigned: dict[tuple[int, Any], list[Any]] = defaultdict(list)
        self._ended = 0

    def probe(self) -> TorchFunctionMode:
        """A slow mode that also notices writes which ``forward`` undoes before it returns, as to a stack."""

        def look() -> None:
            self.has_written = self.has_written or bool(self._watch.changed())

        return _BeforeEachOperator(look)

    def begin_turn(self, index: int) -> None:
        """Show this replica what the earlier ones have written."""
        if not index:
            return
        clone = self._clones[index - 1]
        for owner, key in self._passed_on:
            holder = self._holders[owner]
            value = objects.entries(holder).get(key, ABSENT)
            if clone.of(holder) is not holder and not isinstance(key, torch.device):
                clone.put(holder, key, send(value, clone.device) if self._is_on_device(value) else clone.of(value))
                clone.invalidate([holder])
        for tensor in self._tensor_watch.changed():
            _overwrite(clone.of(tensor), tensor)
        self._copy_watches[index - 1] = TensorWatch(list(map(clone.of, self._tensors)))

    def end_turn(self, index: int) -> None:
        """Bring this replica's writes to the user's own objects."""
        self._ended = index + 1
        if index:
            self._merge_copies(self._clones[index - 1], self._copy_watches[index - 1])
        for holder in self._watch.changed():
            before, now = self._watch.before(holder), objects.entries(holder)
            keys = assigned_keys(holder, before, now)
            for key in keys:
                self._note(index, holder, key, before.get(key, ABSENT), now.get(key, ABSENT))
            if not keys and len(now) >= len(before):
                self.grown.append(holder)
            self._watch.accept(holder)
            self.has_written = True
        self.has_written = self.has_written or bool(self._tensor_watch.changed())

    def finish(self) -> Iterator[tuple[Any, Any, list[Any]]]:
        """Yields the holder, key and values of each entry that all replicas assigned. It has the first one's again."""
        for index in range(self._ended, len(self._split.devices)):  # those that ran side by side
            self.end_turn(index)
        for (owner, key), values in self._assigned.items():
            holder, is_complete = self._holders[owner], len(values) == len(self._split.devices)
            if not isinstance(holder, list) or key < len(holder):
                objects.put(holder, key, values[0] if is_complete else values[-1])
                if is_complete:
                    yield holder, key, values
        self._assigned.clear()

    def _merge_copies(self, clone: Clone, tensor_watch: TensorWatch) -> None:
        for copy in clone.watch.changed():
            if id(holder := clone.original(copy)) in self._holders:
                merge(holder, clone.watch.before(copy), objects.entries(copy), clone.original)
        written = set(map(id, tensor_watch.changed()))
        for tensor in self._tensors if written else ():
            if id(clone.of(tensor)) in written:
                _overwrite(tensor, clone.of(tensor))

    def _note(self, index: int, holder: Any, key: Any, old: Any, new: Any) -> None:
        if self._is_own(index, old, new):
            self._assigned[id(holder), key].append(new)
            objects.put(holder, key, old)
            return
        self._passed_on.add((id(holder), key))
        if self._is_on_device(old) and self._is_on_device(new):
            objects.put(holder, key, send(new, old.device))

    def _is_own(self, index: int, old: Any, new: Any) -> bool:
        """Whether ``new`` is a replica's activation or cache, rather than a running total or a new collection."""
        if old is ABSENT and isinstance(new, objects.CONTAINERS):
            return False
        if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape and not new.requires_grad:
            return self._is_on_device(new) and self._split.sizes[index] in new.shape
        return any(self._is_on_device(tensor) and tensor.dim() for tensor in tree.tensors(new))

    def _is_on_device(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.device in self._split.devices


def _overwrite(target: Tensor, source: Tensor) -> None:
    if target.shape == source.shape:
        with torch.no_grad():
            copy_into(target, source)


class _BeforeEachOperator(TorchFunctionMode):
    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self._callback = callback

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self._callback()
        return func(*args, **(kwargs or {}))
