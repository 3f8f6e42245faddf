"""The replicas' weights and gradients at the fixed addresses that CUDA graphs need, and their transfers."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.runtime.buckets import Bucket, plan_buckets
from fxdp.runtime.collectives import can_use_nccl
from fxdp.runtime.devices import as_current
from fxdp.runtime.graphs.port import Event, Port

# More buckets overlap better, but each costs the host a few calls per replica.
_BUCKETS = 4
_SMALLEST_BUCKET_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Parcel:
    """One bucket on one replica.

    Attributes:
        arrived: Recorded by the port once ``weights`` is filled, and again once ``gradients`` holds a running sum.
        computed: Recorded by the backward graph once ``gradients`` is filled.
    """

    bucket: Bucket
    port: Port
    weights: Tensor
    gradients: Tensor
    arrived: Event
    computed: Event


class WeightStore:
    """Flat buffers for one stage's weights, shared by the graphs of every input shape.

    Buckets travel along the chain of replicas: weights from the first in the order of their use, gradients from the
    last in the opposite order. The first replica reads the masters themselves, and its buffers serve for packing.

    Args:
        frees_weights: Backward never reads a weight once its gradient is known, so that can take its place.
    """

    def __init__(self, masters: Sequence[Tensor], ports: Mapping[int, Port], frees_weights: bool) -> None:
        self._masters = [master.detach() for master in masters]
        limit = max(sum(master.nbytes for master in masters) // _BUCKETS, _SMALLEST_BUCKET_BYTES)
        buckets = plan_buckets(masters, limit)

        def parcel(bucket: Bucket, port: Port, shares_memory: bool) -> Parcel:
            weights = bucket.allocate(port.device)
            gradients = weights if shares_memory or not bucket.trainable else bucket.allocate(port.device)
            return Parcel(bucket, port, weights, gradients, port.event(), port.event())

        self.parcels = {
            replica: [parcel(bucket, port, frees_weights or replica == 0) for bucket in buckets]
            for replica, port in ports.items()
        }
        self._ports = list(dict.fromkeys(ports.values())) if masters else []
        self._packing = [
            (parcel.bucket.views(parcel.weights), [self._masters[position] for position in parcel.bucket.members])
            for parcel in self.parcels[0]
        ]

    def weights(self, replica: int) -> list[Tensor]:
        if replica == 0:
            return self._masters
        views = {}
        for parcel in self.parcels[replica]:
            views.update(zip(parcel.bucket.members, parcel.bucket.views(parcel.weights), strict=True))
        return [views[position] for position in range(len(views))]

    def buffers(self) -> list[Tensor]:
        return [flat for parcels in self.parcels.values() for p in parcels for flat in (p.weights, p.gradients)]

    def open(self) -> None:
        """Transfers that follow start after the caller's work so far, and not after what it is given next."""
        for port in self._ports:
            port.open()

    def close(self) -> None:
        for port in self._ports:
            port.close()

    def send_weights(self) -> None:
        """Copy the masters to the other replicas, every time: an edit through ``.data`` leaves no trace."""
        if len(self.parcels) == 1 or not self._ports:
            return
        with self._on_side_streams("fxdp::send_weights"):
            for packing, chain in zip(self._packing, zip(*self.parcels.values(), strict=True), strict=True):
                chain[0].port.receiving()
                _torch.copy_all(*packing)
                if can_use_nccl([parcel.weights for parcel in chain]):
                    _broadcast_with_nccl(chain)
                else:
                    _pass_weights_along(chain)

    def allocate_totals(self) -> dict[int, Tensor]:
        """Fresh memory for the summed gradients, which belongs to the caller's stream. To be called before `open`."""
        buckets = enumerate(parcel.bucket for parcel in self.parcels[0])
        return {number: bucket.allocate(bucket.device) for number, bucket in buckets if bucket.trainable}

    def sum_gradients(self, replicas: Sequence[int], totals: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Add the gradients into ``totals`` as the backward graphs deliver them. Returns them by weight."""
        with self._on_side_streams("fxdp::sum_gradients") if totals else nullcontext():
            for number, total in reversed(list(totals.items())):
                chain = [self.parcels[replica][number] for replica in replicas]
                if can_use_nccl([parcel.gradients for parcel in chain]):
                    _reduce_with_nccl(chain, total)
                else:
                    _add_along(chain, total)
        gradients: dict[int, Tensor] = {}
        for number, total in totals.items():
            bucket = self.parcels[0][number].bucket
            gradients.update(zip(bucket.members, bucket.views(total), strict=True))
        return gradients

    @contextmanager
    def _on_side_streams(self, label: str) -> Iterator[None]:
        annotation = torch.profiler.record_function(label) if _torch.is_profiling() else nullcontext()
        with annotation, as_current(self._ports[0].device):
            try:
                yield
            finally:
                for port in self._ports:
                    port.release()


def _pass_weights_along(chain: Sequence[Parcel]) -> None:
    chain[0].port.received(chain[0].arrived)
    for source, target in itertools.pairwise(chain):
        if source.port is not target.port:  # else its inbound stream is current, and has the earlier copy in it
            source.port.sending(source.arrived)
            target.port.receiving()
        target.weights.copy_(source.weights, non_blocking=True)
        target.port.received(target.arrived)


def _add_along(chain: Sequence[Parcel], total: Tensor) -> None:
    chain[-1].port.receiving(chain[-1].computed)
    for source, target in itertools.pairwise(reversed(chain)):
        if source.port is not target.port:
            source.port.received(source.arrived)
            source.port.sending(source.arrived)
        target.port.receiving(target.computed)
        incoming = source.gradients.to(target.port.device, non_blocking=True)
        torch.add(target.gradients, incoming, out=total if target is chain[0] else target.gradients)
    if len(chain) == 1:
        total.copy_(chain[0].gradients)


def _broadcast_with_nccl(chain: Sequence[Parcel]) -> None:
    for parcel in chain:
        parcel.port.receiving()
    torch.cuda.nccl.broadcast([parcel.weights for parcel in chain])  # on each device's current stream
    for parcel in chain:
        parcel.port.received(parcel.arrived)


def _reduce_with_nccl(chain: Sequence[Parcel], total: Tensor) -> None:
    for parcel in chain:
        parcel.port.receiving(parcel.computed)
    torch.cuda.nccl.reduce([parcel.gradients for parcel in chain], total)
