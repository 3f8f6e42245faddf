"""Seeing the calls of TorchScript and of compiled functions, whose operators no torch function mode sees."""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from fxdp._torch.names import declare
from fxdp._torch.patches import Exchange, SharedPatches

declare("torch._dynamo.eval_frame._callback_from_stance")

# ``torch.cond`` and its like compile their branches to find the tensors that these close over, which would otherwise
# get no gradients. FlexAttention does so too, and needs memory for all pairs of positions unless the user compiles it.
_NEED_COMPILATION = ("torch._higher_order_ops.", "torch.nn.attention.")
_SET_COUNT = "set_fullgraph_compiled_frame_count"


def script_calls(run_script: Callable) -> SharedPatches:
    """Have ``run_script`` make each call of TorchScript. It gets the script, the plain call and the arguments."""

    def patch(kind: type) -> Exchange:
        original = vars(kind)["__call__"]

        def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
            return run_script(script, original.__get__(script), args, kwargs)

        return kind, "__call__", original, call

    return SharedPatches(functools.cache(lambda: list(map(patch, (torch._C.ScriptFunction, torch._C.ScriptMethod)))))


def compiled_calls(may_compile: Callable[[Any, tuple, dict[str, Any]], bool]) -> SharedPatches:
    """Ask ``may_compile`` before each call of a wrapper from ``torch.compile``, and run plain Python if it says no.

    It gets the function inside the wrapper, and the arguments. Torch's higher-order operators are compiled regardless.
    """

    @functools.cache
    def make() -> list[Exchange]:
        from torch._dynamo import eval_frame

        choose = eval_frame._callback_from_stance
        set_count: Any = vars(eval_frame).get(_SET_COUNT)
        thread = threading.local()

        def choose_callback(callback: Any) -> Any:
            wrapper = sys._getframe(1).f_locals if callback else {}
            if "fn" not in wrapper or may_compile(wrapper["fn"], wrapper["args"], wrapper["kwargs"]):
                return choose(callback)
            modules = getattr(wrapper["fn"], "__module__", None), _calling_module(sys._getframe(1))
            if any(str(module).startswith(_NEED_COMPILATION) for module in modules):
                return choose(callback)
            if wrapper.get("fullgraph_count_enabled"):
                thread.is_uncompiled = True
            return None

        def swap_count(count: int) -> int:
            """Later releases end a call with ``fullgraph`` by a count of -1, and raise if it has compiled no frame.

            Torch ignores a new count while one is running, so only the answer at the end can be changed.
            """
            earlier = set_count(count)
            return 1 if count < 0 and vars(thread).pop("is_uncompiled", False) else earlier

        counting = [(eval_frame, _SET_COUNT, set_count, swap_count)] if set_count else []
        return [(eval_frame, "_callback_from_stance", choose, choose_callback), *counting]

    return SharedPatches(make)


def _calling_module(frame: FrameType) -> str | None:
    return frame.f_back.f_globals.get("__name__") if frame.f_back else None  # a new thread may have no caller
