"""Weights out and gradients back under ordinary autograd, in a few flat copies rather than one per tensor."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.collectives import fan_in
from fxdp.devices.links import send
from fxdp.devices.streams import CallerStreams, is_capturing
from fxdp.devices.subclasses import dressed_like, stripped
from fxdp.runtime.buckets import is_plain, plan_buckets
from fxdp.runtime.lease import Lease
from fxdp.runtime.unreached import spare_leaves
from fxdp.runtime.weight_store import StageWeights


def broadcast(
    tensors: Sequence[Tensor], replicas: Mapping[int, torch.device], lease: Lease | None = None
) -> list[list[Tensor]]:
    """Differentiable copies of ``tensors`` for each of ``replicas``: fresh, or else from the store and only to be read.

    Gradients are summed in a fixed order. A tensor that no copy of is used gets ``None``.
    """
    if not tensors or not replicas:
        return [[] for _ in replicas]
    if _torch.is_being_watched() or is_capturing(replicas.values()):  # the user's own recording must hold each copy
        lease = None
    _, *copies = _Broadcast.apply(replicas, lease, *map(stripped, tensors))
    starts = range(0, len(copies), len(tensors))
    return [list(map(dressed_like, tensors, copies[start : start + len(tensors)])) for start in starts]


class _Broadcast(torch.autograd.Function):
    """Copies tensors to devices, and sums their gradients.

    Autograd runs a node on the stream of its first output, and warns unless that is also the weights' stream.
    So an empty tensor on their device comes before the copies.
    """

    @staticmethod
    def forward(
        ctx: Any, replicas: Mapping[int, torch.device], lease: Lease | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        devices = replicas.values()
        ctx.set_materialize_grads(False)
        ctx.homes = [tensor.device for tensor in tensors]
        ctx.streams = CallerStreams([*ctx.homes, *devices])
        copies: list[list[Any]] = [
            [None if is_plain(tensor) else send(tensor, device, copy=True) for tensor in tensors] for device in devices
        ]
        weights = StageWeights(tensors, replicas, lease.store if lease else None)
        weights.update()
        if lease:
            weights.hold_memory()
            lease.add(weights)
        for bucket, held in zip(weights.buckets, weights.copies, strict=True):
            for own, replica in zip(copies, replicas, strict=True):
                for index, view in zip(bucket.members, bucket.views(held.flats[replica]), strict=True):
                    own[index] = view.data  # with its own version counter, so that neighbours may be written
        frozen = [index for index, tensor in enumerate(tensors) if not tensor.requires_grad]
        ctx.mark_non_differentiable(*(own[index] for own in copies for index in frozen))
        home = next((t.device for t in tensors if t.requires_grad and not t.is_cpu), ctx.homes[0])
        return torch.empty(0, device=home), *(copy for own in copies for copy in own)

    @staticmethod
    def backward(ctx: Any, _: None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with ctx.streams.fenced():
            totals = _add_replicas(ctx.homes, grads)
        spare_leaves(ctx, totals)
        return None, None, *totals


def _add_replicas(homes: Sequence[torch.device], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Sum each tensor's gradients on its own device. ``grads`` holds one replica's after another's."""
    totals: dict[int, Tensor] = {}
    alike: dict[tuple, dict[int, list[Tensor]]] = defaultdict(dict)
    for index, home in enumerate(homes):
        found = {replica: grad for replica, grad in enumerate(grads[index :: len(homes)]) if grad is not None}
        if all(is_plain(grad) for grad in found.values()):
            alike[tuple(found), home][index] = list(found.values())
        else:
            totals[index] = functools.reduce(torch.add, (send(grad, home) for grad in found.values()))
    for (replicas, home), parts in alike.items():
        if replicas:
            totals |= _add_flat(home, parts)
    return [totals.get(index) for index in range(len(homes))]


def _add_flat(home: torch.device, parts: dict[int, list[Tensor]]) -> dict[int, Tensor]:
    """Sum each entry's gradients, which all come from the same replicas. Differentiable, for second derivatives."""
    keys = list(parts)
    totals: dict[int, Tensor] = {}
    for bucket in plan_buckets([grads[0] for grads in parts.values()]):
        members = [keys[member] for member in bucket.members]
        by_replica = list(zip(*(parts[key] for key in members), strict=True))
        total = fan_in([_torch.flatten_tensors(grads) for grads in by_replica], home)
        totals.update(zip(members, _torch.unflatten_tensors(total, by_replica[0]), strict=True))
    return totals
