"""Making a one-hot target in shards, beside the lazy tensor that it is to be compared with.

``F.one_hot(labels)`` has no lazy argument, so only a kernel can see it. The whole result has 8 bytes for each logit
of the whole batch, which can be more than all else that the first device holds.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.links import send
from fxdp.runtime.conditions import Conditions
from fxdp.runtime.lazy.memory import Geometry, ShardedMemory
from fxdp.runtime.lazy.tensor import lazy_tensor

_ONE_HOT = torch.ops.aten.one_hot.default
_LARGE = weakref.WeakValueDictionary[int, ShardedMemory]()


def expect_one_hot(memory: ShardedMemory) -> None:
    """While a large ``memory`` lies in shards, split each one-hot tensor with as many entries in the same way."""
    spreader = memory.spreader
    if spreader.home.type != "cpu" and memory.nbytes >= spreader.costs.lazy_function_bytes:
        _torch.before_composite(_ONE_HOT, spreader.home.type, _one_hot)
        _LARGE[id(memory)] = memory


def _one_hot(labels: Tensor, classes: int = -1) -> Any:
    """The lazy result, or ``NotImplemented``."""
    if type(labels) is not Tensor or not _torch.has_subclass_functions() or labels.layout != torch.strided:
        return NotImplemented  # torch is tracing, or fxdp itself is at work
    for memory in filter(None, (reference() for reference in _LARGE.valuerefs())):
        if memory.is_gathered or labels.is_nested or not labels.dim() or labels.device != memory.spreader.home:
            continue
        if memory.length != labels.numel() * classes or not _may_be_lazy(memory):
            continue
        per_row = memory.length // len(labels)
        rows = Geometry((len(labels), per_row), (per_row, 1), 0)
        if memory.split_axis(rows) == 0:
            devices, lengths = zip(*memory.placement(rows, 0), strict=True)
            parts = map(send, labels.split(lengths), devices)
            shards = [_torch.call_composite(_ONE_HOT, part, classes) for part in parts]
            return lazy_tensor(shards, 0, range(labels.dim() + 1), memory.spreader)
    return NotImplemented


def _may_be_lazy(memory: ShardedMemory) -> bool:
    """Not where native code may take its address: TorchScript fuses operators, and a gradient goes to any model."""
    conditions = Conditions.now(memory.devices)
    return conditions.allows_lazy_tensors and not (conditions.is_in_backward or _torch.is_called_by_script())
