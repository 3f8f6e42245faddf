"""`gather`, by the rules of ``torch.nn.parallel``."""

import warnings
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fxdp import tree
from fxdp.arguments.packed import join_packed
from fxdp.compat.devices import device_of
from fxdp.devices.links import send
from fxdp.devices.naming import DeviceLike
from fxdp.errors import FxdpError, FxdpWarning
from fxdp.forms.replica.joining import BY_PARTS, Joiner


class CannotGather(FxdpError, TypeError, ValueError):
    """The replicas' outputs do not fit together. It is also of both classes that stock raises."""


def gather(outputs: Any, target_device: DeviceLike, dim: int = 0) -> Any:
    """Concatenate the tensors within the replicas' ``outputs`` on ``target_device``. Scalars become a vector."""
    return StockJoiner(device_of(target_device, "target_device"), dim).join(list(outputs))


class StockJoiner(Joiner):
    """Joins one call's outputs as ``nn.DataParallel`` does, and also dataclasses and plain objects."""

    def __init__(self, device: torch.device, dim: int) -> None:
        self.device, self.dim = device, dim
        self._records: list[tree.Path] = []

    def join_whole(self, values: Sequence[Any], path: tree.Path) -> Any:
        first = values[0]
        if any((value is None) != (first is None) for value in values):
            raise _error(path, "is None on some replicas only", "Return the same structure from each")
        if isinstance(first, Tensor):
            return self._join_tensors(values)
        if isinstance(first, PackedSequence):
            return join_packed(values, self.device)
        if tree.children(first) is None:
            return self._join_leaves(values, path)
        if is_dataclass(first) or not isinstance(first, (list, tuple, dict)):
            self._records.append(path)
        return BY_PARTS

    def join_unlike(self, values: Sequence[Any], path: tree.Path) -> Any:
        raise _error(path, "has other keys or another length on each replica", "Return the same structure from each")

    def _join_tensors(self, parts: Sequence[Tensor]) -> Tensor:
        if self.dim == 0 and all(part.dim() == 0 for part in parts):
            message = "Each replica returned a scalar, so the result is a vector with one value per replica."
            warnings.warn(message, FxdpWarning, stacklevel=1)
            return torch.stack([send(part, self.device) for part in parts])
        return torch.cat([send(part, self.device) for part in parts], self.dim)

    def _join_leaves(self, values: Sequence[Any], path: tree.Path) -> Any:
        first = values[0]
        if isinstance(first, torch.device):
            return self.device if first.type == self.device.type else first
        # A count may be equal on all replicas by chance, so only a record's fields are taken for settings.
        is_count = type(first) in (int, float) and not any(path[: len(record)] == record for record in self._records)
        if is_count or not all(value is first or (value == first) is True for value in values):
            raise _error(path, f"is a {type(first).__name__}, which is not iterable as a batch", "Return a tensor")
        return first


def _error(path: tree.Path, problem: str, fix: str) -> CannotGather:
    return CannotGather(f"fxdp cannot gather {tree.describe(path)}: it {problem}. {fix}.")
