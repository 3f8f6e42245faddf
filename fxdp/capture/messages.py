"""Log records and warnings from a traced ``forward``. They are emitted after the graph has run, from their own line."""

import logging
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from fxdp import _torch
from fxdp._torch import UNKNOWN, Frame, TracedCall, Variable

_LEVELS = ("debug", "info", "warning", "warn", "error", "critical", "log")
_FUNCTIONS = (warnings.warn, *(getattr(logging, level) for level in _LEVELS))


class Message(NamedTuple):
    """One call of a function, or by name of a logger's method.

    Attributes:
        keywords: The names of its last arguments.
        callers: Functions that put the traced stack, outermost first, under the real call.
    """

    function: Callable | str
    keywords: tuple[str, ...]
    callers: tuple[Callable, ...]

    def emit(self, logger: Any, *values: Any) -> None:
        function = getattr(logger, self.function) if isinstance(self.function, str) else self.function
        count = len(values) - len(self.keywords)
        args, kwargs = values[:count], dict(zip(self.keywords, values[count:], strict=True))
        for caller in reversed(self.callers):
            function, args, kwargs = caller, (function, args, kwargs), {}
        function(*args, **kwargs)


def is_message(call: TracedCall) -> bool:
    """Whether ``call`` logs or warns.

    Libraries add methods to ``Logger`` that they name after a level, such as ``warning_once``.
    """
    if call.receiver is not None and issubclass(type(_torch.python_object(call.receiver)), logging.Logger):
        return call.name.partition("_")[0] in _LEVELS
    return any(call.function is function for function in _FUNCTIONS)


def obstacle(call: TracedCall) -> str | None:
    """Why this message cannot wait for the end of the call."""
    values = [*call.args, *call.kwargs.values()]
    if call.is_in_block:
        method = call.receiver and getattr(type(_torch.python_object(call.receiver)), call.name)
        if not hasattr(method, "cache_info") or any(_torch.constant_value(value) is UNKNOWN for value in values):
            return "a block that runs again in backward logs or warns"
    if any(_torch.is_preexisting(value) and _torch.items_of(value) for value in values):
        return "a message shows a container that may change"
    return None


def deferred(call: TracedCall) -> tuple[Message, Variable]:
    """The message, and the values to emit it with."""
    is_method = not any(call.function is function for function in _FUNCTIONS)
    callers = tuple(map(_caller_at, reversed(call.frames[:-1])))  # the outermost frame is fxdp's
    values = [call.receiver if is_method else call.constant(None), *call.args, *call.kwargs.values()]
    return Message(call.name if is_method else call.function, tuple(call.kwargs), callers), _torch.tuple_of(values)


def state_of(value: Variable, assignments: int) -> list:
    """Something that differs once ``value`` may print otherwise, given the trace's number of assignments so far."""
    if (items := _torch.items_of(value)) is not None:
        return [(id(item.realize()), state_of(item, assignments)) for item in items]
    if (example := _torch.example_of(value)) is not None:
        return _torch.versions([example]) if isinstance(example, Tensor) and not example.is_inference() else []
    is_fixed = _torch.constant_value(value) is not UNKNOWN or isinstance(_torch.python_object(value), logging.Logger)
    return [] if is_fixed or value.python_type() is str else [assignments]


def _caller_at(frame: Frame) -> Callable:
    """A function that makes a call from the line of ``frame``.

    Records and warning filters take their file, line and module from the stack.
    """
    code = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
    code = code.replace(co_filename=frame.filename, co_firstlineno=frame.line, co_name=frame.function)
    return FunctionType(code, frame.namespace)
