"""One call's arguments, each with its role: split along an axis, split by item, or whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fxdp import tree
from fxdp.arguments.packed import split_packed
from fxdp.devices.links import send
from fxdp.errors import FxdpError
from fxdp.runtime.shards import Split

ITEMS = "items"
PACKED = "packed"
UNCLEAR = "unclear"  # a list of numbers as long as the batch; only the replica form has to know

Role = int | str | Callable | None


class Slot(NamedTuple):
    """A part of the arguments that has one role."""

    path: tree.Path
    value: Any
    role: Role


@dataclass(frozen=True)
class Call:
    """The arguments of one call of the model, with their roles.

    Attributes:
        values: The arguments by name, the positional ones first.
        positional: How many were passed by position.
        rows: The batch size; 0 if there is no batch.
        target_key: The name of the criterion's target, if this call has one.
        open_axes: In place of the slots' roles: the batch axis, then others that may hold the batch. The trace tells.
        checks_devices: Some arguments lie off the first device, and the trace is to tell whether they can stay there.
    """

    values: dict[str, Any]
    positional: int
    slots: list[Slot]
    rows: int
    target_key: str | None
    open_axes: tuple[tuple[tree.Path, int], ...] = ()
    checks_devices: bool = False

    @classmethod
    def without_roles(cls, args: Sequence[Any], kwargs: dict[str, Any]) -> "Call":
        """A call with a slot for each leaf of the arguments, in which no batch has been found yet."""
        values = {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
        slots = [Slot(path, leaf, None) for name, own in values.items() for path, leaf in tree.leaves(own, (name,))]
        return cls(values, len(args), slots, 0, None)

    @property
    def args(self) -> tuple:
        return tuple(self.values.values())[: self.positional]

    @property
    def kwargs(self) -> dict[str, Any]:
        return {name: value for name, value in list(self.values.items())[self.positional :] if name != self.target_key}

    @property
    def target(self) -> Any:
        return self.values[self.target_key] if self.target_key else None

    @property
    def axes(self) -> list[tuple[Tensor, int]]:
        return [(slot.value, slot.role) for slot in self.slots if isinstance(slot.role, int)]

    @property
    def marks(self) -> list[Slot]:
        """The axes that are traced as symbols, the batch's first."""
        if not self.open_axes:
            return [slot for slot in self.slots if type(slot.role) is int]
        values = {slot.path: slot.value for slot in self.slots}
        return [Slot(path, values[path], axis) for path, axis in self.open_axes]

    @property
    def has_several_samples(self) -> bool:
        """Whether a list holds several tensors, each of which may be a sample with a first axis of length one."""
        return any(path[-1] == 1 and len(path) > 1 and isinstance(value, Tensor) for path, value, _ in self.slots)

    def map(self, change: Callable[[Slot], Any]) -> "Call":
        """The same call with other values. Containers in which nothing changes stay the caller's own objects."""
        slots = [slot._replace(value=change(slot)) for slot in self.slots]
        changed = {
            new.path: new.value for old, new in zip(self.slots, slots, strict=True) if new.value is not old.value
        }
        touched = {path[:length] for path in changed for length in range(len(path))}

        return replace(self, values=_substitute(self.values, (), changed, touched), slots=slots)

    def stays(self, slot: Slot, tensor: Tensor) -> bool:
        """Whether a CPU tensor stays there. Beside a batch on an accelerator it is there on purpose, as lengths are."""
        return tensor.is_cpu and slot.path[0] != self.target_key and any(not first.is_cpu for first, _ in self.axes[:1])

    def _move(self, slot: Slot, value: Any, device: torch.device) -> Any:
        def move(leaf: Any) -> Any:
            is_movable = isinstance(leaf, PackedSequence) or (isinstance(leaf, Tensor) and not self.stays(slot, leaf))
            return send(leaf, device) if is_movable else leaf

        return move(value) if isinstance(value, Tensor) else tree.map_leaves(move, value)

    def to(self, device: torch.device) -> "Call":
        return self.map(lambda slot: self._move(slot, slot.value, device))

    def scatter(self, split: Split) -> list["Call"]:
        """One call per device, without the target."""
        own = [slot for slot in self.slots if slot.path[0] != self.target_key]
        cut = {slot.path: _cut(slot, split) for slot in own}

        def shard(index: int, device: torch.device) -> "Call":
            def part(slot: Slot) -> Any:
                if slot.path not in cut:
                    return slot.value
                value = cut[slot.path][index]
                moved = self._move(slot, value, device)
                # Views of one batch share a version counter, so one replica's write would upset the others.
                return moved.clone() if moved is value and isinstance(value, Tensor) and len(split.sizes) > 1 else moved

            return self.map(part)

        return [shard(index, device) for index, device in enumerate(split.devices)]


def _substitute(value: Any, path: tree.Path, changed: dict[tree.Path, Any], touched: set[tree.Path]) -> Any:
    if path not in touched:
        return changed.get(path, value)
    parts = (tree.children(value) or {}).items()
    return tree.rebuild(value, {key: _substitute(part, (*path, key), changed, touched) for key, part in parts})


def _cut(slot: Slot, split: Split) -> Sequence[Any]:
    path, value, role = slot
    spans = [slice(start, start + size) for start, size in zip(split.starts, split.sizes, strict=True)]
    if role is None:
        return [value] * len(spans)
    if isinstance(role, int):
        return value.split(split.sizes, role) if value.layout == torch.strided else _cut_sparse(slot, role, split)
    if role == ITEMS:
        return [value[span] for span in spans]
    if role == PACKED:
        return split_packed(value, split.sizes)
    if not callable(role):
        raise two_readings(path, len(value))
    shards = list(role(value, split.sizes))
    if len(shards) != len(spans):
        raise FxdpError(
            f"The in_dims function for {tree.describe(path)} returned {len(shards)} shards for the sizes "
            f"{split.sizes}. It must return one shard per size."
        )
    return shards


def _cut_sparse(slot: Slot, axis: int, split: Split) -> list[Tensor]:
    value = slot.value
    if not value.is_sparse and (value.layout not in (torch.sparse_csr, torch.sparse_csc) or value.dim() != 2):
        raise FxdpError(
            f"{tree.describe(slot.path)} is a {value.layout} tensor with {value.dim()} axes, which torch cannot cut "
            "into shards. Pass it dense or in the COO layout, or split it with a function in in_dims."
        )
    entries = value if value.is_sparse else value.to_sparse()
    parts = (entries.narrow_copy(axis, start, size) for start, size in zip(split.starts, split.sizes, strict=True))
    return [part if value.is_sparse else part.to_sparse(layout=value.layout) for part in parts]


def two_readings(path: tree.Path, length: int, inner: int | None = None) -> FxdpError:
    """The error for a list that may or may not hold one item per sample."""
    other = "one value for the whole batch" if inner is None else f"{length} inputs that each hold a batch"
    return FxdpError(
        f"The list {tree.describe(path)} can be read in two ways: as {length} samples, or as {other}. "
        f"Pass in_dims={tree.nest(path, ITEMS)!r} for the first, or in_dims={tree.nest(path, inner)!r} for the second."
    )
