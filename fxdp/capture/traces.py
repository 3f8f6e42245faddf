"""The traces that Dynamo keeps for one function, and the cache through which like models share them.

A trace reads the model as an argument, and its guards check whatever it has read. So to a trace, another model is like
its own model after some edits: it serves that model exactly if the guards hold.
"""

import itertools
import types
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxdp import _torch
from fxdp.capture import entry
from fxdp.capture.blind_spots import ExtraGuards
from fxdp.capture.caches import Lookup
from fxdp.capture.messages import Message
from fxdp.capture.prepared import Preparations
from fxdp.capture.subclass_replay import SubclassReplay
from fxdp.capture.users_objects import may_reach_a_model

_MOST_VARIANTS = 64
_MOST_CACHED = 256
_MOST_CACHED_NODES = 30_000  # each takes about 20 kB of the host's memory
_numbers = itertools.count()


@dataclass(eq=False)
class Variant:
    """One compiled graph.

    Attributes:
        compiled: What the backend has made of it.
        nodes: How many nodes it has.
        aliases: For each input, the position of the first one with the same memory. No guard checks that.
        draws: The calls of Python's ``random`` that Dynamo makes just before it runs the graph.
        lookups: The entries of caches that the graph has computed anew.
        replay: Finds the results' classes, if the trace has taken a tensor subclass for a plain tensor.
    """

    compiled: Any
    nodes: int
    aliases: list[int]
    draws: list[_torch.Draw]
    lookups: list[Lookup]
    replay: SubclassReplay | None


class Traces:
    """A copy of the function that calls a model, and all that has been traced of it.

    Attributes:
        function: That copy under Dynamo, which keeps its cache, its limit and its memory of which sizes vary by code.
        messages: Those of each trace, by its name.
        attempts: How many traces have been begun.
        users: The tracers that call it.
        is_private: Whether it holds an object of one model, and so must not outlive that model or serve another.
    """

    def __init__(self, backend: Callable) -> None:
        name = f"call_model_{next(_numbers)}"
        self.code, self.namespace = entry.call_model.__code__.replace(co_name=name), dict(vars(entry))
        self.function = _torch.compile_whole(types.FunctionType(self.code, self.namespace, name), backend)
        self.attempts, self.is_private = 0, False
        self.users = weakref.WeakSet[Any]()
        self._clear()
        weakref.finalize(self, _torch.forget_compiled, self.code).atexit = False

    def _clear(self) -> None:
        self.variants: list[Variant] = []
        self.messages: dict[str, list[Message]] = {}
        self.preparations, self.guards = Preparations(), ExtraGuards()

    def forget(self) -> None:
        _torch.forget_compiled(self.code)
        self._clear()

    @property
    def is_full(self) -> bool:
        return len(self.messages) >= _MOST_VARIANTS

    def names(self, given: tuple) -> dict[str, Any]:
        return dict(zip(self.code.co_varnames, given, strict=False))

    def scope(self, given: tuple) -> dict[str, Any]:
        """The function's arguments by name, with the values that the traces need to have prepared."""
        arguments = self.names(given)
        self.preparations.fill(arguments, self.namespace)
        return arguments

    def serves(self, given: tuple) -> bool:
        """Whether the guards of some trace hold for these arguments."""
        return not self.is_full and self.guards.hold() and _torch.has_trace_for(self.code, self.scope(given))

    def check_graph(self, module: fx.GraphModule) -> None:
        """Find out whether a new graph makes it private."""
        held: dict[int, Any] = {}
        for part in module.modules():
            for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
                value = getattr(part, node.target, part) if node.op in ("get_attr", "call_module") else node.target
                if not isinstance(value, fx.GraphModule):
                    held[id(value)] = value
        self.is_private = self.is_private or may_reach_a_model(held.values())

    def check_the_rest(self) -> None:
        """Find out whether what the latest attempt has left beside a graph makes it private."""
        self.is_private |= self.guards.watches_instances or any(own.replay for own in self.variants)
        lookups = [own.lookups for own in self.variants]
        held = self.namespace, self.messages, self.preparations, self.guards.classes, lookups
        self.is_private = self.is_private or may_reach_a_model(held)


class TraceCache:
    """The most recently used traces that are not private. It is used under `ONE_GRAPH_AT_A_TIME`."""

    def __init__(self) -> None:
        self._kinds: dict[Traces, Hashable] = {}  # the oldest first

    def find(self, kind: Hashable, given: Callable[[], tuple]) -> Traces | None:
        """Traces of this kind that serve a call with the ``given`` arguments."""
        for traces, own in reversed(self._kinds.items()):
            if own == kind and traces.serves(given()):
                self.update(traces, kind)
                return traces
        return None

    def update(self, traces: Traces, kind: Hashable) -> None:
        self._kinds.pop(traces, None)
        if traces.messages and not traces.is_private:
            self._kinds[traces] = kind
        while len(self._kinds) > _MOST_CACHED or self._nodes() > _MOST_CACHED_NODES:
            del self._kinds[next(iter(self._kinds))]

    def _nodes(self) -> int:
        return sum(variant.nodes for traces in self._kinds for variant in traces.variants)

    def clear(self) -> None:
        self._kinds.clear()

    def __len__(self) -> int:
        return len(self._kinds)


CACHE = TraceCache()
