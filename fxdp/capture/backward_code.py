"""Custom autograd functions whose ``backward`` reads Python state. A trace would keep the value from forward."""

import dis
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fxdp import _torch
from fxdp._torch import TracedCall, Variable
from fxdp.model.function import code_within
from fxdp.model.objects import ATOMS
from fxdp.passes.program import is_users

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"}


def late_reading(call: TracedCall) -> str | None:
    """Why this call of ``apply`` cannot be captured, if it is that of an autograd function."""
    owner = None if call.receiver is None else _torch.python_object(call.receiver)
    if not (isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and torch.is_grad_enabled()):
        return None
    if not all(map(_is_immutable, (*call.args, *call.kwargs.values()))):
        return f"{owner.__name__} gets an object that may change before its backward"
    for name in ("forward", "setup_context", "backward"):
        for path, value in state_read_by(inspect.unwrap(getattr(owner, name)), set()):
            if name == "backward" or not isinstance(value, ATOMS):  # forward may keep it in ctx
                return f"{owner.__name__}.{name} reads {path}, which may change between forward and backward"
    return None


def _is_immutable(value: Variable) -> bool:
    if (items := _torch.items_of(value)) is not None:
        is_own = issubclass(value.python_type(), tuple) or not _torch.is_preexisting(value)
        return is_own and all(map(_is_immutable, items))
    return _torch.example_of(value) is not None or isinstance(_torch.constant_value(value), (*ATOMS, torch.device))


def state_read_by(function: Any, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    """The globals, closure variables and class attributes that are data, in ``function`` and what it names."""
    if not isinstance(function, FunctionType) or function in seen or not is_users(function.__code__.co_filename):
        return
    seen.add(function)
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    for first, *rest in _dotted_names(function.__code__):
        if first not in scope:
            continue
        path, value = first, scope[first]
        while rest and isinstance(value, (type, ModuleType)) and not _is_library(value):
            path, value = f"{path}.{rest[0]}", getattr(value, rest.pop(0), None)
        if inspect.isroutine(value):
            yield from state_read_by(getattr(value, "__func__", value), seen)
        elif not (isinstance(value, (type, ModuleType)) and _is_library(value)):
            yield path, value


def _is_library(value: type | ModuleType) -> bool:
    return (value.__name__ if isinstance(value, ModuleType) else value.__module__).partition(".")[0] in _LIBRARIES


def _dotted_names(code: CodeType) -> list[list[str]]:
    names: list[list[str]] = []
    is_open = False
    for instruction in (step for own in code_within(code) for step in dis.get_instructions(own)):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            names.append([instruction.argval])
            is_open = True
        elif is_open and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names[-1].append(instruction.argval)
        else:
            is_open = False
    return names
