"""The arguments of declared code that an opened model calls, as those of an island."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from torch import Tensor

from fxdp.arguments.call import Call, Slot
from fxdp.declared.registry import Declaration


def with_declared_axes(call: Call, declaration: Declaration) -> Call:
    """``call`` with its batch where the declaration says, in place of a guess."""
    axes = dict(zip(call.values, declaration.axes(call.args, call.kwargs).values(), strict=True))

    def axis_of(slot: Slot) -> int | None:
        axis, value = axes[slot.path[0]][1], slot.value
        exists = axis is not None and isinstance(value, Tensor) and -value.dim() <= axis < value.dim()
        return axis % value.dim() if exists and value.shape[axis] > 1 else None  # type: ignore[operator, index]

    found = [(slot, axis_of(slot)) for slot in call.slots]
    rows = next((slot.value.shape[axis] for slot, axis in found if axis is not None), 0)
    slots = [
        slot._replace(role=axis if axis is None or slot.value.shape[axis] == rows else None) for slot, axis in found
    ]
    return replace(call, slots=slots, rows=rows)


def site_key(declaration: Declaration, args: tuple, kwargs: dict[str, Any]) -> Hashable:
    """Tells apart the calls that should not share a trace: those whose whole tensors have other shapes."""
    given = dict(enumerate(args)) | kwargs
    whole = (given[key] for key, (_, axis) in declaration.axes(args, kwargs).items() if axis is None)
    return declaration, *(value.shape for value in whole if isinstance(value, Tensor) and not value.is_nested)
