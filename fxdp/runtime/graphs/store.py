"""The replicas' weights and gradients at the fixed addresses that CUDA graphs need, and their transfers."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.runtime.buckets import Bucket, plan_buckets
from fxdp.runtime.collectives import can_use_nccl, nccl_broadcast, nccl_reduce
from fxdp.runtime.devices import as_current
from fxdp.runtime.graphs.port import Event, Port
from fxdp.runtime.links import copy_into, send

# More buckets overlap better, but each costs the host a few calls per replica.
_BUCKETS = 4
_SMALLEST_BUCKET_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Parcel:
    """One bucket on one replica.

    Attributes:
        arrived: Recorded by the port once ``weights`` is filled, and again once ``gradients`` holds a running sum.
        computed: Recorded by the backward graph once the bucket's gradients are complete.
        weights: Flat; ``None`` on the first replica, which reads the masters themselves.
        gradients: Flat; ``None`` on the first replica, whose gradients take the memory of its activations.
    """

    bucket: Bucket
    port: Port
    arrived: Event
    computed: Event
    weights: Any = None
    gradients: Any = None


class WeightStore:
    """Flat buffers for one stage's weights, shared by the graphs of every input shape.

    Buckets travel along the chain of replicas: weights from the first in the order of their use, gradients from the
    last in the opposite order.

    Args:
        frees_weights: Backward never reads a weight once its gradient is known, so that can take its place.
    """

    def __init__(self, masters: Sequence[Tensor], ports: Mapping[int, Port], frees_weights: bool) -> None:
        self._masters = [master.detach() for master in masters]
        limit = max(sum(master.nbytes for master in masters) // _BUCKETS, _SMALLEST_BUCKET_BYTES)
        self._buckets = plan_buckets(masters, limit)
        self._pieces = [bucket.pieces(self._masters) for bucket in self._buckets]
        self._ports = list(dict.fromkeys(ports.values())) if masters else []
        self._staging: list[Tensor] = []

        def parcel(bucket: Bucket, port: Port, replica: int) -> Parcel:
            if replica == 0:
                return Parcel(bucket, port, port.event(), port.event())
            weights = bucket.allocate(port.device)
            gradients = weights if frees_weights or not bucket.trainable else bucket.allocate(port.device)
            return Parcel(bucket, port, port.event(), port.event(), weights, gradients)

        self.parcels = {index: [parcel(b, port, index) for b in self._buckets] for index, port in ports.items()}

    def weights(self, replica: int) -> list[Tensor]:
        if replica == 0:
            return self._masters
        views: dict[int, Tensor] = {}
        for parcel in self.parcels[replica]:
            views.update(zip(parcel.bucket.members, parcel.bucket.views(parcel.weights), strict=True))
        return [views[position] for position in range(len(views))]

    @functools.cached_property
    def copies(self) -> list[list[Tensor]]:
        """For each weight, the other replicas' copies."""
        others = [self.weights(replica) for replica in self.parcels if replica]
        return [[own[position] for own in others] for position in range(len(self._masters))]

    def buffers(self) -> list[Tensor]:
        others = [parcel for replica, parcels in self.parcels.items() if replica for parcel in parcels]
        return [flat for parcel in others for flat in (parcel.weights, parcel.gradients)]

    def _open(self) -> None:
        """Let transfers start after the caller's work so far.

        Each bucket gets fresh memory on the first device, for packing weights or for the sum of gradients. It belongs
        to the caller's stream, and is held until `close` has made that wait.
        """
        if self._staging:  # an error came between the two
            self.close()
        self._staging = [bucket.allocate(bucket.device) for bucket in self._buckets]
        for port in self._ports:
            port.open()

    def close(self) -> None:
        for port in self._ports if self._staging else ():
            port.close()
        self._staging = []

    def send_weights(self) -> None:
        """Copy the masters to the other replicas, every time: an edit through ``.data`` leaves no trace."""
        with self._on_side_streams("fxdp::send_weights"):
            for number, (pieces, packed) in enumerate(zip(self._pieces, self._staging, strict=True)):
                chain = [parcels[number] for parcels in self.parcels.values()]
                flats = [packed, *(parcel.weights for parcel in chain[1:])]
                chain[0].port.receiving()
                torch.cat(pieces, out=packed)
                (_broadcast_with_nccl if can_use_nccl(flats) else _pass_along)(chain, flats)

    def sum_gradients(self, replicas: Sequence[int], first: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Add the gradients as the backward graphs deliver them. ``first`` has the first replica's, by weight."""
        totals: dict[int, Tensor] = {}
        with self._on_side_streams("fxdp::sum_gradients"):
            for number, bucket in reversed(list(enumerate(self._buckets))):
                if not bucket.trainable:
                    continue
                chain = [self.parcels[replica][number] for replica in replicas]
                flats = [self._staging[number], *(parcel.gradients for parcel in chain[1:])]
                views = {i: view for i, view in zip(bucket.members, bucket.views(flats[0]), strict=True) if i in first}
                if views:
                    chain[0].port.receiving(chain[0].computed)
                    _torch.copy_all(list(views.values()), [first[position] for position in views])
                    (_reduce_with_nccl if can_use_nccl(flats) else _add_along)(chain, flats)
                    totals |= views
        return totals

    @contextmanager
    def _on_side_streams(self, label: str) -> Iterator[None]:
        annotation = torch.profiler.record_function(label) if _torch.is_profiling() else nullcontext()
        self._open()
        with annotation, as_current(self._ports[0].device) if self._ports else nullcontext():
            try:
                yield
            finally:
                for port in self._ports:
                    port.release()


def _pass_along(chain: Sequence[Parcel], flats: Sequence[Tensor]) -> None:
    chain[0].port.received(chain[0].arrived)
    for (source, sent), (target, received) in itertools.pairwise(zip(chain, flats, strict=True)):
        if source.port is not target.port:  # else its inbound stream is current, and has the earlier copy in it
            source.port.sending(source.arrived)
            target.port.receiving(source.arrived)
        copy_into(received, sent)
        target.port.received(target.arrived)


def _add_along(chain: Sequence[Parcel], flats: Sequence[Tensor]) -> None:
    chain[-1].port.receiving(chain[-1].computed)
    for (source, sent), (target, total) in itertools.pairwise(zip(reversed(chain), reversed(flats), strict=True)):
        if source.port is not target.port:
            source.port.received(source.arrived)
            source.port.sending(source.arrived)
            target.port.receiving(source.arrived)
        target.port.receiving(target.computed)
        total.add_(send(sent, target.port.device))


def _broadcast_with_nccl(chain: Sequence[Parcel], flats: Sequence[Tensor]) -> None:
    for parcel in chain:
        parcel.port.receiving()
    nccl_broadcast(flats)
    for parcel in chain:
        parcel.port.received(parcel.arrived)


def _reduce_with_nccl(chain: Sequence[Parcel], flats: Sequence[Tensor]) -> None:
    for parcel in chain:
        parcel.port.receiving(parcel.computed)
    nccl_reduce(flats, flats[0])
