"""Keeping the clones in step with the user's model, and returning what they write to it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.runtime import objects, tree
from fxdp.runtime.buckets import broadcast
from fxdp.runtime.references import ReferenceGraph
from fxdp.runtime.replicas.clone import Blueprint, Clone
from fxdp.runtime.replicas.joining import join_written
from fxdp.runtime.replicas.watch import Watch
from fxdp.runtime.shards import Split


class ModelCopies:
    """The first replica is the user's model itself, so its side effects happen where they would on one device."""

    def __init__(self, model: nn.Module, devices: Sequence[torch.device]) -> None:
        self._model, self._devices = model, devices
        self._clones: list[Clone] = []
        self._masters: dict[int, Tensor] = {}
        self._rebuild()

    def _rebuild(self) -> None:
        self.references = ReferenceGraph(self._model)
        self._blueprint = Blueprint(self.references, self._devices[0])
        self._watch = Watch(self._blueprint.holders)
        self._norms = [value for value in self.references.objects.values() if isinstance(value, _torch.BatchNorm)]
        self._clones = []
        self.has_host_tensors = len(self._blueprint.tensors) < len(self.references.tensors())

    def update(self) -> None:
        """Follow the edits made since the last call. Only a change of structure needs another walk."""
        changed = self._watch.changed()
        for holder in changed:
            before, now = self._watch.before(holder), objects.entries(holder)
            if _structure(before) != _structure(now):
                self._rebuild()
                return
            self._watch.accept(holder)
        for clone in self._clones:
            clone.invalidate(changed)

    @property
    def least_rows(self) -> int:
        """BatchNorm refuses one value per channel, and which layer would get that is not known here."""
        return 2 if any(norm.training for norm in self._norms) else 1

    def replicate(self, split: Split) -> list[nn.Module]:
        others = split.devices[1:]
        self._clones += [Clone(self._blueprint, device) for device in others[len(self._clones) :]]
        tensors = self._blueprint.tensors
        # A stored activation gets a node of its own, or every backward would enter the graph that made it.
        together = [tensor for tensor in tensors if tensor.is_leaf]
        self._masters = {}
        for clone, device, leaves in zip(self._clones, others, map(iter, broadcast(together, others)), strict=False):
            copies = [next(leaves) if tensor.is_leaf else tensor.to(device, copy=True) for tensor in tensors]
            clone.refresh(copies)
            self._masters.update(zip(map(id, copies), tensors, strict=True))
        return [self._model, *(clone.model for clone in self._clones[: len(others)])]

    def master(self, tensor: Any) -> Any:
        """The model's own tensor, if ``tensor`` is a replica's copy of one."""
        return self._masters.get(id(tensor), tensor)

    def write_back(self, split: Split, dim: int) -> None:
        """Complete the first replica's writes: a per-sample tensor becomes that of the whole batch."""
        clones = self._clones[: len(split.devices) - 1]
        for holder in self._watch.changed() if clones else ():
            before, now = self._watch.before(holder), objects.entries(holder)
            theirs = [objects.entries(clone.of(holder)) for clone in clones]
            for key, value in now.items():
                if before.get(key) is not value and not objects.is_opaque(value):
                    others = [entries.get(clone.of(key)) for clone, entries in zip(clones, theirs, strict=True)]
                    now[key] = join_written([value, *others], split, dim, self.references)
            objects.fill(holder, now)
        for clone in clones if self.references.outside else ():
            for copy in clone.watch.changed():
                if id(clone.original(copy)) in self.references.outside:
                    _merge_records(clone, copy)


def _structure(entries: dict[Any, Any]) -> dict[Any, int]:
    return {key: id(value) for key, value in entries.items() if not objects.is_opaque(value)}


def _merge_records(clone: Clone, copy: Any) -> None:
    """A hook runs once per replica, and what it notes in the user's own list, set or dict should say so."""
    holder, before = clone.original(copy), clone.watch.before(copy)
    for key, value in objects.entries(copy).items():
        if isinstance(holder, set):
            holder.add(clone.original(value))
        elif isinstance(holder, list) and key not in before and not tree.tensors(value):
            holder.append(clone.original(value))
        elif isinstance(holder, dict) and before.get(key) is not value:
            is_untouched = holder.get(clone.original(key)) is clone.original(before.get(key))
            if is_untouched:
                holder[clone.original(key)] = value
