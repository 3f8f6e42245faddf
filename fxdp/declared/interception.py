"""Seeing plain Python's calls of declared functions, for as long as an opened model runs.

A function may have been imported under any name, so its code is exchanged, and not a reference to it.
Operators need none of this, since a torch function mode sees them.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

from fxdp import _torch
from fxdp.declared import registry
from fxdp.declared.registry import Declaration

# Given a declaration, the arguments and the function that makes the call as usual, it returns the result.
Handler = Callable[[Declaration, Callable, tuple, dict[str, Any]], Any]

HOOKS: dict[int, Callable] = {}
_originals: dict[CodeType | None, FunctionType] = {}  # by the code that has taken their place


class DeclaredCalls(_torch.SharedPatches):
    """While it has a user, each call of a declared function, on any thread, goes to ``handler``."""

    def __init__(self, handler: Handler) -> None:
        super().__init__(self._exchanges)
        self._handler = handler
        self._exchange_for = functools.cache(self._make_exchange)  # the same objects each time, so that guards hold

    def _exchanges(self) -> Iterator[_torch.Exchange]:
        for declaration in registry.declarations():
            target, function = declaration.target, declaration.function
            if isinstance(target, type) and issubclass(target, torch.autograd.Function):
                yield self._exchange_apply(target, declaration)
            elif isinstance(function, FunctionType) and function.__code__ not in _originals:
                original, forwarding = self._exchange_for(function, function.__code__)
                original.__defaults__, original.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
                yield function, "__code__", function.__code__, forwarding

    def _exchange_apply(self, target: Any, declaration: Declaration) -> _torch.Exchange:
        own = vars(target).get("apply")

        def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            if cls is target:
                return self._handler(declaration, declaration.function, args, kwargs)
            return (own.__get__(None, cls) if own else super(target, cls).apply)(*args, **kwargs)  # type: ignore[misc]

        return target, "apply", own or _torch.INHERITED, classmethod(apply)

    def _make_exchange(self, function: FunctionType, code: CodeType) -> tuple[FunctionType, CodeType]:
        """A function that keeps ``code``, and the code that takes its place in ``function``."""
        original = FunctionType(code, function.__globals__, function.__name__, None, function.__closure__)

        def hook(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # a trace has come here without seeing a declared call
                return original(*args, **kwargs)
            declaration = registry.declaration_of(function, type(args[0]) if args else None)
            return self._handler(declaration, original, args, kwargs) if declaration else original(*args, **kwargs)

        HOOKS[number := len(HOOKS)] = hook
        _originals[forwarding := _forwarding_code(code, number)] = original
        return original, forwarding


def original_of(function: Any) -> Any:
    """A function with the code that ``function`` has outside any opened model."""
    return _originals.get(getattr(function, "__code__", None), function)


def _forwarding_code(code: CodeType, number: int) -> CodeType:
    """Code that passes its arguments to the hook with this number.

    It has the parameters of ``code``, since callers and Dynamo inspect them. It imports the hook, since it runs with
    the function's own globals. A function also takes only code with as many free variables as its own.
    """
    arguments = inspect.getargs(code)
    positional, named = arguments.args[: code.co_argcount], arguments.args[code.co_argcount :]
    rest = [f"*{arguments.varargs}"] * bool(arguments.varargs)
    keywords = [f"**{arguments.varkw}"] * bool(arguments.varkw)
    only = code.co_posonlyargcount
    parameters = [*positional[:only], *["/"] * bool(only), *positional[only:], *(rest or ["*"] * bool(named)), *named]
    passed = [*positional, *rest, *(f"{name}={name}" for name in named)]
    cells = [f"fxdp_cell_{index}" for index in range(len(code.co_freevars))]
    source = (
        f"def outer({', '.join(cells)}):\n"
        f"    def forward({', '.join(parameters + keywords)}):\n"
        f"        {'nonlocal ' + ', '.join(cells) if cells else 'pass'}\n"
        f"        from {__name__} import HOOKS as fxdp_hooks\n"
        f"        return fxdp_hooks[{number}]({', '.join(passed + keywords)})\n"
        "    return forward"
    )
    exec(compile(source, __file__, "exec"), namespace := dict[str, Any]())
    return namespace["outer"](*cells).__code__.replace(co_name=code.co_name)
