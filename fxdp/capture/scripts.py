"""TorchScript modules and functions, which Dynamo cannot look into. The trace calls their translation instead.

Before each call the script's attributes are read anew, so a trace follows its weights and its ``training`` flag.
"""

import functools
import weakref
from typing import Any

import torch

from fxdp import _torch
from fxdp._torch import TracedCall, TracePoint, Variable
from fxdp.capture.prepared import Preparations

_translations: weakref.WeakKeyDictionary[Any, _torch.Translation] = weakref.WeakKeyDictionary()


class _Member:
    """Has one attribute, which stands for that of a TorchScript module."""


def is_script_module(value: Any) -> bool:
    return issubclass(type(value), torch.jit.ScriptModule)


def is_script(function: Any) -> bool:
    """Whether a call of ``function`` is to be translated.

    Dynamo would trace a script function's Python source, which reads its globals anew and has other rules for lists.
    """
    return type(function) is torch.jit.ScriptFunction or is_script_module(function)


def call_script(call: TracedCall, preparations: Preparations) -> Variable | None:
    """The result of calling a TorchScript module or function; ``None`` if it was made in the trace."""
    if (found := call.finder_of(call.callee)) is None:
        return None
    expression, find = found
    function = preparations.read(call, "script", expression, lambda *scope: _callable(find(*scope)))
    return call.trace_call_of(function)


def owner_of_attribute(point: TracePoint, module: Variable, name: str, preparations: Preparations) -> Variable | None:
    """An object whose attribute ``name`` the trace can read in place of the TorchScript module's."""
    if (found := point.finder_of(module)) is None:
        return None
    expression, find = found

    def find_member(*scope: dict[str, Any]) -> _Member:
        value, member = getattr(find(*scope), name), _Member()
        vars(member)[name] = _in_python(value) if isinstance(value, torch.ScriptMethod) else value
        return member

    return preparations.read(point, "script", f"{expression} {name}", find_member)


def _callable(script: Any) -> Any:
    if type(script) is torch.jit.ScriptFunction:
        return _in_python(script)
    has_hooks = _torch.call_hooks(script) or any(_torch.global_module_hooks())
    if has_hooks or not isinstance(script.forward, torch.ScriptMethod):
        return functools.partial(_torch.untranslated, "a hook or a wrapper")
    return _in_python(script.forward)


def _in_python(script: Any) -> functools.partial:
    translation = _translation(script)
    return functools.partial(translation.function, translation.state(script))


def _translation(script: Any) -> _torch.Translation:
    if script not in _translations:
        _translations[script] = _torch.translate(script)
    return _translations[script]
