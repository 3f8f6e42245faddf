"""A model's references: everything that a model reaches, and by which path."""

import functools
import types
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Iterator
from typing import Any

import networkx as nx
import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.model import objects
from fxdp.tree import is_a

_TABLES = (dict, OrderedDict, set)


class References:
    """The objects that a model reaches and that are not opaque, by id, with ``links`` to what each refers to.

    Args:
        walked: Ids of containers that are entered however large they are.

    Attributes:
        objects: Each node's object, nearest to the model first.
        stored_devices: Each device or name of a device that the model holds, with its path.
        aliases: Paths at which a plain list or tuple holds a module.
    """

    def __init__(self, model: nn.Module, criterion: Any = None, walked: Container[int] = ()) -> None:
        self.model, self._walked = model, walked
        self.links: nx.DiGraph = nx.DiGraph()
        self.objects: dict[int, Any] = {}
        self._paths: dict[int, str] = {}
        self._holders: dict[int, str] = {}
        self._registered: set[int] = set()
        self.stored_devices: list[tuple[str, Any]] = []
        self.aliases: list[str] = []
        self._walk(model, "")
        if not objects.is_opaque(criterion):
            self._walk(criterion, "criterion")

    def __contains__(self, value: Any) -> bool:
        return id(value) in self.objects

    def path(self, value: Any) -> str:
        """The path by which ``value`` was first found, such as ``encoder.masks[2]``."""
        return self._paths[id(value)]

    def entry_name(self, holder: Any, key: Any) -> str:
        return key if is_a(key, str) and key != "cell_contents" else self.path(holder)

    def holder(self, value: Any) -> str:
        """What kind of place ``value`` was first found in."""
        return self._holders[id(value)]

    def is_registered(self, value: Any) -> bool:
        """Whether ``value`` is a parameter, buffer or submodule that ``nn.Module`` knows of."""
        return id(value) in self._registered

    def tensors(self) -> list[Tensor]:
        return [value for value in self.objects.values() if is_a(value, Tensor)]

    def hidden_tensors(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors() if not self.is_registered(tensor)]

    def bound_callables(self) -> list[tuple[str, Any]]:
        """The outermost callables that lead to a module or a tensor."""
        state = [key for key, value in self.objects.items() if is_a(value, (Tensor, nn.Module))]
        leading = self.leading_to(state)
        found = [(key, value) for key, value in self.objects.items() if is_a(value, objects.CALLABLES)]
        return [
            (self._paths[key], value) for key, value in found if key in leading and self._holders[key] != "a closure"
        ]

    @functools.cached_property
    def outside(self) -> set[int]:
        """Nodes reached only through a function or a hook. They belong to the user's script rather than the model."""
        modules = (value for value in self.objects.values() if is_a(value, nn.Module))
        gates = {id(table) for module in modules for name, table in vars(module).items() if name.endswith("_hooks")}
        gates |= {key for key, value in self.objects.items() if is_a(value, objects.CALLABLES)}
        inside = nx.descendants(nx.restricted_view(self.links, gates, []), id(self.model))
        return self.objects.keys() - inside - gates - {id(self.model)}

    def backward_hooks(self) -> list[dict]:
        """The modules' tables of backward hooks that are not empty."""
        modules = (value for value in self.objects.values() if is_a(value, nn.Module))
        return [table for module in modules for table in _torch.backward_hook_tables(module) if table]

    def drop_backward_records(self, tables: list[dict], home: torch.device) -> None:
        """`drop_records` for what only these hooks reach. They run too late for their writes to be merged."""
        forward = nx.descendants(nx.restricted_view(self.links, list(map(id, tables)), []), id(self.model))
        dicts = (value for value in self.objects.values() if is_a(value, dict))
        by_module = [id(value) for value in dicts if any(key in self for key in dict.keys(value))]
        self.drop_records(home, forward | self.leading_to(by_module))

    def drop_records(self, home: torch.device, spared: Iterable[int] = ()) -> None:
        """Leave out the script's own containers that hooks write to, so that all replicas share them.

        One that leads to a part of the model stays, and so does a table of constants.
        """
        tensors = {id(tensor): tensor for tensor in self.tensors() if id(tensor) in self.outside}
        results = [key for key, tensor in tensors.items() if tensor.device != home or not tensor.is_leaf]
        code = {key for key, value in self.objects.items() if is_a(value, objects.CALLABLES)}
        modules = {key for key, value in self.objects.items() if is_a(value, nn.Module)}
        kept = self.leading_to(self.objects.keys() - self.outside - code | modules)
        kept |= self.leading_to(tensors) - self.leading_to(results)
        kept.update(spared)
        holders = {key for key in self.outside - kept if objects.is_holder(self.objects[key])}
        # An object is shared along with its attributes.
        owners = (value for value in self.objects.values() if not is_a(value, Tensor))
        self.drop(holders | {id(value) for value in owners if id(objects.attributes(value)) in holders})

    def drop(self, keys: Iterable[int]) -> None:
        """Leave out these nodes, and whatever is reached only through them."""
        outside = self.outside  # it is of all that the walk found
        self.links.remove_nodes_from(keys)
        reached = nx.descendants(self.links, id(self.model)) | {id(self.model)}
        self.links.remove_nodes_from(self.objects.keys() - reached)
        self.objects = {key: value for key, value in self.objects.items() if key in reached}
        outside &= reached

    def leading_to(self, keys: Iterable[int]) -> set[int]:
        return {key for layer in nx.bfs_layers(self.links.reverse(copy=False), list(keys)) for key in layer}

    def is_keyed_by_device(self) -> bool:
        keys = (key for value in self.objects.values() if is_a(value, dict) for key in dict.keys(value))
        return any(
            is_a(key, torch.device) or (type(key) is str and ":" in key and _is_device_name(key)) for key in keys
        )

    def _walk(self, root: Any, prefix: str) -> None:
        if is_a(root, nn.Module):
            for named in (root.named_modules, root.named_parameters, root.named_buffers):
                for path, value in named(prefix=prefix):
                    self._paths.setdefault(id(value), path)
                    self._registered.add(id(value))
        self._add(root, prefix, "the call")
        pending, sizes = deque([(root, "")]), dict[int, int]()
        while pending:
            value, owner = pending.popleft()
            for child, path, holder in self._members(value, owner):
                if type(child) is torch.device or (type(child) is str and _is_device_name(child)):
                    self.stored_devices.append((path, child))
                is_empty = type(child) in _TABLES and not child  # as most of a module's tables are
                if not (is_empty or id(child) in self._walked) and (
                    objects.is_opaque(child)
                    or (child is not objects.attributes(value) and objects.is_bulk(child, sizes))
                ):
                    continue
                if is_a(child, nn.Module) and is_a(value, (list, tuple)) and holder != "a closure":
                    self.aliases.append(path)
                if child not in self:
                    self._add(child, path, holder)
                    pending += [] if is_empty else [(child, holder if child is objects.attributes(value) else "")]
                self.links.add_edge(id(value), id(child))

    def _add(self, value: Any, path: str, holder: str) -> None:
        self.objects[id(value)] = value
        self.links.add_node(id(value))
        self._paths.setdefault(id(value), path)
        self._holders[id(value)] = holder

    def _members(self, value: Any, owner: str) -> Iterator[tuple[Any, str, str]]:
        """Each object that ``value`` refers to, with its path and the kind of place that it is in.

        ``owner`` is that kind of place if ``value`` is a dict whose keys are written as attributes.
        """
        path = self._paths[id(value)]
        within_closure = self._holders[id(value)] == "a closure"
        if (namespace := objects.attributes(value)) is not None:
            yield namespace, path, "a plain attribute" if is_a(value, (nn.Module, Tensor)) else "a plain object"
        if is_a(value, (tuple, *objects.CONTAINERS)):
            items = objects.parts(value) if is_a(value, tuple) else objects.entries(value)
            holder = "a closure" if within_closure else owner or f"a {type(value).__name__}"
            for key, child in items.items():
                yield child, _attribute(path, key) if owner else f"{path}[{objects.label(key)}]", holder
        elif objects.is_composite(value):
            for key, child in objects.parts(value).items():
                yield child, f"{path}.<{key}>" if is_a(child, types.CellType) else f"{path}.{key}", "a closure"
        elif objects.is_holder(value):
            for key, child in objects.entries(value).items():
                yield (
                    (child, path, "a closure") if key == "cell_contents" else (child, f"{path}.{key}", "a plain object")
                )


def _attribute(path: str, name: Any) -> str:
    return f"{path}.{name}" if path else str(name)


def _is_device_name(text: str) -> bool:
    kind, _, index = text.partition(":")
    return kind in ("cpu", "cuda", "xpu", "mps", "vdev") and (not index or index.isdigit())
