"""What a CUDA graph holds so that transfers can run beside it: waits for weights, and signals for gradients.

Forward waits for each bucket where it first reads one of its weights. Backward signals each bucket once it is complete.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.naming import as_current
from fxdp.runtime.cuda_graphs.static_weights import StaticWeights
from fxdp.runtime.history import nodes_behind


class ArrivingWeights(Sequence):
    """A replica's weights during a capture. Fetching the first of a bucket has it ``wait`` for that bucket's event.

    Of a weight that travels in a smaller type it gives a copy, as autocast would. Backward reads that copy.
    """

    def __init__(
        self, leaves: Sequence[Tensor], weights: StaticWeights, replica: int, wait: Callable[[Any], None]
    ) -> None:
        values, buckets = weights.on(replica), weights.by_replica[replica] if replica else ()
        self._weights, self._uncopied = list(leaves), {position: values[position] for position in weights.casts}
        self._numbers = {position: number for number, part in enumerate(buckets) for position in part.bucket.members}
        self._awaited, self._wait = dict(enumerate(buckets)), wait

    def __len__(self) -> int:
        return len(self._weights)

    def __getitem__(self, position: Any) -> Any:
        if part := self._awaited.pop(self._numbers.get(position, -1), None):
            self._wait(part.arrived)
        if position in self._uncopied:
            self._weights[position] = _Copy.apply(self._weights[position], self._uncopied.pop(position))
        return self._weights[position]


class _Copy(torch.autograd.Function):
    """A copy of ``value`` in the type of ``leaf``, which gets its gradient."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, value: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return value.to(leaf.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


class GradientPacker:
    """Moves each weight's gradient into its bucket during backward, and signals each bucket that is complete.

    Args:
        leaves: What stands for the replica's ``weights`` in the captured forward.
        reached: The ids of the leaves that get a gradient.

    Attributes:
        loose: On the first replica, which has no flat buffer, the gradients by weight.
    """

    def __init__(self, leaves: Sequence[Tensor], weights: StaticWeights, replica: int, reached: set[int]) -> None:
        values, buckets = weights.on(replica), weights.by_replica[replica]
        self._most_pending = weights.costs.unpacked_gradient_bytes
        self.loose: dict[int, Tensor] = {}
        self._pending: list[tuple[Tensor, Tensor]] = []
        self._pending_bytes = 0
        self._missing: dict[int, set[int]] = {}
        self._buckets = buckets
        for number, part in enumerate(buckets):
            if not part.bucket.trainable:
                continue
            self._missing[number] = set()
            for position, slot in itertools.zip_longest(part.bucket.members, part.slots):
                if id(leaf := leaves[position]) in reached:
                    self._missing[number].add(position)
                    strides = values[position].stride()
                    leaf.register_hook(functools.partial(self._take, number, position, slot, strides, leaf.detach()))

    def _take(
        self, number: int, position: int, slot: Tensor | None, strides: tuple, leaf: Tensor, grad: Tensor | None
    ) -> Any:
        if grad is not None and slot is not None:
            self._pending.append((slot, grad))
            self._pending_bytes += grad.nbytes
        elif grad is not None:
            is_laid_out = grad.stride() == strides
            self.loose[position] = grad if is_laid_out else grad.new_empty_strided(grad.shape, strides).copy_(grad)
        self._missing[number].discard(position)
        if not self._missing[number]:
            self._complete(number)
        elif self._pending_bytes >= self._most_pending:
            self._pack()
        return None if grad is None else leaf  # autograd would hold on to the original until the end

    def _pack(self) -> None:
        copy_pairs(self._pending)
        self._pending, self._pending_bytes = [], 0

    def _complete(self, number: int) -> None:
        self._pack()
        del self._missing[number]
        with as_current(self._buckets[number].transfers.device):
            self._buckets[number].computed.record()

    def finish(self) -> None:
        for number in list(self._missing):
            self._complete(number)


def copy_pairs(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Fill each first tensor from its second. One call is one kernel only for tensors of one type and layout."""
    groups = defaultdict(list)
    for target, source in pairs:
        groups[target.device, target.dtype, source.dtype, target.stride() == source.stride()].append((target, source))
    with torch.no_grad():
        for group in groups.values():
            _torch.copy_all([target for target, _ in group], [source for _, source in group])


def leaves_behind(roots: Sequence[Tensor]) -> set[int]:
    """The ids of the leaves that backward from ``roots`` reaches."""
    return {*map(id, roots), *(id(getattr(node, "variable", None)) for node in nodes_behind(roots))}
