"""Python that Dynamo follows wrongly, and edits that its guards miss. Either would give a wrong number silently."""

import dis
import operator
import os
import random
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from itertools import chain, pairwise
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from fxdp import _torch
from fxdp._torch import TracedCall, TracePoint, Variable
from fxdp.capture.prepared import Finder, Preparations
from fxdp.declared import registry
from fxdp.errors import CaptureError
from fxdp.passes.program import is_users
from fxdp.tree import is_a

_IMMUTABLE_TYPE = 1 << 8  # in ``type.__flags__``


def refuse_mistakes(has_messages: bool) -> None:
    """Inside a backend: raise if the trace would not do what the code does."""
    functions = users_code()
    names = {name for code in functions for name in code.co_names}
    if "Random" in names:
        raise CaptureError("forward makes a random.Random, whose draws a trace would repeat")
    if has_messages and "catch_warnings" in names:
        raise CaptureError("forward catches warnings, which a trace emits only after it")
    for value, length, stored in _torch.traced_objects():
        if isinstance(value, dict) and getattr(value, "__dict__", None) is value and _torch.is_changed(value):
            raise CaptureError(f"forward changes a {type(value).__name__}, whose items are also its attributes")
        if isinstance(value, random.Random):
            raise CaptureError("forward uses a Random or random.sample, shuffle or seed, which a trace would repeat")
        if isinstance(value, deque) and value.maxlen is not None and (length or 0) > value.maxlen:
            raise CaptureError("forward appends to a full deque, which would keep its oldest item in a trace")
        if isinstance(value, OrderedDict) and "move_to_end" in names and torch.__version__ < "2.16":
            raise CaptureError("forward calls move_to_end, which a trace would drop")
        for name in stored if isinstance(value, type) else ():
            if any(_reads_through_instance(code, name) for code in functions):
                raise CaptureError(f"forward sets {value.__name__}.{name}, and self.{name} would lag behind in a trace")


def takes_nested_path(module: Any, padding_mask: Any) -> bool:
    """Whether this is an ``nn.TransformerEncoder`` that may zero its padding, which no trace and no mode does."""
    if not isinstance(module, nn.TransformerEncoder) or module.training or padding_mask is None:
        return False
    is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters())
    return getattr(module, "use_nested_tensor", False) and not is_trained


def environment_read_by(call: TracedCall) -> list[str | None]:
    """What ``call`` reads from the environment, as `ExtraGuards.add_environment` takes it.

    Every way to read it, such as ``os.getenv``, ``in`` and ``items``, ends in one of three methods of ``os.environ``.
    """
    kind = type(os.environ)
    if call.is_in(kind.__getitem__):
        name = _torch.constant_value(call.local("key"))
        return [os.fsdecode(name)] if isinstance(name, (str, bytes)) else []
    return [None] if call.is_in(kind.__iter__) or call.is_in(kind.__len__) else []


def has_an_order(value: Any) -> bool:
    return is_a(value, OrderedDict) and len(value) > 1


def guard_order(point: TracePoint, expression: str, find: Finder, preparations: Preparations) -> None:
    """Guard the order of an ``OrderedDict``. Dynamo knows only that of insertion, not what ``move_to_end`` does."""
    preparations.read(point, "order", expression, lambda *scope: _order(find(*scope))).realize()


def guard_order_of_hooks(point: TracePoint, owner: Variable, name: str, preparations: Preparations) -> None:
    """`guard_order` for a module's table of hooks, which Dynamo reads by a way of its own."""
    table = vars(module).get(name) if is_a(module := _torch.peek(owner), nn.Module) else None
    if has_an_order(table) and (found := point.finder_of(owner)):
        expression, find = found
        guard_order(point, f"{expression}.{name}", lambda *scope: getattr(find(*scope), name), preparations)


def guard_leaf(point: TracePoint, tensor: Variable, preparations: Preparations) -> None:
    """Guard ``is_leaf`` of an existing tensor."""
    if isinstance(_torch.example_of(tensor), torch.Tensor) and (found := point.finder_of(tensor)):
        expression, find = found
        preparations.read(point, "leaf", expression, lambda *scope: str(find(*scope).is_leaf)).realize()


def users_code() -> list[CodeType]:
    """Inside a backend: the traced functions that are neither torch's nor fxdp's."""
    return [code for code in _torch.traced_code() if is_users(code.co_filename)]


def _reads_through_instance(code: CodeType, name: str) -> bool:
    pairs = pairwise(dis.get_instructions(code) if name in code.co_names else ())
    return any(
        (load.opname, load.argval) == ("LOAD_ATTR", name)
        and owner.opname.startswith(("LOAD_FAST", "LOAD_ATTR"))
        and owner.argval not in ("cls", "__class__")
        for owner, load in pairs
    )


class ExtraGuards:
    """Guards that Dynamo lacks: on methods, a function's new attributes and the environment."""

    def __init__(self) -> None:
        self._namespaces: dict[Any, dict[str, Any]] = {}  # by their class or function
        self._revision = registry.revision()
        self._live: list[Iterable[Any]] = []
        self._seen: list[Any] = []
        self._environment: dict[str | None, Any] = {}

    def add_trace(self) -> None:
        """Inside a backend: guard what the current trace relies on."""
        used = _torch.traced_objects()
        self._namespaces |= {value: {} for value, _, stored in used if isinstance(value, FunctionType) and stored}
        self.add_classes(value for value, *_ in used)

    def add_classes(self, values: Iterable[Any]) -> None:
        """Guard the methods of these classes, and of the classes of the other ``values``."""
        for own in {value if is_a(value, type) else type(value) for value in values}:
            self._namespaces |= {kind: {} for kind in own.__mro__ if not kind.__flags__ & _IMMUTABLE_TYPE}
        self._remember_namespaces()

    def add_environment(self, names: Iterable[str | None]) -> None:
        """Guard these environment variables, set or not. ``None`` stands for the list of all names."""
        self._environment |= {name: _environment(name) for name in names}

    @property
    def watches_instances(self) -> bool:
        """Whether it watches objects of one model, and so would miss the same edit of another."""
        return any(isinstance(owner, FunctionType) for owner in self._namespaces)

    @property
    def classes(self) -> list[Any]:
        return list(self._namespaces)

    def release_attributes(self) -> None:
        """Keep only the classes' methods alive. Their other attributes may be a model's, and are soon replaced."""
        self._seen = []
        for before in self._namespaces.values():
            before.update({name: None for name, value in before.items() if not hasattr(type(value), "__get__")})

    def hold(self) -> bool:
        if self._revision != registry.revision():  # of the per_sample declarations
            return False
        live = list(chain.from_iterable(self._live))
        if len(live) != len(self._seen) or not all(map(operator.is_, live, self._seen)):
            if any(_is_patched(vars(owner), before) for owner, before in self._namespaces.items()):
                return False
            self._remember_namespaces()
        return all(_environment(name) == value for name, value in self._environment.items())

    def _remember_namespaces(self) -> None:
        self._namespaces = {owner: dict(vars(owner)) for owner in self._namespaces}
        self._live = [vars(owner).values() for owner in self._namespaces]
        self._seen = list(chain.from_iterable(self._live))


def _environment(name: str | None) -> Any:
    return list(os.environ) if name is None else os.environ.get(name)


def _is_patched(now: Mapping[str, Any], before: Mapping[str, Any]) -> bool:
    """Whether a method has changed, or a name come or gone. Dynamo does guard the values of plain attributes."""
    for name in (now.keys() | before.keys()) - {_torch.COMPILED_CALL}:  # which islands set while a call lasts
        old, new = before.get(name), now.get(name)
        if old is not new and any(hasattr(type(value), "__get__") for value in (old, new)):
            return True
        if (name in now) != (name in before) and not name.startswith("__"):  # as copying adds ``__slotnames__``
            return True
    return False


def _order(table: OrderedDict) -> str:
    """For each key, when it was inserted."""
    inserted = {id(key): number for number, key in enumerate(dict.keys(table))}
    return str([inserted[id(key)] for key in OrderedDict.keys(table)])
