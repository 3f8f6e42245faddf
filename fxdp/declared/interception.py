"""Seeing plain Python's calls of declared functions, for as long as an opened model runs.

A function may have been imported under any name, so its code is exchanged, and not a reference to it.
Operators need none of this, since a torch function mode sees them.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType
from typing import Any

import torch

from fxdp.declared import registry
from fxdp.declared.registry import Declaration

# Given a declaration, the arguments and the function that makes the call as usual, it returns the result.
Handler = Callable[[Declaration, Callable, tuple, dict[str, Any]], Any]

HOOKS: dict[int, Callable] = {}
_originals: dict[CodeType | None, FunctionType] = {}  # by the code that has taken their place


class DeclaredCalls:
    """While it has a user, each call of a declared function, on any thread, goes to ``handler``."""

    def __init__(self, handler: Handler) -> None:
        self._handler, self._lock = handler, threading.Lock()
        self._users: set[Hashable] = set()
        self._undo: list[Callable[[], None]] = []
        self._exchange_for = functools.cache(self._make_exchange)  # the same objects each time, so that guards hold

    def add(self, user: Hashable) -> None:
        with self._lock:
            if not self._users:
                self._install()
            self._users.add(user)

    def discard(self, user: Hashable) -> None:
        with self._lock:
            self._users.discard(user)
            while self._undo and not self._users:
                self._undo.pop()()

    def _install(self) -> None:
        for declaration in registry.declarations():
            target, function = declaration.target, declaration.function
            if isinstance(target, type) and issubclass(target, torch.autograd.Function):
                self._replace_apply(target, declaration)
            elif isinstance(function, FunctionType) and function.__code__ not in _originals:
                self._replace_code(function)

    def _replace_apply(self, target: Any, declaration: Declaration) -> None:
        own = vars(target).get("apply")

        def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            if cls is target:
                return self._handler(declaration, declaration.function, args, kwargs)
            return (own.__get__(None, cls) if own else super(target, cls).apply)(*args, **kwargs)  # type: ignore[misc]

        self._undo.append(lambda: setattr(target, "apply", own) if own else delattr(target, "apply"))
        target.apply = classmethod(apply)

    def _replace_code(self, function: FunctionType) -> None:
        code = function.__code__
        original, forwarding = self._exchange_for(function, code)
        original.__defaults__, original.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        self._undo.append(lambda: setattr(function, "__code__", code))
        function.__code__ = forwarding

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
