"""Guessing where a call has its batch. Every guess gives the same result, so only speed is at stake."""

import functools
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch, tree
from fxdp.arguments.call import Call, Slot
from fxdp.capture.failures import FOLLOWS_DATA, Uncaptured
from fxdp.model.location import other_device
from fxdp.passes.analysis.work import LITTLE_SPREAD, Workload
from fxdp.runtime.lazy.tensor import split_axis

OpenAxes = tuple[tuple[tree.Path, int], ...]

_MOST_GUESSES = 4
_TOLERANCE = 0.05


class PoorSplit(Exception):
    """The program spreads so little that the batch may lie on another axis. Nothing has run.

    Attributes:
        tie: Set if no guess is left, and islands should do better: the failure to report.
    """

    def __init__(self, spread: float, tie: Uncaptured | None = None) -> None:
        self.spread, self.tie = spread, tie


class BatchSearch:
    """One call's search for the axis that spreads best.

    Args:
        usual: The spread of earlier calls of this kind. Only a program that falls short of it starts a search.
        may_open: Whether islands may take the place of a program that spreads little.

    Attributes:
        accepted: The spread of the program that was chosen.
        tie: The first failure that was due to a tied batch size.
    """

    def __init__(
        self, guesses: Callable[[], list[OpenAxes]], usual: float | None, may_open: bool, is_island: bool
    ) -> None:
        self.accepted: float | None = None
        self.tie: Uncaptured | None = None
        self._make_guesses, self._usual, self._may_open = guesses, usual, may_open
        self._is_island = is_island and may_open
        self._best: tuple[float, OpenAxes] | None = None
        self._is_over = False

    @functools.cached_property
    def _guesses(self) -> list[OpenAxes]:
        return self._make_guesses()

    def judge(self, spread: float, workload: Workload) -> None:
        """Raise `PoorSplit` if another guess is to be tried, or islands."""
        if workload.follows_data and self._is_island and self._best is None and self._usual is None:
            raise PoorSplit(spread, Uncaptured(FOLLOWS_DATA))  # its layers will be given tensors of known sizes
        is_poor = workload.is_poorly_split
        if self._best is not None:
            is_poor |= spread < self._best[0]
        elif self._usual is not None:
            is_poor &= spread < self._usual - _TOLERANCE
        if is_poor and not self._is_over and (self._best or self._guesses):
            raise PoorSplit(spread)
        if self.tie and self._may_open and self._usual is None and spread < LITTLE_SPREAD:
            raise PoorSplit(spread, self.tie)
        self.accepted = spread

    def after_poor_split(self, tried: OpenAxes, spread: float) -> OpenAxes:
        self._best = max(self._best or (spread, tried), (spread, tried), key=lambda found: found[0])
        return self._next() or ()

    def after_failure(self, error: Uncaptured) -> OpenAxes | None:
        """The next guess; ``None`` if there is none, or another would fail alike."""
        self.tie = self.tie or (error if error.ties_batch_size else None)
        is_hopeless = self._best is None and (error.follows_data or not self.tie)
        return None if self._is_over or is_hopeless else self._next()

    def _next(self) -> OpenAxes | None:
        if self._guesses:
            return self._guesses.pop(0)
        self._is_over = True
        return self._best[1] if self._best else None


def island_call(
    args: tuple,
    kwargs: dict[str, Any],
    home: torch.device,
    module: nn.Module | None = None,
    others: Sequence[torch.device] = (),
) -> Call:
    """An island's arguments.

    Its batch is taken to be the axis along which one lies in shards, or else the first of any length, and its like
    in the others. It lies on ``home`` or one of the ``others``, unless none does and ``module`` is at home.
    """
    call = Call.without_roles(args, kwargs)
    slots = call.slots
    splittable = [_may_hold_batch(slot.value) and slot.value.device in (home, *others) for slot in slots]
    if not any(splittable) and module is not None and other_device(module, home) is None:
        splittable = [_may_hold_batch(slot.value) for slot in slots]
    tensors = [slot.value for slot, flag in zip(slots, splittable, strict=True) if flag]
    # A checkpoint must find the same axis again, by when the shards may be gone.
    sharded = [(t, axis) for t in tensors if (axis := split_axis(t)) is not None and not _torch.saved_tensor_hooks()]
    leading = chain(sharded, ((tensor, axis) for tensor in tensors for axis in _leading_axes(tensor)))
    first, axis = next(leading, (None, 0))
    rows = 0 if first is None else first.shape[axis]
    for index, slot in enumerate(slots):
        if splittable[index] and first is not None:
            broadcast = (axis + slot.value.dim() - first.dim(),) if sharded else ()
            found = (own for own in (axis, *broadcast, 0) if own >= 0 and slot.value.shape[own : own + 1] == (rows,))
            slots[index] = slot._replace(role=next(found, None))
    return Call(call.values, call.positional, slots, rows, None)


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
