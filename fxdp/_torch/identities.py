"""Guards that Dynamo leaves out where a trace relies on finding one particular object."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from fxdp._torch.names import declare
from fxdp._torch.operators import guard_identity
from fxdp._torch.variables import Variable

declare(
    """
    torch._dynamo.guards.GuardBuilder.DUPLICATE_INPUT
    torch._dynamo.source.is_from_global_source
    torch._dynamo.source.is_from_local_source
    torch._dynamo.variables.builder.make_dupe_guard
    """
)


def guard_of_alias(original: Callable, source: Any, first: Any) -> Callable | None:
    """The guard that ``source`` still gives the object which the trace has ``first`` found elsewhere.

    Dynamo makes none between a global and an argument, such as a script's ``config`` and its model's ``self.config``.
    """
    guard, known = original(source, first), torch._dynamo.source
    if guard is None and first is not None:
        for one, other in ((source, first), (first, source)):
            if known.is_from_local_source(one) and known.is_from_global_source(other):
                return functools.partial(torch._dynamo.guards.GuardBuilder.DUPLICATE_INPUT, source_b=first)
    return guard


def guard_untraced_function(function: Any, variable: Variable) -> None:
    """`guard_function`, if Dynamo will put it into the graph or call it at once, instead of tracing its body."""
    if type(function) is FunctionType:
        is_traced = issubclass(type(variable), torch._dynamo.variables.UserFunctionVariable)
        if not is_traced or is_assumed_constant(function):
            guard_function(function, variable)


def guard_function(function: Any, variable: Variable) -> None:
    """Have the trace hold for this very function. Dynamo guards only its code, whatever its closure or defaults are."""
    if type(function) is FunctionType and variable.source is not None:
        has_values = function.__closure__ or function.__defaults__ or function.__kwdefaults__
        if has_values and str(function.__module__).partition(".")[0] != "torch":
            guard_identity(variable)


def is_assumed_constant(function: Any) -> bool:
    """Whether Dynamo calls ``function`` while it traces, and keeps the result: ``assume_constant_result``."""
    return type(function) is FunctionType and vars(function).get("_dynamo_marked_constant", False)
