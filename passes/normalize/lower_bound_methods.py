"""Lower bound methods: callables that hold on to the original module, and so to its device."""

import functools
import types

from fxdp.model.references import References
from fxdp.passes.program import Program
from fxdp.reporting import Row

NAME = "lower bound methods"


def lower_bound_methods(program: Program) -> list[Row]:
    """Report each bound callable. Tracing has inlined them, so what they hold is among the graph's inputs."""
    # They matter only to replicas, and a ``device_map`` puts two on each of its modules.
    return [] if program.is_pipeline else method_rows(program.references, "inlined into the graph")


def method_rows(references: References, done: str = "bound to each replica") -> list[Row]:
    return [Row(NAME, path, _describe(function), done) for path, function in references.bound_callables()]


def _describe(function: object) -> str:
    if isinstance(function, types.MethodType):
        return "method bound to the instance"
    if isinstance(function, functools.partial):
        return "partial that holds part of the model"
    kind = "lambda" if getattr(function, "__name__", "") == "<lambda>" else "closure"
    return f"{kind} that holds part of the model"
