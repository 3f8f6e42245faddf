"""Tracing the hooks of a ``device_map``, which accelerate hides from Dynamo even where they only move tensors."""

import inspect
import sys

from fxdp import _torch
from fxdp._torch import TracedCall, Variable


def trace_moving_hook(call: TracedCall) -> Variable | None:
    """The result of ``call``, if it is a method of a hook that accelerate has marked as not to be traced.

    A hook that offloads weights changes its module, and stays hidden. The hooks of a sequence are judged one by one.
    """
    hooks = sys.modules.get("accelerate.hooks")
    if hooks is None or call.receiver is None or call.name not in ("pre_forward", "post_forward"):
        return None
    hook = _torch.python_object(call.receiver)
    for kind in (hooks.AlignDevicesHook, hooks.SequentialHook):
        method = getattr(kind, call.name)
        is_hidden = getattr(call.function, "__func__", call.function) is method and hasattr(method, "__wrapped__")
        if is_hidden and isinstance(hook, kind) and not getattr(hook, "offload", False):
            return call.trace_instead(inspect.unwrap(method), call.receiver, *call.args, **call.kwargs)
    return None
