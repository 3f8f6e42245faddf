"""`ReplicaWeights` as a node of ordinary autograd, for replicas that do not replay CUDA graphs.

The copies are recorded as they are made, so a caller need do nothing about later edits to the weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.streams import CallerStreams
from fxdp.devices.subclasses import stripped, with_class_of
from fxdp.runtime.copies.record import record_rebinding, record_weights
from fxdp.runtime.history import unwanted
from fxdp.runtime.unreached import skip_hooks_of_leaves
from fxdp.runtime.weights.buckets import is_plain
from fxdp.runtime.weights.replica_weights import ReplicaWeights
from fxdp.runtime.weights.store import SeenBackwards, WeightStore


def broadcast(
    tensors: Sequence[Tensor], replicas: Mapping[int, torch.device], store: WeightStore | None = None
) -> list[list[Tensor]]:
    """Differentiable copies of ``tensors`` for each of ``replicas``, which backward finds as the originals are then.

    Copies from a ``store`` may only be read. A tensor of which no copy is used gets no gradient.
    """
    if not tensors or not replicas:
        return [[] for _ in replicas]
    weights = ReplicaWeights(list(map(stripped, tensors)), replicas, store)
    with torch.no_grad():
        weights.send(weights.outdated())
        # Each view gets its own version counter, so that its neighbours in the bucket may be written.
        copies = [[copy.data if is_plain(copy) else copy for copy in weights.on(replica)] for replica in replicas]
    masters, seen = weights.masters, store.backwards if store else None
    streams = CallerStreams([*(master.device for master in masters), *replicas.values()])
    route = _Route(weights.for_gradients_alone(), list(replicas), streams, seen, [], set())
    if _needs_a_node_each(seen):
        for position in (position for position, master in enumerate(masters) if master.requires_grad):
            first, *attached = _Broadcast.apply(route, position, [own[position] for own in copies], masters[position])
            route.edges.extend(first.grad_fn.next_functions if first.grad_fn else ())
            for own, copy in zip(copies, attached, strict=True):
                own[position] = copy
    else:
        _, *flat = _Broadcast.apply(route, 0, [copy for own in copies for copy in own], *masters)
        copies = [flat[start : start + len(tensors)] for start in range(0, len(flat), len(tensors))]
    copies = [list(map(with_class_of, tensors, own)) for own in copies]
    record_weights(weights, lambda: zip(tensors, zip(*copies, strict=True), strict=True), is_stored=store is not None)
    if seen:
        record_rebinding(masters, weights, copies, seen)
    return copies


def _needs_a_node_each(seen: SeenBackwards | None) -> bool:
    """Whether a backward may ask for the gradients of only some weights.

    One node for all weights is faster. But it leads such a backward through all layers of the other replicas, which
    frees activations that one device keeps for a further backward.
    """
    if seen is None:
        return _torch.is_in_backward() and _torch.backward_has_targets()
    return torch.is_grad_enabled() and (seen.has_selective or not seen.has_any)


class _Route(NamedTuple):
    """What the nodes of one broadcast share.

    Attributes:
        edges: If there is a node for each weight, the edges of them all, until a backward has looked at them.
        freed_in: The numbers of the backwards that have come through without keeping the graph.
    """

    weights: ReplicaWeights
    replicas: list[int]
    streams: CallerStreams
    seen: SeenBackwards | None
    edges: list[tuple[Any, int]]
    freed_in: set[int]


class _Broadcast(torch.autograd.Function):
    """Ties the copies of the weights from position ``start`` on to their originals, and sums their gradients.

    Autograd runs a node on the stream of its first output, and warns unless that is also the weights' stream.
    So an empty tensor on their device comes before the copies.
    """

    @staticmethod
    def forward(ctx: Any, route: _Route, start: int, copies: list[Tensor], *tensors: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.route, ctx.start = route, start
        frozen = [index for index, tensor in enumerate(tensors) if not tensor.requires_grad]
        ctx.mark_non_differentiable(*(copy for index in frozen for copy in copies[index :: len(tensors)]))
        home = next((t.device for t in tensors if t.requires_grad and not t.is_cpu), tensors[0].device)
        return torch.empty(0, device=home), *copies

    @staticmethod
    def backward(ctx: Any, _: None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (weights, replicas, streams, seen, edges, freed_in), start = ctx.route, ctx.start
        if seen and _torch.backward_has_targets():
            seen.has_selective |= bool(unwanted(edges or ctx.next_functions))
            edges.clear()
        if seen and not _torch.backward_keeps_graph():
            freed_in.add(_torch.backward_id())
            seen.has_several |= seen.has_selective and len(freed_in) > 1
        count = len(grads) // len(replicas)
        by_replica = {
            replica: {i: grad for i, grad in enumerate(grads[n * count : (n + 1) * count], start) if grad is not None}
            for n, replica in enumerate(replicas)
        }
        with streams.fenced():
            totals = list(map(weights.sum_gradients(by_replica).get, range(start, start + count)))
        skip_hooks_of_leaves(ctx, totals)
        return None, None, None, *totals
