"""`ReplicaWeights` as a node of ordinary autograd, for replicas that do not replay CUDA graphs.

The copies are recorded as they are made, so a caller need do nothing about later edits to the weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxdp.devices.streams import CallerStreams
from fxdp.devices.subclasses import stripped, with_class_of
from fxdp.runtime.copies.record import record_weights
from fxdp.runtime.unreached import skip_hooks_of_leaves
from fxdp.runtime.weights.buckets import is_plain
from fxdp.runtime.weights.replica_weights import ReplicaWeights
from fxdp.runtime.weights.store import WeightStore


def broadcast(
    tensors: Sequence[Tensor], replicas: Mapping[int, torch.device], store: WeightStore | None = None
) -> list[list[Tensor]]:
    """Differentiable copies of ``tensors`` for each of ``replicas``, which backward finds as the originals are then.

    Copies from a ``store`` may only be read. A tensor of which no copy is used gets no gradient.
    """
    if not tensors or not replicas:
        return [[] for _ in replicas]
    weights = ReplicaWeights(list(map(stripped, tensors)), replicas, store)
    _, *flat = _Broadcast.apply(weights, replicas, *weights.masters)
    starts = range(0, len(flat), len(tensors))
    copies = [list(map(with_class_of, tensors, flat[start : start + len(tensors)])) for start in starts]
    record_weights(weights, lambda: zip(tensors, zip(*copies, strict=True), strict=True), is_stored=store is not None)
    return copies


class _Broadcast(torch.autograd.Function):
    """Copies tensors to devices, and sums their gradients.

    Autograd runs a node on the stream of its first output, and warns unless that is also the weights' stream.
    So an empty tensor on their device comes before the copies.
    """

    @staticmethod
    def forward(ctx: Any, weights: ReplicaWeights, replicas: Mapping[int, torch.device], *tensors: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.weights, ctx.replicas = weights.for_gradients_alone(), list(replicas)
        ctx.streams = CallerStreams([*(tensor.device for tensor in tensors), *replicas.values()])
        weights.send(weights.outdated())
        # Each view gets its own version counter, so that its neighbours in the bucket may be written.
        copies = [[copy.data if is_plain(copy) else copy for copy in weights.on(replica)] for replica in replicas]
        frozen = [index for index, tensor in enumerate(tensors) if not tensor.requires_grad]
        ctx.mark_non_differentiable(*(own[index] for own in copies for index in frozen))
        home = next((t.device for t in tensors if t.requires_grad and not t.is_cpu), tensors[0].device)
        return torch.empty(0, device=home), *(copy for own in copies for copy in own)

    @staticmethod
    def backward(ctx: Any, _: None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(grads) // len(ctx.replicas)
        by_replica = {
            replica: {i: grad for i, grad in enumerate(grads[n * count : (n + 1) * count]) if grad is not None}
            for n, replica in enumerate(ctx.replicas)
        }
        with ctx.streams.fenced():
            totals = list(map(ctx.weights.sum_gradients(by_replica).get, range(count)))
        skip_hooks_of_leaves(ctx, totals)
        return None, None, *totals
