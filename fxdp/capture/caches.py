"""Functions under ``functools.lru_cache``. Dynamo traces their body on every call, as if they had no cache.

That is right only if the body has no effects and the cache holds what the body would give now. So the body is traced
to show that it is pure. If the arguments are the same in every call, the trace then goes on with the real entry of the
cache. If they vary with the sizes of the inputs, it keeps the traced result, and each call checks the real entry.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch

from fxdp import _torch
from fxdp._torch import UNKNOWN, TracedCall, Variable
from fxdp.capture.prepared import Finder, Preparations
from fxdp.errors import CaptureError


class NeedsCache(Exception):
    """The trace would not do what the cached function does."""


class _Argument(NamedTuple):
    """How to compute an argument before a call. Arguments with the same ``key`` are equal in every call."""

    key: str
    find: Finder
    varies: bool = False


class Lookup(NamedTuple):
    """One call of a cached function, whose ``arguments`` are a pair of positional and keyword arguments."""

    function: Any
    arguments: _Argument

    def entry(self, *scope: dict[str, Any]) -> Any:
        """What the function returns on one device."""
        return self._call(self.function, scope)

    def recomputed(self, *scope: dict[str, Any]) -> Any:
        return self._call(self.function.__wrapped__, scope)

    def require_current(self, *scope: dict[str, Any]) -> None:
        if self.entry(*scope) != self.recomputed(*scope):
            raise CaptureError(f"the cache of {self.function.__name__} holds another value than it would compute now")

    def _call(self, function: Callable, scope: tuple) -> Any:
        args, keywords = self.arguments.find(*scope)
        return function(*args, **dict(keywords))


def is_cached(function: Any) -> bool:
    """Whether ``function`` has a cache that matters. Dynamo knows what to do with torch's own."""
    return hasattr(type(function), "cache_info") and str(function.__module__).partition(".")[0] != "torch"


class CachedCalls:
    """The calls of cached functions in one trace.

    Attributes:
        lookups: The entries to check before each run of the graph.
    """

    def __init__(self, preparations: Preparations) -> None:
        self._preparations = preparations
        self.lookups: dict[str, Lookup] = {}
        self._results: dict[tuple[str, str], Variable] = {}
        self._traced: list[tuple[str, Variable, Any]] = []

    def trace(self, call: TracedCall, has_logged: Callable[[], bool]) -> Variable:
        """The result of ``call``. ``has_logged`` tells whether its body has logged or warned.

        Raises:
            NeedsCache: If the function is not pure, or takes or returns what cannot be followed.
        """
        lookup = Lookup(call.function, _arguments_of(call))
        key = f"{id(call.function)} {lookup.arguments.key}"
        # Tracing the body is what guards the function, so it is traced once for each place where it is found.
        site = (call.finder_of(call.callee) or [""])[0], key
        if site in self._results and not call.is_in_block:
            return self._results[site]
        result, is_pure = call.trace_watching_effects()
        if not is_pure or (has_logged() and lookup.arguments.varies):
            raise NeedsCache
        # A function such as ``warning_once`` must really run once, and no more than once.
        value = (lookup.entry if has_logged() else lookup.recomputed)(*call.root_scope)
        if not call.has_value(result, value) or (has_logged() and isinstance(value, (list, dict, set))):
            raise NeedsCache
        if lookup.arguments.varies:
            self.lookups[key] = lookup
            self._traced.append((call.name, result, value))
        elif not has_logged():
            result = self._preparations.read(call, "cached", key, lookup.entry)
        if not call.is_in_block:
            self._results[site] = result
        return result

    @property
    def count(self) -> int:
        """How many calls have been traced whose entry each run of the graph has to check."""
        return len(self._traced)

    def changed_result(self, call: TracedCall) -> str | None:
        """The name of a function whose traced result was changed afterwards. On one device that changes its cache."""
        return next((name for name, result, value in self._traced if not call.has_value(result, value)), None)


def _arguments_of(call: TracedCall) -> _Argument:
    args = [_argument(call, value) for value in ([] if call.receiver is None else [call.receiver]) + list(call.args)]
    keywords = [_tuple_of([_constant(name), _argument(call, value)]) for name, value in call.kwargs.items()]
    return _tuple_of([_tuple_of(args), _tuple_of(keywords)])


def _argument(call: TracedCall, variable: Variable) -> _Argument:
    example = _torch.example_of(variable)
    if isinstance(example, torch.SymInt):
        return _size(call, example)
    if isinstance(example, torch.Tensor) or variable.python_type() in (list, dict, set):
        raise NeedsCache
    if variable.python_type() in (tuple, torch.Size):
        return _tuple_of([_argument(call, item) for item in _torch.items_of(variable) or ()], variable.python_type())
    if (value := _torch.constant_value(variable)) is not UNKNOWN:
        return _constant(value)
    if (found := call.finder_of(variable)) is None:
        raise NeedsCache
    return _Argument(*found, varies=example is not None)


def _constant(value: Any) -> _Argument:
    is_literal = value is None or type(value) in (str, bytes, int, float, bool, torch.device)
    return _Argument(repr(value) if is_literal else f"object {id(value)}", lambda *_: value)


def _tuple_of(items: list[_Argument], kind: type = tuple) -> _Argument:
    key, varies = f"({', '.join(item.key for item in items)})", any(item.varies for item in items)
    return _Argument(key, lambda *scope: kind([item.find(*scope) for item in items]), varies)


def _size(call: TracedCall, size: torch.SymInt) -> _Argument:
    expression = size.node.expr
    symbols = list(expression.free_symbols)
    finders = [finder for symbol in symbols if (finder := call.finder_of_symbol(size, symbol))]
    if len(finders) < len(symbols):  # it depends on the values in a tensor
        raise NeedsCache

    @functools.lru_cache(256)
    def evaluate(*values: int) -> int:
        return int(expression.xreplace(dict(zip(symbols, map(sympy.Integer, values), strict=True))))

    return _Argument(str(expression), lambda *scope: evaluate(*(find(*scope) for find in finders)), bool(symbols))
