"""``copy.deepcopy`` of settings. The copy is made before each call, and the trace reads it as one more argument."""

import copy
import enum
import types
from collections.abc import Iterator
from typing import Any

import torch

from fxdp import _torch
from fxdp._torch import TracedCall, Variable
from fxdp.capture.prepared import Preparations
from fxdp.model.objects import ATOMS, CONTAINERS, LARGEST_CONTAINER

_UNCOPIED = (*ATOMS, type, enum.Enum, types.FunctionType, torch.device)
_OWN_WAYS = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__", "__new__")


def copy_ahead(call: TracedCall, preparations: Preparations, number: int) -> Variable | None:
    """The result of the ``number``-th ``copy.deepcopy``, if the trace has at most set its argument's attributes."""
    if len(call.args) != 1 or call.kwargs or (found := call.finder_of(call.args[0])) is None:
        return None
    expression, finder = found
    parts = _settings_in(value := finder(*call.root_scope))
    is_object = _is_plain(type(value))
    if parts is None or any(_torch.is_changed(part) for part in parts if not (is_object and part is value)):
        return None
    result = preparations.read(call, "copy", f"{number}: {expression}", lambda *scope: _copied(finder(*scope)))
    return result if call.repeat_assignments(call.args[0], result) else None


def _copied(value: Any) -> Any:
    if _settings_in(value) is None:
        raise TypeError("only settings are copied ahead")
    return copy.deepcopy(value)


def is_of_a_copy(call: TracedCall) -> bool:
    """Whether its argument was copied ahead. Dynamo would guard its identity, which is new in each call."""
    return any((found := call.finder_of(value)) and "fxdp_copy_" in found[0] for value in call.args)


def _settings_in(value: Any) -> list[Any] | None:
    """The containers and plain objects that ``value`` consists of; ``None`` if it holds anything else, or is large."""
    found: dict[int, Any] = {}
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), _UNCOPIED) or id(value) in found:
            continue
        is_container = type(value) in (*CONTAINERS, tuple)
        if len(found) + len(pending) > LARGEST_CONTAINER or not (is_container or _is_plain(type(value))):
            return None
        found[id(value)] = value
        pending += _members(value) if is_container else [vars(value)]
    return list(found.values())


def _members(container: Any) -> Iterator[Any]:
    yield from container
    yield from container.values() if isinstance(container, dict) else ()


def _is_plain(kind: type) -> bool:
    """Whether its instances are nothing but their ``__dict__``, so that copying one runs no code."""
    return kind is not object and not any(name in vars(base) for base in kind.__mro__[:-1] for name in _OWN_WAYS)
