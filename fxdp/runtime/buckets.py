"""Weights out and gradients back, in a few flat copies rather than one per tensor."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.devices.collectives import fan_in, fan_out
from fxdp.devices.links import send
from fxdp.devices.streams import CallerStreams
from fxdp.devices.subclasses import dressed_like, stripped

BUCKET_BYTES = 64 * 2**20
_ALIGNMENT = 256  # bytes; cuBLAS and cuDNN pick slower kernels for unaligned operands


def is_plain(tensor: Tensor) -> bool:
    """Whether ``tensor`` is nothing but strided memory, and so can share a flat buffer."""
    ordinary = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
    return ordinary and type(tensor) in (Tensor, nn.Parameter)


class Bucket:
    """Where some tensors of one type lie in a flat buffer. Each keeps its memory format."""

    def __init__(self, first: Tensor) -> None:
        self.dtype, self.device, self.trainable = first.dtype, first.device, first.requires_grad
        self.members: list[int] = []
        self.length = 0
        self._geometry: list[tuple[torch.Size, tuple[int, ...], int]] = []

    def add(self, index: int, tensor: Tensor) -> None:
        strides = tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        self.members.append(index)
        self._geometry.append((tensor.shape, strides, self.length))
        self.length += tensor.numel() + -tensor.numel() % (_ALIGNMENT // self.dtype.itemsize)

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty(self.length, dtype=self.dtype, device=device)

    def pieces(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Flat aliases of dense ``tensors``, with padding between them, that ``torch.cat`` packs in one call."""
        pieces, ends = [], [*(offset for _, _, offset in self._geometry[1:]), self.length]
        padding = torch.zeros(_ALIGNMENT, dtype=self.dtype, device=self.device)
        for index, (_, _, offset), end in zip(self.members, self._geometry, ends, strict=True):
            tensor = tensors[index]
            pieces += [tensor.as_strided((tensor.numel(),), (1,)), padding[: end - offset - tensor.numel()]]
        return [piece for piece in pieces if piece.numel()] or pieces

    def views(self, flat: Tensor) -> list[Tensor]:
        return [flat.as_strided(*geometry) for geometry in self._geometry]


def plan_buckets(tensors: Sequence[Tensor], limit: int = BUCKET_BYTES) -> list[Bucket]:
    """Buckets for the plain ones among ``tensors``, in their order."""
    buckets: list[Bucket] = []
    filling: dict[tuple, Bucket] = {}
    for index, tensor in enumerate(tensors):
        if is_plain(tensor):
            kind = tensor.dtype, tensor.device, tensor.requires_grad
            if kind not in filling or filling[kind].length * tensor.dtype.itemsize >= limit:
                filling[kind] = Bucket(tensor)
                buckets.append(filling[kind])
            filling[kind].add(index, tensor)
    return buckets


def broadcast(tensors: Sequence[Tensor], devices: Sequence[torch.device]) -> list[list[Tensor]]:
    """Fresh, differentiable copies of ``tensors`` on each device.

    Gradients are summed in a fixed order. A tensor that no copy of is used gets ``None``.
    """
    if not tensors or not devices:
        return [[] for _ in devices]
    _, *copies = _Broadcast.apply(devices, *map(stripped, tensors))
    starts = range(0, len(copies), len(tensors))
    return [list(map(dressed_like, tensors, copies[start : start + len(tensors)])) for start in starts]


class _Broadcast(torch.autograd.Function):
    """Copies tensors to devices, and sums their gradients.

    Autograd runs a node on the stream of its first output, and warns unless that is also the weights' stream.
    So an empty tensor on their device comes before the copies.
    """

    @staticmethod
    def forward(ctx: Any, devices: Sequence[torch.device], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.homes = [tensor.device for tensor in tensors]
        ctx.streams = CallerStreams([*ctx.homes, *devices])
        copies: list[list[Any]] = [
            [None if is_plain(tensor) else send(tensor, device, copy=True) for tensor in tensors] for device in devices
        ]
        for bucket in plan_buckets(tensors):
            packed = bucket.allocate(bucket.device)
            _torch.copy_all(bucket.views(packed), [tensors[index] for index in bucket.members])
            flats = [bucket.allocate(device) for device in devices]
            fan_out([packed, *flats])
            for own, flat in zip(copies, flats, strict=True):
                for index, view in zip(bucket.members, bucket.views(flat), strict=True):
                    own[index] = view.data  # with its own version counter, so that neighbours may be written
        frozen = [index for index, tensor in enumerate(tensors) if not tensor.requires_grad]
        ctx.mark_non_differentiable(*(own[index] for own in copies for index in frozen))
        home = next((t.device for t in tensors if t.requires_grad and not t.is_cpu), ctx.homes[0])
        return torch.empty(0, device=home), *(copy for own in copies for copy in own)

    @staticmethod
    def backward(ctx: Any, _: None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with ctx.streams.fenced():
            return None, *_add_replicas(ctx.homes, grads)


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
