"""A persistent copy of a model's structure, into which each call puts fresh tensors."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

import networkx as nx
import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.devices.subclasses import stripped, with_class_of
from fxdp.forms.replica.watch import HolderWatch
from fxdp.model import objects
from fxdp.model.references import References


class ClonePlan:
    """What every clone of one model needs.

    Attributes:
        tensors: Those that are copied. Tensors that the model keeps on another type of device stay there.
        volatile: Ids of the tensors, and of the composites that must be made anew with them.
        tensor_slots: Where a tensor lies directly in a dict, as a weight does: the dict's id, the key and its number.
        refilled: The other holders that contain something volatile.
        annotated: The numbers of the tensors that have Python attributes.
    """

    def __init__(self, references: References, home: torch.device) -> None:
        self.references, self.home = references, home
        self.holders = [value for value in references.objects.values() if objects.is_holder(value)]
        self.tensors = [tensor for tensor in references.tensors() if tensor.device.type == home.type]
        fixed = [key for key, value in references.objects.items() if not objects.is_composite(value)]
        upwards = nx.restricted_view(references.links.reverse(copy=False), set(fixed) - set(map(id, self.tensors)), [])
        self.volatile = {key for layer in nx.bfs_layers(upwards, list(map(id, self.tensors))) for key in layer}
        parents = {parent for key in self.volatile for parent in references.links.predecessors(key)}
        numbers = {id(tensor): number for number, tensor in enumerate(self.tensors)}
        self.tensor_slots: list[tuple[int, str, int]] = []
        self.refilled = []
        self.annotated = [number for number, tensor in enumerate(self.tensors) if objects.attributes(tensor)]
        for key in parents - self.volatile:
            holder = references.objects[key]
            held = {name: id(value) for name, value in objects.entries(holder).items() if id(value) in self.volatile}
            if type(holder) is dict and all(type(name) is str and value in numbers for name, value in held.items()):
                self.tensor_slots += [(key, name, numbers[value]) for name, value in held.items()]
            else:
                self.refilled.append(holder)


class Clone:
    """The model as one replica sees it, with its aliases and cycles."""

    def __init__(self, plan: ClonePlan, device: torch.device) -> None:
        self._plan, self.device, self.home = plan, device, plan.home
        self._copies: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        for value in plan.references.objects.values():
            if not objects.is_composite(value) and not isinstance(value, Tensor) and id(value) not in self._copies:
                self._add_shell(value)
        self._stale = {id(holder): holder for holder in plan.holders}
        self.watch = HolderWatch(self._copies[key] for key in self._stale)
        copies = [(self._copies[key], name, number) for key, name, number in plan.tensor_slots]
        self._tensor_slots = [(copy, self.watch.before(copy), name, number) for copy, name, number in copies]
        self.model = self._copies[id(plan.references.model)]

    def _add_shell(self, value: Any) -> None:
        copy = self._copies[id(value)] = objects.shell(value)
        self._originals[id(copy)] = value
        namespace = objects.attributes(value)
        if namespace is None or namespace not in self._plan.references:
            return
        if id(namespace) in self._copies:  # as in ``self.__dict__ = self``
            object.__setattr__(copy, "__dict__", self._copies[id(namespace)])
        else:
            self._copies[id(namespace)], self._originals[id(vars(copy))] = vars(copy), namespace

    def invalidate(self, holders: Iterable[Any]) -> None:
        """Note that these holders of the original have other entries now."""
        self._stale.update((id(holder), holder) for holder in holders)

    def refresh(self, tensors: Sequence[Tensor]) -> None:
        """Install this call's copies of the plan's tensors, and undo what the replica wrote last time."""
        self.invalidate(self._originals[id(copy)] for copy in self.watch.changed())
        self.invalidate(self._plan.refilled)
        for key in self._plan.volatile:
            self._copies.pop(key, None)
        self._copies.update(zip(map(id, self._plan.tensors), tensors, strict=True))
        for key, holder in self._stale.items():
            given = objects.entries(holder)
            entries = {self.key_of(name, given): self.of(value) for name, value in given.items()}
            objects.fill(self._copies[key], entries)
            self.watch.accept(self._copies[key])
        self._stale = {}
        for copy, seen, name, number in self._tensor_slots:
            copy[name] = seen[name] = tensors[number]
        for number in self._plan.annotated:
            namespace = vars(self._plan.tensors[number])
            if id(namespace) in self._copies:
                tensors[number].__dict__ = self._copies[id(namespace)]

    def put(self, holder: Any, key: Any, value: Any) -> None:
        """Set an entry in the copy of a holder, which does not count as the replica's own write."""
        copy, key = self._copies[id(holder)], self.key_of(key, holder)
        if not isinstance(copy, list) or key < len(copy):
            objects.put(copy, key, value)
            objects.put(self.watch.before(copy), key, value)

    def of(self, value: Any) -> Any:
        """What stands for ``value`` in this replica."""
        if (copy := self._copies.get(id(value))) is not None:
            return copy
        if type(value) is torch.device:
            return self.device if value.type == self._plan.home.type else value
        if value not in self._plan.references or not objects.is_composite(value):
            return value
        parts = list(objects.parts(value).values())
        mapped = [self.of(part) for part in parts]
        is_same = all(new is old for new, old in zip(mapped, parts, strict=True))
        copy = self._copies[id(value)] = value if is_same else objects.compose(value, mapped)
        return copy

    def key_of(self, key: Any, entries: Container) -> Any:
        """The key that stands for ``key`` in this replica. A table with an entry for each device keeps its keys."""
        is_fixed = isinstance(key, torch.device) and (key != self.home or self.device in entries)
        return key if is_fixed else self.of(key)

    def original(self, value: Any) -> Any:
        return self._originals.get(id(value), value)


def shallow_copy(model: nn.Module, detach: bool) -> nn.Module:
    """New modules around the same attributes, so that a callback which is bound to ``model`` still changes it."""
    modules = {id(module): module for module in model.modules()}
    copies = {key: objects.shell(module) for key, module in modules.items()}
    for tensor in (*model.parameters(), *model.buffers()) if detach else ():
        copies[id(tensor)] = with_class_of(tensor, stripped(tensor).detach())
    for key, module in modules.items():
        vars(copies[key]).update(vars(module))
        for name in _torch.MODULE_TABLES:
            table = vars(copies[key])[name] = vars(module)[name].copy()
            if isinstance(table, dict):
                table.update({label: copies.get(id(part), part) for label, part in table.items()})
        if objects.is_holder(module):
            objects.fill(copies[key], objects.entries(module))
    return copies[id(model)]
