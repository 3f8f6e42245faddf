"""What two nets must have in common to share their traces, beyond what the guards of those traces check."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from fxdp.costs import cost_model
from fxdp.model import objects
from fxdp.options import Options
from fxdp.tree import is_a

_DEPTH = 4  # a model may hold its trainer, and through it most of the program


def kind_of_net(model: Any, options: Options) -> Hashable:
    """The options that the passes follow, and the names in the report. It holds nothing of the user's."""
    parts = list(model.named_modules()) if isinstance(model, nn.Module) else []
    outline = tuple((name, type(part).__qualname__, _group_of(part)) for name, part in parts)
    numbers = _types_of_numbers([part for _, part in parts])
    return outline, numbers, repr(replace(options, criterion=None)), cost_model(options.devices[0])


def _types_of_numbers(modules: list[nn.Module]) -> Hashable:
    """The types of the numbers that the modules hold. No guard tells ``(1,)`` from ``(1.0,)``, or 0.0 from -0.0."""
    level: list[Any] = [
        value for own in modules for name, value in vars(own).items() if name not in objects.OF_EVERY_MODULE
    ]
    seen, sizes = dict[int, Any](), dict[int, int]()
    numbers: list[str] = []
    for _ in range(_DEPTH):
        values, level = level, []
        for value in values:
            if type(value) in (bool, int, float):
                numbers.append("-0.0" if not value and repr(value) == "-0.0" else type(value).__name__)
            if is_a(value, (Tensor, nn.Module)) or objects.is_opaque(value) or objects.is_bulk(value, sizes):
                continue
            if id(value) in seen:
                continue
            seen[id(value)] = value
            level += (objects.parts if objects.is_composite(value) else objects.entries)(value).values()
            level += (objects.attributes(value) or {}).values()
    return tuple(numbers)


def _group_of(part: nn.Module) -> str | None:
    """A trace holds a process group by its name, which no guard watches."""
    return getattr(part.process_group, "group_name", None) if isinstance(part, nn.SyncBatchNorm) else None
