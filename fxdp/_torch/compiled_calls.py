"""Seeing the calls of TorchScript and of compiled functions, whose operators no torch function mode sees."""

import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch

from fxdp._torch.names import declare

declare("torch._dynamo.eval_frame._callback_from_stance")


class CompiledCalls:
    """While it has a user, such calls on any thread are shown to these functions.

    Args:
        run_script: Makes a call of TorchScript, given the script, a function that makes it, and the arguments.
        on_compiled: Is given the function inside a wrapper from ``torch.compile``, just before that is called.
    """

    def __init__(self, run_script: Callable, on_compiled: Callable[[Any], None]) -> None:
        self._run_script, self._on_compiled = run_script, on_compiled
        self._users: set[Hashable] = set()
        self._lock = threading.Lock()
        self._patches: list[tuple[Any, str, Any, Callable]] = []

    def add(self, user: Hashable) -> None:
        with self._lock:
            self._patches = self._patches or self._make_patches()
            for owner, name, _, replacement in () if self._users else self._patches:
                setattr(owner, name, replacement)
            self._users.add(user)

    def discard(self, user: Hashable) -> None:
        with self._lock:
            self._users.discard(user)
            for owner, name, original, _ in () if self._users else self._patches:
                setattr(owner, name, original)

    def _make_patches(self) -> list[tuple[Any, str, Any, Callable]]:
        from torch._dynamo import eval_frame

        choose = eval_frame._callback_from_stance

        def choose_callback(callback: Any) -> Any:
            if callback and (function := sys._getframe(1).f_locals.get("fn")):
                self._on_compiled(function)
            return choose(callback)

        def script_patch(kind: type) -> tuple[Any, str, Any, Callable]:
            original = vars(kind)["__call__"]

            def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
                return self._run_script(script, original.__get__(script), args, kwargs)

            return kind, "__call__", original, call

        scripts = map(script_patch, (torch._C.ScriptFunction, torch._C.ScriptMethod))
        return [(eval_frame, "_callback_from_stance", choose, choose_callback), *scripts]
