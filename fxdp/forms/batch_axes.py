"""Guessing where a call has its batch. Every guess gives the same result, so only speed is at stake."""

from typing import Any

import torch
from torch import Tensor, nn

from fxdp.runtime import tree
from fxdp.runtime.arguments import Call, Slot

OpenAxes = tuple[tuple[tree.Path, int], ...]

_MOST_GUESSES = 4


def island_call(args: tuple, kwargs: dict[str, Any], home: torch.device) -> Call:
    """An island's arguments. Its batch is taken to be the first axis of any length, and its like in the others."""
    values = {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
    slots = [Slot(path, leaf, None) for name, value in values.items() for path, leaf in tree.leaves(value, (name,))]
    splittable = [_may_hold_batch(slot.value) and slot.value.device == home for slot in slots]
    tensors = [slot.value for slot, flag in zip(slots, splittable, strict=True) if flag]
    leading = ((axis, tensor.shape[axis]) for tensor in tensors for axis in _leading_axes(tensor))
    axis, rows = next(leading, (0, 0))
    for index, slot in enumerate(slots):
        if splittable[index] and rows:
            found = (own for own in (axis, 0) if slot.value.shape[own : own + 1] == (rows,))
            slots[index] = slot._replace(role=next(found, None))
    return Call(values, len(args), slots, rows, None)


def other_guesses(call: Call, tries_other_sizes: bool) -> list[OpenAxes]:
    """What to try if the roles of ``call`` fail or spread little. In each guess the trace finds the other axes."""
    marks = call.marks
    if not marks:
        return []
    first = marks[0].value
    slots = [slot for slot in call.slots if _may_hold_batch(slot.value) and slot.value.device == first.device]
    primaries = {call.rows: marks[0]}
    for slot in slots if tries_other_sizes else ():
        for axis in _leading_axes(slot.value) if slot.path[0] != call.target_key else ():
            key = slot.value.shape[axis]
            primaries.setdefault(
                -key if slot.value is first and axis != marks[0].role else key, slot._replace(role=axis)
            )
    guesses = [_open_axes(primary, slots) for primary in primaries.values()]
    return guesses[len(guesses[0]) == 1 :][:_MOST_GUESSES]


def _open_axes(primary: Slot, slots: list[Slot]) -> OpenAxes:
    """The batch's axis, every other of its length, and first axes that may hold it several times, as for heads."""
    assert isinstance(primary.role, int)
    rows = primary.value.shape[primary.role]
    alike = [
        (slot.path, axis)
        for slot in slots
        for axis, size in enumerate(slot.value.shape)
        if slot.value is not primary.value and (size == rows or (axis == 0 and size and size % rows == 0))
    ]
    own = [(primary.path, axis) for axis, size in enumerate(primary.value.shape) if size == rows] if alike else []
    return tuple(dict.fromkeys([(primary.path, primary.role), *own, *alike]))


def _may_hold_batch(value: Any) -> bool:
    is_data = isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
    return is_data and value.layout == torch.strided and not value.is_nested


def _leading_axes(tensor: Tensor) -> list[int]:
    """Of the first two axes, those with several entries. The last axis of a float tensor holds features."""
    count = min(2, max(1, tensor.dim() - tensor.is_floating_point()), tensor.dim())
    return [axis for axis in range(count) if tensor.shape[axis] > 1]
