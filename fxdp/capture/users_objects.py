"""Whether something that fxdp keeps could keep a user's model or tensor alive."""

import gc
import inspect
import logging
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fxdp.model.objects import ATOMS
from fxdp.passes.program import is_users
from fxdp.tree import is_a

_MOST_OBJECTS = 50_000
_LASTING = (*ATOMS, CodeType, ModuleType, logging.Logger)  # they hold nothing, or are there for good anyway
_FIXED = (*ATOMS, type, FunctionType, ModuleType, tuple, torch.device)


def may_reach_a_model(roots: Iterable[Any]) -> bool:
    """Whether ``roots`` lead to a module, a tensor or a user's state, other than through what can be imported."""
    pending, seen = list(roots), dict[int, Any]()
    while pending:
        value = pending.pop()
        if id(value) in seen or is_a(value, _LASTING):
            continue
        seen[id(value)] = value
        if is_a(value, (Tensor, nn.Module)) or len(seen) > _MOST_OBJECTS:
            return True
        if not _is_there_anyway(value):
            if _has_state(value):
                return True
            pending += gc.get_referents(value)
    return False


def _is_there_anyway(value: Any) -> bool:
    if type(value) is dict:  # the globals of a module
        return type(name := value.get("__name__")) is str and getattr(sys.modules.get(name), "__dict__", None) is value
    if is_a(value, (type, FunctionType)) or hasattr(type(value), "cache_info"):
        found: Any = sys.modules.get(getattr(value, "__module__", ""))
        for name in getattr(value, "__qualname__", "").split("."):
            found = inspect.getattr_static(found, name, None)
        return found is value or (is_a(value, type) and _is_of_torch(value))
    return _is_of_torch(type(value))  # such as an operator


def _is_of_torch(kind: type) -> bool:
    """Whether torch has defined this class in advance. It also derives one for each parametrized module."""
    return str(kind.__module__).partition(".")[0] == "torch" and not issubclass(kind, nn.Module)


def _has_state(value: Any) -> bool:
    """Whether it is a user's function with a cache, or with a closure that may be given a tensor later."""
    if hasattr(type(value), "cache_info"):
        return is_users(getattr(getattr(inspect.unwrap(value), "__code__", None), "co_filename", ""))
    if type(value) is FunctionType and is_users(value.__code__.co_filename):
        with suppress(ValueError):  # a cell is still empty
            return not all(is_a(cell.cell_contents, _FIXED) for cell in value.__closure__ or ())
        return True
    return False
