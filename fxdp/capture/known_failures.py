"""Long traces that have failed, so that a second model of the same architecture need not find that out again.

A failed trace has no guards. In their place, what it had read is compared with what the other model has there. To
take a failure over by mistake would cost speed, but never change a result.
"""

import copy
import itertools
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.capture.blind_spots import ExtraGuards
from fxdp.capture.failures import Incompatible, Uncaptured
from fxdp.capture.observer import TraceObserver
from fxdp.capture.prepared import ARGUMENT
from fxdp.capture.users_objects import may_reach_a_model
from fxdp.model.objects import ATOMS
from fxdp.tree import is_a

_FEWEST_VALUES = 200  # a trace that reads fewer takes a few tenths of a second
_MOST_FAILURES = 64
_numbers = itertools.count()


@dataclass
class _Failure:
    """One failed trace.

    Attributes:
        namespace: The globals that the expressions in ``read`` refer to.
        read: The `_outline` of each value that it has read, by the expression that finds it.
    """

    kind: tuple
    error: Uncaptured
    namespace: dict[str, Any]
    read: dict[str, Any]
    guards: ExtraGuards
    number: int = field(default_factory=_numbers.__next__)

    def would_recur(self, arguments: dict[str, Any]) -> bool:
        try:
            values = _torch.finder_of_all(self.read)(arguments, self.namespace)
        except Exception:
            return False
        return self.guards.hold() and list(map(_outline, values)) == list(self.read.values())


FAILURES: deque[_Failure] = deque(maxlen=_MOST_FAILURES)


class KnownFailures:
    """One tracer's view of the failures. It takes each over once at most, since it may be asked to try again."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def add(self, kind: tuple, error: Uncaptured, observer: TraceObserver, namespace: Mapping[str, Any]) -> None:
        if not observer.has_started or len(observer.values) < _FEWEST_VALUES:
            return
        guards, named = ExtraGuards(), ((_torch.expression_of(source), own) for source, own in observer.values.items())
        guards.add_classes(observer.values.values())
        guards.add_environment(observer.environment)
        guards.release_attributes()
        read = {name: _outline(value) for name, value in named if _can_be_found(name, namespace)}
        if not (error.subclasses or isinstance(error, Incompatible) or may_reach_a_model([namespace, guards.classes])):
            FAILURES.append(failure := _Failure(kind, copy.copy(error), dict(namespace), read, guards))
            self._seen.add(failure.number)

    def raise_if_known(self, kind: tuple, arguments: dict[str, Any]) -> None:
        """Raise the failure that a trace with these arguments would end in, if another tracer's has."""
        for failure in reversed(FAILURES):
            if failure.number not in self._seen and failure.kind == kind:
                self._seen.add(failure.number)
                if failure.would_recur(arguments):
                    raise copy.copy(failure.error)


def _can_be_found(expression: str, namespace: Mapping[str, Any]) -> bool:
    """Dynamo removes some of a failed trace's globals, and no values are prepared for it."""
    has_globals = all(name in namespace for name in re.findall(r"\bG\['(\w+)'\]", expression))
    return bool(re.search(r"\b[LG]\[", expression)) and has_globals and f"L['{ARGUMENT}']" not in expression


def _outline(value: Any) -> Any:
    """What a trace may have learnt of ``value`` itself. It keeps nothing alive."""
    if type(value) in ATOMS or type(value) is torch.device:
        return repr(value)
    if is_a(value, Tensor):
        return type(value).__name__, value.dim(), value.dtype, value.device, value.requires_grad
    if type(value) in (FunctionType, MethodType):
        return getattr(value, "__code__", None)
    if is_a(value, dict):
        return [key if type(key) is str else None for key in dict.keys(value)]
    if type(value) in (list, tuple, set):
        return [repr(item) if type(item) in ATOMS else None for item in value]
    return value.__name__ if is_a(value, (type, BuiltinFunctionType, ModuleType)) else type(value).__qualname__
