"""Seeing the calls of TorchScript and of compiled functions, whose operators no torch function mode sees."""

import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch

from fxdp._torch.names import declare

declare("torch._dynamo.eval_frame._callback_from_stance")

_Patch = tuple[Any, str, Any, Callable]  # the owner, the name, the original and its replacement


class SharedPatches:
    """Patches that are in place, for all threads, while they have a user. ``make`` is called at the first use."""

    def __init__(self, make: Callable[[], list[_Patch]]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._users: set[Hashable] = set()
        self._patches: list[_Patch] = []

    def add(self, user: Hashable) -> None:
        with self._lock:
            self._patches = self._patches or self._make()
            for owner, name, _, replacement in () if self._users else self._patches:
                setattr(owner, name, replacement)
            self._users.add(user)

    def discard(self, user: Hashable) -> None:
        with self._lock:
            self._users.discard(user)
            for owner, name, original, _ in () if self._users else self._patches:
                setattr(owner, name, original)


def script_calls(run_script: Callable) -> SharedPatches:
    """Have ``run_script`` make each call of TorchScript. It gets the script, the plain call and the arguments."""

    def patch(kind: type) -> _Patch:
        original = vars(kind)["__call__"]

        def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
            return run_script(script, original.__get__(script), args, kwargs)

        return kind, "__call__", original, call

    return SharedPatches(lambda: list(map(patch, (torch._C.ScriptFunction, torch._C.ScriptMethod))))


def compiled_calls(may_compile: Callable[[Any, tuple, dict[str, Any]], bool]) -> SharedPatches:
    """Ask ``may_compile`` before each call of a wrapper from ``torch.compile``, and run plain Python if it says no.

    It gets the function inside the wrapper, and the arguments.
    """

    def make() -> list[_Patch]:
        from torch._dynamo import eval_frame

        choose = eval_frame._callback_from_stance

        def choose_callback(callback: Any) -> Any:
            wrapper = sys._getframe(1).f_locals if callback else {}
            if "fn" not in wrapper or may_compile(wrapper["fn"], wrapper["args"], wrapper["kwargs"]):
                return choose(callback)
            if wrapper.get("fullgraph_count_enabled"):  # later releases raise if such a call has compiled no frame
                vars(eval_frame)["set_fullgraph_compiled_frame_count"](1)
            return None

        return [(eval_frame, "_callback_from_stance", choose, choose_callback)]

    return SharedPatches(make)
