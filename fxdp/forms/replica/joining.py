"""Joining the replicas' values into one, where there is no graph to say how."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fxdp import tree
from fxdp.arguments.call import ITEMS
from fxdp.arguments.packed import join_packed
from fxdp.devices.links import send
from fxdp.errors import FxdpError
from fxdp.forms.replica.padding import follows_rows, lengths_differ, pad_to_longest
from fxdp.runtime.shards import Split

AUTO: Any = "auto"
BY_PARTS: Any = object()


class Joiner(ABC):
    """Walks the replicas' values side by side, and rebuilds their containers. A subclass supplies the rules."""

    def join(self, values: Sequence[Any], path: tree.Path = ("output",)) -> Any:
        """One value for ``values``, which are what each replica has at ``path``."""
        if tree.hides_its_class(values[0]):
            return values[0]
        if (joined := self.join_whole(values, path)) is not BY_PARTS:
            return joined
        parts = [tree.children(value) or {} for value in values]
        if any(part.keys() != parts[0].keys() for part in parts):
            return self.join_unlike(values, path)
        joined = {key: self.join([part[key] for part in parts], (*path, key)) for key in parts[0]}
        return values[0] if all(joined[key] is parts[0][key] for key in joined) else tree.rebuild(values[0], joined)

    @abstractmethod
    def join_whole(self, values: Sequence[Any], path: tree.Path) -> Any:
        """The joined value, or `BY_PARTS` for containers that are to be joined key by key."""

    @abstractmethod
    def join_unlike(self, values: Sequence[Any], path: tree.Path) -> Any:
        """The joined value of containers whose keys differ."""


def batch_axes(parts: Sequence[Tensor], split: Split) -> list[int]:
    """The axes on which every part has as many entries as its shard has rows, and agrees with the others elsewhere."""
    lengths = list(zip(*(part.shape for part in parts), strict=False))
    return [axis for axis in _joinable_axes(parts) if lengths[axis] == split.sizes]


def _joinable_axes(parts: Sequence[Tensor]) -> list[int]:
    if len({part.dim() for part in parts}) > 1:
        return []
    varying = [axis for axis in range(parts[0].dim()) if len({part.shape[axis] for part in parts}) > 1]
    return [] if len(varying) > 1 else varying or list(range(parts[0].dim()))


def are_equal(values: Sequence[Any]) -> bool:
    first = values[0]
    if isinstance(first, Tensor):
        return all(torch.equal(first, send(value, first.device)) for value in values[1:])
    results = (value is first or value == first for value in values[1:])
    return all(result if isinstance(result, bool) else getattr(result, "all", bool)() for result in results)


def _concatenate(parts: Sequence[Tensor], split: Split, axis: int) -> Tensor:
    if all(part.is_cpu for part in parts):  # the model put them there
        return torch.cat(list(parts), axis)
    return split.gather(parts, axis, dtype=parts[0].dtype)


def weighted_mean(values: Sequence[Any], split: Split) -> Any:
    return _total([value * (size / split.rows) for value, size in zip(values, split.sizes, strict=True)])


def _total(values: Sequence[Any]) -> Any:
    first, *others = (send(value, values[0].device) if isinstance(value, Tensor) else value for value in values)
    return sum(others, first)


@dataclass
class StoredJoiner(Joiner):
    """Joins one value that the model stored: per-sample tensors are gathered, anything else is the first replica's.

    Attributes:
        state: The model's own tensors.
        axes: The batch axis of each tensor within the value, as far as known. Joining adds to it.
        has_averaged: Whether it held a scalar, such as an auxiliary loss, that differed between the replicas.
    """

    split: Split
    dim: int
    state: Container
    axes: dict[tree.Path, int]
    has_averaged: bool = False

    def join_whole(self, values: Sequence[Any], path: tree.Path) -> Any:
        first = values[0]
        if first in self.state or any(type(value) is not type(first) for value in values) or not tree.tensors(first):
            return first
        return self._join_tensors(values, path) if isinstance(first, Tensor) else BY_PARTS

    def join_unlike(self, values: Sequence[Any], path: tree.Path) -> Any:
        return values[0]

    def _join_tensors(self, parts: Sequence[Tensor], path: tree.Path) -> Tensor:
        axes = batch_axes(parts, self.split)
        if self.axes.get(path) not in axes:
            is_scalar = all(part.dim() == 0 and part.is_floating_point() for part in parts)
            # A cached table may be as long as a shard by chance.
            if not (axes or is_scalar) or are_equal(parts):
                return parts[0]
            if is_scalar:
                self.has_averaged = True
                return weighted_mean(parts, self.split)
            self.axes[path] = self.dim if self.dim in axes else axes[0]
        return _concatenate(parts, self.split, self.axes[path])


@dataclass
class OutputJoiner(Joiner):
    """Joins one call's outputs as ``out_dims`` says, and elsewhere as their shapes suggest.

    Attributes:
        has_items: Whether an input was split by item, which makes a list of the shard's length likely to be too.
        state: The model's own tensors.
        axes: Batch axes that earlier calls showed beyond doubt, by path.
        defer: If set, stands in for gathering a tensor that has one entry per row.
        pad_value: A prefix tree of the output: what to append to the shorter shards.
        guessed: The paths of the tensors whose shapes left their batch axis in doubt.
        averaged: The paths of the scalars that were averaged for want of anything better.
    """

    split: Split
    dim: int
    has_items: bool
    state: Container
    axes: dict[tree.Path, int]
    defer: Callable[[Sequence[Tensor], int], Tensor] | None = None
    pad_value: Any = None
    out_dims: Any = AUTO
    guessed: list[str] = field(default_factory=list)
    averaged: list[str] = field(default_factory=list)

    def join_whole(self, values: Sequence[Any], path: tree.Path) -> Any:
        first, spec = values[0], tree.subtree_at(self.out_dims, path[1:], AUTO)
        if callable(spec):
            return spec(list(values))
        if spec is None or (spec == AUTO and len(values) == 1) or all(value is None for value in values):
            return first
        if not all(tree.is_a(value, Tensor if tree.is_a(first, Tensor) else type(first)) for value in values):
            raise self._error(path, f"has the types {', '.join(type(value).__name__ for value in values)}")
        if spec == ITEMS or (spec == AUTO and self._are_items(values, path)):
            if not isinstance(first, (list, tuple)):
                raise self._error(path, f"is to be joined by item, but is a {type(first).__name__}")
            items = (tree.map_leaves(self._to_first_device, item) for value in values for item in value)
            return tree.rebuild(first, dict(enumerate(items)))
        return self._join_leaves(values, spec, path) if tree.children(first) is None else BY_PARTS

    def join_unlike(self, values: Sequence[Any], path: tree.Path) -> Any:
        raise self._error(path, "has other keys or another length on each replica")

    def _to_first_device(self, leaf: Any) -> Any:
        devices = self.split.devices
        return send(leaf, devices[0]) if isinstance(leaf, Tensor) and leaf.device in devices else leaf

    def _are_items(self, values: Sequence[Any], path: tree.Path) -> bool:
        if not tree.is_a(values[0], list) or tuple(map(tree.length, values)) != self.split.sizes:
            return False
        if self.has_items or len(set(self.split.sizes)) > 1:
            return True
        tensors = tree.tensors(values[0])
        if tensors and all(tensor.dim() == 0 for tensor in tensors):
            raise self._error(path, "may hold one scalar per sample, or several for the whole shard")
        return not any(self.split.sizes[0] in tensor.shape for tensor in tensors)

    def _join_leaves(self, values: Sequence[Any], spec: Any, path: tree.Path) -> Any:
        first = values[0]
        if spec in ("sum", "mean") and isinstance(first, (Tensor, int, float)):
            return weighted_mean(values, self.split) if spec == "mean" else _total(values)
        if isinstance(first, Tensor):
            return self._join_tensors(values, spec, path)
        if isinstance(first, PackedSequence):
            return join_packed(values, self.split.devices[0])
        if isinstance(first, torch.device):
            return first
        if isinstance(first, torch.Size) and len(set(map(len, values))) == 1:
            shapes = [torch.empty(value, device="meta") for value in values]
            axes = batch_axes(shapes, self.split)
            return torch.cat(shapes, self.dim if self.dim in axes else axes[0]).shape if axes else first
        if hasattr(type(first), "__array_interface__") and first.ndim and first.dtype.kind in "biufc":
            arrays = [torch.from_numpy(value.copy()) for value in values]
            return dataclasses.replace(self, defer=None)._join_tensors(arrays, spec, path).numpy()
        if type(first) is int and tuple(values) == self.split.sizes:
            self.averaged.append(tree.describe(path))
            return self.split.rows
        if are_equal(values):
            return first
        if isinstance(first, float):
            self.averaged.append(tree.describe(path))
            return weighted_mean(values, self.split)
        raise self._error(path, "differs between the replicas")

    def _join_tensors(self, parts: Sequence[Tensor], spec: Any, path: tree.Path) -> Tensor:
        first = parts[0]
        if spec == AUTO and first in self.state:
            return first
        if spec == AUTO and all(part.dim() == 0 for part in parts):
            if not first.is_floating_point() and not are_equal(parts):
                raise self._error(path, "is a whole number that differs between the replicas")
            self.averaged.append(tree.describe(path))
            return weighted_mean(parts, self.split) if first.is_floating_point() else first
        parts, spec = self._pad(parts, spec, path)
        axis = self._find_axis(parts, path) if spec == AUTO else spec
        if axis is None:
            return first
        if not isinstance(axis, int) or not first.dim() or axis % first.dim() not in _joinable_axes(parts):
            raise self._shape_error(parts, path)
        if self.defer and axis % first.dim() in batch_axes(parts, self.split):
            return self.defer(parts, axis % first.dim())
        return _concatenate(parts, self.split, axis)

    def _pad(self, parts: Sequence[Tensor], spec: Any, path: tree.Path) -> tuple[Sequence[Tensor], Any]:
        """The parts at one length, and their batch axis, if they are sequences for which a value was named."""
        value = tree.subtree_at(self.pad_value, path[1:], None)
        axis = self.dim if spec == AUTO else spec
        applies = isinstance(value, (int, float)) and isinstance(axis, int) and follows_rows(parts, self.split, axis)
        if applies and (len(path) == 1 or lengths_differ(parts, axis)):
            return pad_to_longest(parts, axis, value, tree.describe(path)), axis
        return parts, spec

    def _find_axis(self, parts: Sequence[Tensor], path: tree.Path) -> int | None:
        """The batch axis that the shapes suggest; ``None`` for a tensor that does not depend on the shard."""
        axes, joinable = batch_axes(parts, self.split), _joinable_axes(parts)
        if self.axes.get(path) in joinable:
            return self.axes[path]
        is_ragged = len({part.shape for part in parts}) > 1
        if is_ragged and axes:
            self.axes[path] = axes[0]
        if len(axes) == 1:
            # Rows of tokens can pass for a batch on a later axis.
            if (
                not is_ragged
                and axes != [self.dim]
                and self.dim in joinable
                and parts[0].shape[self.dim] % self.split.sizes[0] == 0
            ):
                self.guessed.append(tree.describe(path))
            return axes[0]
        if not axes and not is_ragged and are_equal(parts):
            return None
        # Rows of detections or of tokens may be as many as the data gave, or several for each sample.
        is_even = len(set(self.split.sizes)) == 1
        is_multiple = self.dim in joinable and is_even and parts[0].shape[self.dim] % self.split.sizes[0] == 0
        if not (self.dim in axes or (not axes and (is_multiple or (is_ragged and joinable == [self.dim])))):
            raise self._shape_error(parts, path)
        if is_ragged:
            self.axes[path] = self.dim
        self.guessed.append(tree.describe(path))
        return self.dim

    def _shape_error(self, parts: Sequence[Tensor], path: tree.Path) -> FxdpError:
        shapes = ", ".join(str(list(part.shape)) for part in parts)
        padding = " If these are sequences of unequal length, name the pad_value to append to the shorter ones."
        problem = f"has the shapes {shapes} on shards of {list(self.split.sizes)} rows"
        return self._error(path, problem, padding if len({part.shape for part in parts}) > 1 else "")

    def _error(self, path: tree.Path, problem: str, advice: str = "") -> FxdpError:
        spec = "".join(f"{{{key!r}: " for key in path[1:]) + "..." + "}" * len(path[1:])
        return FxdpError(
            f"fxdp cannot join {tree.describe(path)}: it {problem}. Pass out_dims={spec} with its batch axis, "
            '"sum", "mean", "items", None for the first replica\'s value, or a function of the list of shards.' + advice
        )
