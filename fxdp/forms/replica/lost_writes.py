"""Noticing the writes of a replica that cannot be returned to the user, so that none is lost in silence."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import networkx as nx
import torch
from torch import Tensor

from fxdp import _torch
from fxdp.arguments.call import Call
from fxdp.devices.links import send
from fxdp.errors import FxdpError
from fxdp.forms.replica.clone import Clone
from fxdp.forms.replica.watch import HolderWatch
from fxdp.model import objects
from fxdp.model.references import References


class TensorWatch:
    """Notices which tensors are written in place."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if not tensor.is_inference()]  # those keep no version
        self._versions = _torch.versions(self._tensors)

    def changed(self) -> list[Tensor]:
        now = _torch.versions(self._tensors)
        if now == self._versions:
            return []
        return [tensor for tensor, new, old in zip(self._tensors, now, self._versions, strict=True) if new != old]


class ArgumentWatch:
    """Watches the last replica's arguments. Some of their containers are the caller's own, and shared by all."""

    def __init__(self, call: Call, shard: Call) -> None:
        self._callers = {
            id(part) for value in call.values.values() for part in objects.reachable(value, callable, set())
        }
        self._names: dict[int, str] = {}
        parts = []
        for name, value in shard.values.items():
            for part in objects.reachable(value, callable, set()) if name != call.target_key else ():
                self._names[id(part)] = name
                parts.append(part)
        self._holders = HolderWatch(part for part in parts if not isinstance(part, Tensor))
        self._tensors = TensorWatch([part for part in parts if isinstance(part, Tensor)])

    def changed(self) -> list[str]:
        """The arguments whose copies were written."""
        changed = [*self._holders.changed(), *self._tensors.changed()]
        for part in changed:
            if id(part) in self._callers:
                raise FxdpError(
                    f"The model changed its argument {self._names[id(part)]}, which all replicas share, so their "
                    "writes have mingled. Have the model create and return that object, as with use_cache=True, or "
                    "split it with a function in in_dims."
                )
        return list(dict.fromkeys(self._names[id(part)] for part in changed))


class BackwardHookWatch:
    """Watches the first run of each backward hook that reaches containers of which a replica has its own copy."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, int]] = set()

    def install(self, references: References, tables: Sequence[dict], clone: Clone, warn: Callable) -> None:
        def watched(place: tuple[str, int], original: Any, hook: Callable, *args: Any) -> Any:
            if place in self._seen or (owner := weak_clone()) is None:
                return hook(*args)
            self._seen.add(place)
            reached = map(references.objects.get, nx.descendants(references.links, id(original)))
            watch = HolderWatch(owner.of(part) for part in reached if objects.is_holder(part))
            result = hook(*args)
            if watch.changed():
                warn(
                    "backward hook",
                    f"A backward hook on {place[0]} writes to an object of which each replica has a copy, and only the "
                    "first replica's write is kept. Have it write to a global, or a list that the model does not hold.",
                )
            return result

        weak_clone = weakref.ref(clone)  # a cycle would keep its weights until a collection
        for table in tables:
            path = references.path(table).rpartition(".")[0] or "the model"
            for number, (key, hook) in enumerate(table.items()):
                if hook in references and (path, number) not in self._seen:
                    clone.put(table, key, functools.partial(watched, (path, number), hook, clone.of(hook)))


def differs(copy: Tensor, master: Tensor) -> bool:
    return copy.shape != master.shape or not torch.allclose(send(copy, master.device), master, equal_nan=True)
