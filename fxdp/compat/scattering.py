"""`scatter`, with the chunk sizes of ``torch.nn.parallel``, but without losing a sample."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from operator import length_hint
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fxdp import tree
from fxdp.arguments.packed import split_packed
from fxdp.compat.devices import devices_of
from fxdp.devices.links import send
from fxdp.devices.naming import DeviceLike
from fxdp.errors import FxdpWarning
from fxdp.model import objects
from fxdp.runtime.shards import has_axis


def scatter(inputs: Any, target_gpus: Sequence[DeviceLike], dim: int = 0) -> Any:
    """Cut the tensors within ``inputs`` into chunks along ``dim``, and send one to each device.

    Returns one copy of ``inputs`` for each chunk: a tuple for a tensor, else a list. Other values are shared.
    """
    shards = _Scatter(inputs, devices_of(target_gpus, "target_gpus"), dim).cut(inputs)
    return tuple(shards) if isinstance(inputs, Tensor) else shards


def scatter_kwargs(
    inputs: tuple, kwargs: dict[str, Any] | None, target_gpus: Sequence[DeviceLike], dim: int = 0
) -> tuple[tuple[tuple, ...], tuple[dict[str, Any], ...]]:
    """The positional and the keyword arguments of each replica."""
    if not inputs and not kwargs:
        return (), ()
    arguments = tuple(inputs), kwargs or {}
    devices = devices_of(target_gpus, "target_gpus")
    if len(devices) > 1 and (batch := _wrapped_batch(arguments, dim)) is not None:
        message = (
            f"The batch is inside a {type(batch).__name__}, which fxdp cannot split, so it goes whole to the first "
            "device. To use all devices, pass its tensors in a tuple, dict or dataclass, or override scatter."
        )
        warnings.warn(message, FxdpWarning, stacklevel=2)
        devices = devices[:1]
    shards = scatter(arguments, devices, dim)
    return tuple(args for args, _ in shards), tuple(dict(named) for _, named in shards)


def _stock_parts(value: Any) -> dict[Any, Any] | None:
    """The parts of a container that stock enters: a list, tuple or dict."""
    return (tree.children(value) or None) if isinstance(value, (list, tuple, dict)) else None


def _parts(value: Any) -> dict[Any, Any] | None:
    """The parts of a container that `scatter` enters: stock's, and other mappings and dataclasses.

    Plain objects are not entered: code for ``nn.DataParallel`` uses them to keep a tensor from being cut.
    """
    is_record = not isinstance(value, dict) and (isinstance(value, Mapping) or dataclasses.is_dataclass(value))
    return tree.children(value) if is_record and tree.tensors(value) else _stock_parts(value)


def _wrapped_batch(arguments: Any, dim: int) -> Any:
    """The plain object that holds the batch, if one does. Every replica would get all of it.

    That is one with tensors in it, if there is no other batch, or if it comes first and has as many rows as that.
    """
    wrappers = []
    for _, leaf in tree.leaves(arguments, children=_parts):
        if isinstance(leaf, PackedSequence):
            return None
        if not isinstance(leaf, Tensor):
            wrappers += [(leaf, lengths)] if (lengths := _lengths_within(leaf, dim)) else []
        elif has_axis(leaf, dim):
            rows = leaf.shape[dim]
            fitting = (value for value, lengths in wrappers if rows in lengths or length_hint(value, -1) == rows)
            return next(fitting, None)
    return wrappers[0][0] if wrappers else None


def _lengths_within(value: Any, dim: int) -> set[int]:
    held = objects.reachable(value, lambda part: isinstance(part, objects.CALLABLES), set())
    return {part.shape[dim] for part in held if isinstance(part, Tensor) and has_axis(part, dim)}


def _chunk_sizes(length: int, count: int) -> list[int]:
    """The sizes that ``Tensor.chunk`` gives."""
    if not length:
        return [0] * count
    size = -(-length // count)
    return [min(size, length - start) for start in range(0, length, size)]


class _Scatter:
    def __init__(self, inputs: Any, devices: Sequence[torch.device], dim: int) -> None:
        self._devices, self._dim = devices, dim
        self._chunked = dict(tree.leaves(inputs, children=_stock_parts))
        found = {path: leaf for path, leaf in tree.leaves(inputs, children=_parts) if self._length(leaf) is not None}
        # The batch is the first tensor that stock would chunk, else the first of all.
        batches = [value for path, value in found.items() if path in self._chunked] or list(found.values())[:1]
        self._rows = self._length(batches[0]) if batches else None
        self._count = self._count_shards(batches) if batches else len(devices)

    def _length(self, value: Any) -> Any:
        if isinstance(value, PackedSequence):
            return int(value.batch_sizes[0])
        return value.shape[self._dim] if isinstance(value, Tensor) and has_axis(value, self._dim) else None

    def _count_shards(self, batches: Sequence[Any]) -> int:
        first, *others = batches
        lengths = [self._length(value) for value in [first, *(v for v in others if not self._is_per_device(v))]]
        counts = {len(_chunk_sizes(length, len(self._devices))) for length in lengths if length != 1}
        if lengths[0] == 1 and not counts:
            return 1
        if len(counts) == 1 and lengths[0] != 1:
            return counts.pop()
        message = (
            f"The inputs have {', '.join(map(str, dict.fromkeys(lengths)))} rows on axis {self._dim}, so fxdp cannot "
            "tell which rows belong together, and they go whole to the first device. Pass the batch first, and keep a "
            "tensor that is not to be split in the model."
        )
        warnings.warn(message, FxdpWarning, stacklevel=4)
        self._rows = None
        return 1

    def _is_per_device(self, value: Any) -> bool:
        """Whether ``value`` is a number for each device, as transformers' Trainer passes even with a short batch."""
        if not isinstance(value, Tensor) or not self._length(value) == value.numel() == len(self._devices):
            return False
        return self._rows != 1 or (not value.is_floating_point() and len(set(value.flatten().tolist())) == 1)

    def cut(self, value: Any, path: tree.Path = ()) -> list[Any]:
        if isinstance(value, (Tensor, PackedSequence)):
            pieces = self._pieces(value, path in self._chunked)
            return [send(piece, device) for piece, device in zip(pieces, self._devices[: self._count], strict=False)]
        parts = _parts(value)
        if parts is None:
            return [value] * self._count
        cut = {key: self.cut(part, (*path, key)) for key, part in parts.items()}
        return [tree.rebuild(value, {key: shards[i] for key, shards in cut.items()}) for i in range(self._count)]

    def _pieces(self, value: Any, is_chunked: bool) -> Sequence[Any]:
        length = self._length(value)
        if self._rows is None or length in (None, 1) or not (is_chunked or length == self._rows):
            return [value] * self._count
        sizes = _chunk_sizes(length, len(self._devices))
        return split_packed(value, sizes) if isinstance(value, PackedSequence) else value.split(sizes, self._dim)
