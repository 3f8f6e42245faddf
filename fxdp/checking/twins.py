"""Copies of a model that share no state with it, so that running them leaves no trace."""

import copy
import itertools
import random
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.devices.naming import CPU
from fxdp.forms.replica.clone import Clone, ClonePlan
from fxdp.forms.replica.watch import HolderWatch
from fxdp.model import objects
from fxdp.model.references import References

# Replicas share these, but they change with use.
_STATEFUL = (torch.Generator, random.Random, torch.jit.ScriptModule, itertools.count, bytearray)


def twin_of(value: Any) -> Any:
    """Copy ``value`` deeply. Closures and bound methods follow, and resources such as locks are shared."""
    root = nn.Module()
    root.held = [value]  # type: ignore[assignment]
    return _Twin(ClonePlan(References(root), CPU)).model.held[0]


class _Twin(Clone):
    """A clone whose tensors stay on their devices."""

    def __init__(self, plan: ClonePlan) -> None:
        super().__init__(plan, CPU)
        self._memo: dict[int, Any] = {}
        self._users = Counter(map(_memory_of, plan.references.tensors()))
        self.refresh([self.of(tensor) for tensor in plan.tensors])

    def of(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self._memo:
                self._memo[id(value)] = self._copy_tensor(value)
            return self._memo[id(value)]
        if isinstance(value, _STATEFUL) or _is_numpy_state(value):
            return copy.deepcopy(value, self._memo)
        if isinstance(value, weakref.ref) and value() in self._plan.references:  # as in a hook's handle
            return weakref.ref(self.of(value()))
        return value if isinstance(value, torch.device) else super().of(value)

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, nn.Parameter) and tensor.is_leaf:
            return copy.deepcopy(tensor, self._memo)
        data = tensor.detach()
        # deepcopy keeps views together, at the price of copying all that a slice was cut from.
        data = copy.deepcopy(data, self._memo) if self._users[_memory_of(tensor)] > 1 else data.clone()
        twin = nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data
        vars(twin).update(vars(tensor))
        return twin.requires_grad_(tensor.requires_grad)


def _memory_of(tensor: Tensor) -> int:
    has_storage = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return _torch.storage_id(tensor) if has_storage else id(tensor)


def _is_numpy_state(value: Any) -> bool:
    kind = type(value)
    return kind.__module__.partition(".")[0] == "numpy" and kind.__name__ in ("ndarray", "Generator", "RandomState")


@contextmanager
def preserved(references: References) -> Iterator[None]:
    """Undo what a twin does to its original by way of a global. Meanwhile the original has no gradients."""
    modules = [value for value in references.objects.values() if isinstance(value, nn.Module)]
    tensors = [tensor for tensor in references.tensors() if tensor.is_leaf and not nn.parameter.is_lazy(tensor)]
    gradients = [(tensor, tensor.grad) for tensor in tensors if tensor.requires_grad]
    is_plain = [type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta for tensor in tensors]
    buffers = [(tensor, tensor.detach().to(CPU, copy=True)) for tensor in itertools.compress(tensors, is_plain)]
    watch = HolderWatch(vars(module) for module in modules)
    for tensor, _ in gradients:
        tensor.grad = None
    try:
        yield
    finally:
        for tensor, gradient in gradients:
            tensor.grad = gradient
        for holder in watch.changed():
            objects.fill(holder, watch.before(holder))
        for tensor, before in buffers:
            now = tensor.detach().to(CPU)
            if now.shape == before.shape and not ((now == before) | (before != before)).all():
                tensor.data.copy_(before)
