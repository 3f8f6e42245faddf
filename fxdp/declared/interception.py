"""Seeing plain Python's calls of declared functions, for as long as an opened model runs.

A function may have been imported under any name, so its code is exchanged, and not a reference to it.
Operators need none of this, since a torch function mode sees them.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType
from typing import Any

import torch

from fxdp.declared import registry
from fxdp.declared.registry import Declaration

# Given a declaration, the arguments and the function that makes the call as usual, it returns the result.
Handler = Callable[[Declaration, Callable, tuple, dict[str, Any]], Any]

_HOOK = "_fxdp_hook"


class DeclaredCalls:
    """While it has a user, each call of a declared function, on any thread, goes to ``handler``."""

    def __init__(self, handler: Handler) -> None:
        self._handler, self._lock = handler, threading.Lock()
        self._users: set[Hashable] = set()
        self._undo: list[Callable[[], None]] = []
        self._hook_for = functools.cache(self._make_hook)  # the same objects each time, so that guards hold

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
            elif isinstance(function, FunctionType) and _HOOK not in (function.__kwdefaults__ or ()):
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
        code, defaults = function.__code__, function.__kwdefaults__

        def undo() -> None:
            function.__code__, function.__kwdefaults__ = code, defaults

        original, hook = self._hook_for(function, code)
        original.__defaults__, original.__kwdefaults__ = function.__defaults__, defaults
        self._undo.append(undo)
        function.__kwdefaults__ = {**(defaults or {}), _HOOK: hook}
        function.__code__ = _forwarding_code(code.co_name, code.co_freevars)

    def _make_hook(self, function: FunctionType, code: CodeType) -> tuple[FunctionType, Callable]:
        original = FunctionType(code, function.__globals__, function.__name__, None, function.__closure__)

        def hook(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # a trace has come here without seeing a declared call
                return original(*args, **kwargs)
            declaration = registry.declaration_of(function, type(args[0]) if args else None)
            return self._handler(declaration, original, args, kwargs) if declaration else original(*args, **kwargs)

        vars(hook)["original"] = original
        return original, hook


def original_of(function: Any) -> Any:
    """A function with the code that ``function`` has outside any opened model."""
    hook = (getattr(function, "__kwdefaults__", None) or {}).get(_HOOK)
    return function if hook is None else hook.original


@functools.cache
def _forwarding_code(name: str, free: tuple[str, ...]) -> CodeType:
    """Code that passes its arguments to the hook. A function takes only code with as many free variables as its own."""
    cells = [f"cell_{index}" for index in range(len(free))]
    source = (
        f"def outer({', '.join(cells)}):\n"
        f"    def forward(*args, {_HOOK}, **kwargs):\n"
        f"        {'nonlocal ' + ', '.join(cells) if cells else 'pass'}\n"
        f"        return {_HOOK}(*args, **kwargs)\n"
        "    return forward"
    )
    exec(compile(source, __file__, "exec"), namespace := dict[str, Any]())
    return namespace["outer"](*cells).__code__.replace(co_name=name)
