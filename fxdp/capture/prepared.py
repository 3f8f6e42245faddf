"""Values that Dynamo cannot compute. They are computed before each call, and the trace reads them as arguments.

Dynamo guards whatever the trace reads from them, just as it does for the model's own attributes.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fxdp._torch import TracePoint, Variable

ARGUMENT = "prepared"  # its name in the traced function

# Computes a value from the traced function's arguments and globals.
Finder = Callable[[dict[str, Any], dict[str, Any]], Any]


class Prepared:
    """One call's values, as attributes."""


class Preparations:
    """How to compute the values that the traces of one model read."""

    def __init__(self) -> None:
        self._finders: dict[str, tuple[str, Finder]] = {}

    def fill(self, arguments: dict[str, Any], namespace: dict[str, Any]) -> None:
        """Compute every value. One that belongs to another trace may fail, and then that trace's guards do too."""
        values = vars(arguments[ARGUMENT])
        for name, find in self._finders.values():
            with suppress(Exception):
                values[name] = find(arguments, namespace)

    def read(self, point: TracePoint, kind: str, key: str, find: Finder) -> Variable:
        """In a trace, the value that ``find`` will give before each call. Equal keys share one value."""
        name, _ = self._finders.setdefault(f"{kind} {key}", (f"fxdp_{kind}_{len(self._finders)}", find))
        arguments, namespace = point.root_scope
        if name not in (values := vars(arguments[ARGUMENT])):
            values[name] = find(arguments, namespace)
        return point.attribute_of_argument(ARGUMENT, name)
