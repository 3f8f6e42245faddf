"""Guarding which of the objects that a trace has read are one and the same.

Dynamo guards that one object stays one, but not that two stay two. That matters if the code changes one of them, or
compares or looks up objects by identity. So only the objects of such classes are guarded, and most calls check none.
"""

import functools
import re
from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from fxdp import _torch
from fxdp._torch import TracedCall, TracePoint, Variable
from fxdp.capture.prepared import ARGUMENT, Preparations
from fxdp.model.objects import ATOMS
from fxdp.tree import is_a

# Dynamo's own guards tell two of these apart.
_TOLD_APART = (*ATOMS, Tensor, type, Enum, ModuleType, BuiltinFunctionType, CellType)
_LOOKUPS = re.compile("add|count|discard|fromkeys|get|id|index|pop|remove|(frozen)?set|setdefault|update")
# The tables of modules and functions, and what fxdp itself passes to the trace.
_NOT_THE_USERS = re.compile(
    rf".*\.(_parameters|_buffers|_modules|_\w*hooks\w*|__\w+__)|L\['({ARGUMENT}|batch)'\].*|L\['kwargs'\]"
)


def _kind_of(value: Any) -> Any:
    """Is equal for two objects that Dynamo's guards may take for each other. ``None`` if there can be no such two."""
    if type(value) is FunctionType:  # its code is guarded, and only a nested function shares that with others
        return value.__code__ if "<locals>" in value.__code__.co_qualname else None
    return None if is_a(value, _TOLD_APART) else type(value)


class Aliases:
    """The tests of identity in one trace."""

    def __init__(self, preparations: Preparations) -> None:
        self._preparations = preparations
        self._compared: set[Hashable] = set()

    def outcome(self, point: TracePoint, left: Variable, right: Variable) -> bool | None:
        """Guard and return the outcome of ``left is right``, unless Dynamo's own guards decide it."""
        try:
            one, other = _torch.finder_of_source(left.source), _torch.finder_of_source(right.source)
            first, second = one[1](*point.root_scope), other[1](*point.root_scope)
        except Exception:  # no guard could find them either
            return None
        if _kind_of(first) is None or _kind_of(first) is not _kind_of(second):
            return None
        if type(first) is FunctionType:  # decorators ask this in each layer, and a value of its own could not be copied
            self.note_comparison([left, right])
            return first is second
        key = f"{one[0]} is {other[0]}"
        self._preparations.read(point, "same", key, lambda *scope: str(one[1](*scope) is other[1](*scope))).realize()
        return first is second

    def note_comparison(self, operands: Iterable[Variable]) -> None:
        """Note values that are compared or hashed, which for most objects means by their identity."""
        for operand in operands:
            for value in _torch.existing_objects_in(operand):
                if type(value).__eq__ is object.__eq__:
                    operand.realize()  # Dynamo would take a function as a key without any guard
                    self._compared.add(_kind_of(value))

    def note_call(self, call: TracedCall) -> None:
        if _LOOKUPS.fullmatch(call.name):
            self.note_comparison(call.args[:1])

    def guard(self, point: TracePoint, refuse: Callable[[str], None]) -> None:
        """At the end of the trace, guard which objects are the same, for the classes where that has mattered."""
        changed = (value for value, *_ in _torch.traced_objects() if _torch.is_changed(value))
        kinds = {*self._compared, *map(_kind_of, changed)} - {None}
        groups = {kind: dict[Hashable, str]() for kind in kinds}
        for expression in sorted(point.guarded_expressions()) if kinds else ():
            if not _NOT_THE_USERS.fullmatch(expression):
                try:
                    (value,) = _torch.finder_of_all([expression])(*point.root_scope)
                except Exception:  # it is the state of torch, and no object
                    continue
                # One expression for each object is enough, but torch 2.11 does not guard that a function stays one.
                key = expression if type(value) in (FunctionType, functools.partial) else id(value)
                groups.get(_kind_of(value), {}).setdefault(key, expression)
        if len(groups.get(functools.partial, ())) > 1:
            refuse("the code compares a functools.partial, which a trace would not do by identity")
        if expressions := sorted(own for group in groups.values() if len(group) > 1 for own in group.values()):
            find = functools.partial(_pattern, _torch.finder_of_all(expressions))
            self._preparations.read(point, "aliases", ", ".join(expressions), find).realize()


def _pattern(find: Callable, *scope: dict[str, Any]) -> str:
    """For each of the objects that ``find`` gives, where it first occurs among them."""
    first: dict[int, int] = {}
    return str([first.setdefault(id(value), number) for number, value in enumerate(find(*scope))])
