"""Recognising a loop of plain Python that only passes a value through a list of layers.

    for layer in self.layers:
        x = layer(x, mask)

Each layer lies on one device, so no single call in it could be pipelined. But nothing can happen between these calls.
So the first one may run all the layers as one module, and the others then return what they are given.
"""

import ast
import functools
import inspect
import linecache
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import nn

_CALLING_CODE = (f"{Path(__file__).parents[2]}{os.sep}", torch.nn.modules.module.__file__)
_PLAIN_ITERATORS = (nn.ModuleList.__iter__, nn.Sequential.__iter__)


class Loop(nn.Module):
    """Does what such a loop over ``layers`` does."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers: Any = layers

    def forward(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x


class Loops:
    """The loops over these lists of layers that the user's code may be in."""

    def __init__(self, lists: Iterable[nn.Module]) -> None:
        self._loops = [Loop(layers) for layers in lists if getattr(type(layers), "__iter__", None) in _PLAIN_ITERATORS]
        self._ahead = threading.local()

    def begun_by(self, layer: nn.Module) -> Loop | None:
        """The loop that is making its first call, which is this one of ``layer``."""
        for loop in self._loops:
            if next(iter(loop.layers), None) is layer and _is_called_by_loop_over(loop.layers):
                _, *others = layers = list(loop.layers)
                if any(own is layer for own in others):
                    return None
                self._ahead.calls = []  # which Ctrl-C may have left
                return loop if all(type(own).__call__ is nn.Module.__call__ for own in layers) else None
        return None

    def note_run(self, loop: Loop) -> None:
        """The first call has run all layers."""
        self._ahead.calls = [(loop, layer) for layer in list(loop.layers)[1:]]

    def has_run(self, layer: nn.Module) -> bool:
        """Whether this call of ``layer`` is the next of a loop that has run already."""
        calls = getattr(self._ahead, "calls", None)
        return bool(calls and calls[0][1] is layer and _is_called_by_loop_over(calls[0][0].layers))

    def pass_on(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of a call that `has_run`."""
        del self._ahead.calls[0]
        return x


def _is_called_by_loop_over(layers: nn.Module) -> bool:
    """Whether such a loop over ``layers`` is making the call of a module that fxdp is now serving."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_CALLING_CODE):
        frame = frame.f_back
    if frame is None or not (path := _looped_over(frame.f_code, frame.f_lineno)):
        return False
    found = frame.f_locals.get(path[0])
    for name in path[1:]:
        found = dict(found.named_children()).get(name) if isinstance(found, nn.Module) else None
    return found is layers


@functools.lru_cache(maxsize=256)
def _looped_over(code: CodeType, line: int) -> tuple[str, ...]:
    """The local variable and the attributes that name the list, if such a loop is at this line."""
    try:
        source = ast.parse("".join(linecache.getlines(code.co_filename)))
        loops = (node for node in ast.walk(source) if isinstance(node, ast.For))
        if not (
            loop := next((own for own in loops if _has_line(own.body[0], line) and _only_passes_on(own, code)), None)
        ):
            return ()
        compiled = compile(source, code.co_filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return ()
    is_current = any(_is_same(own, code) for own in _codes_within(compiled))  # the file may have been edited since
    return tuple(ast.unparse(loop.iter).split(".")) if is_current else ()


def _codes_within(code: CodeType) -> Iterator[CodeType]:
    for own in code.co_consts:
        if isinstance(own, CodeType):
            yield own
            yield from _codes_within(own)


def _is_same(first: CodeType, second: CodeType) -> bool:
    names = ("co_code", "co_names", "co_varnames", "co_firstlineno")
    return all(getattr(first, name) == getattr(second, name) for name in names)


def _has_line(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or 0)


def _only_passes_on(loop: ast.For, code: CodeType) -> bool:
    match loop:
        case ast.For(
            target=ast.Name(layer),
            body=[ast.Assign([ast.Name(result)], ast.Call(ast.Name(callee), [ast.Name(given), *args], keywords))],
        ) if layer == callee != result == given and loop.lineno < loop.body[0].lineno:
            # A layer could see or change a variable that is global, or shared with a closure.
            local = set(code.co_varnames) - set(code.co_cellvars)
            fixed = local - {layer, result}
            others = [*args, *(keyword.value for keyword in keywords)]
            return {layer, result} <= local and all(_is_among(own, fixed) for own in others)
    return False


def _is_among(argument: ast.expr, names: set[str]) -> bool:
    return isinstance(argument, ast.Constant) or (isinstance(argument, ast.Name) and argument.id in names)
