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
from fxdp.devices.collectives import can_use_nccl, nccl_broadcast, nccl_reduce
from fxdp.devices.links import copy_into, send
from fxdp.devices.naming import as_current
from fxdp.runtime.buckets import Bucket, plan_buckets
from fxdp.runtime.cuda_graphs.transfer_streams import Event, TransferStreams

# More buckets overlap better, but each costs the host a few calls per replica.
_BUCKETS = 4
_SMALLEST_BUCKET_BYTES = 16 * 2**20


@dataclass(frozen=True)
class ReplicaBucket:
    """One bucket on one replica.

    Attributes:
        arrived: Recorded by the receiver once ``weights`` is filled, and again once ``gradients`` holds a running sum.
        computed: Recorded by the backward CUDA graph once the bucket's gradients are complete.
        weights: Flat; ``None`` on the first replica, which reads the masters themselves.
        gradients: Flat; ``None`` on the first replica, whose gradients take the memory of its activations.
    """

    bucket: Bucket
    transfers: TransferStreams
    arrived: Event
    computed: Event
    weights: Any = None
    gradients: Any = None


class WeightStore:
    """Flat buffers for one stage's weights, shared by the CUDA graphs of every input shape.

    Buckets travel along the chain of replicas: weights from the first in the order of their use, gradients from the
    last in the opposite order.

    Args:
        frees_weights: Backward never reads a weight once its gradient is known, so that can take its place.
    """

    def __init__(
        self, masters: Sequence[Tensor], transfer_streams: Mapping[int, TransferStreams], frees_weights: bool
    ) -> None:
        self._masters = [master.detach() for master in masters]
        limit = max(sum(master.nbytes for master in masters) // _BUCKETS, _SMALLEST_BUCKET_BYTES)
        self._buckets = plan_buckets(masters, limit)
        self._pieces = [bucket.pieces(self._masters) for bucket in self._buckets]
        self._transfer_streams = list(dict.fromkeys(transfer_streams.values())) if masters else []
        self._staging: list[Tensor] = []

        def place(bucket: Bucket, transfers: TransferStreams, replica: int) -> ReplicaBucket:
            if replica == 0:
                return ReplicaBucket(bucket, transfers, transfers.event(), transfers.event())
            weights = bucket.allocate(transfers.device)
            gradients = weights if frees_weights or not bucket.trainable else bucket.allocate(transfers.device)
            return ReplicaBucket(bucket, transfers, transfers.event(), transfers.event(), weights, gradients)

        self.by_replica = {i: [place(b, streams, i) for b in self._buckets] for i, streams in transfer_streams.items()}

    def weights(self, replica: int) -> list[Tensor]:
        if replica == 0:
            return self._masters
        views: dict[int, Tensor] = {}
        for part in self.by_replica[replica]:
            views.update(zip(part.bucket.members, part.bucket.views(part.weights), strict=True))
        return [views[position] for position in range(len(views))]

    @functools.cached_property
    def copies(self) -> list[list[Tensor]]:
        """For each weight, the other replicas' copies."""
        others = [self.weights(replica) for replica in self.by_replica if replica]
        return [[own[position] for own in others] for position in range(len(self._masters))]

    def buffers(self) -> list[Tensor]:
        others = [part for replica, buckets in self.by_replica.items() if replica for part in buckets]
        return [flat for part in others for flat in (part.weights, part.gradients)]

    def _open(self) -> None:
        """Let transfers start after the caller's work so far.

        Each bucket gets fresh memory on the first device, for packing weights or for the sum of gradients. It belongs
        to the caller's stream, and is held until `close` has made that wait.
        """
        if self._staging:  # an error came between the two
            self.close()
        self._staging = [bucket.allocate(bucket.device) for bucket in self._buckets]
        for transfers in self._transfer_streams:
            transfers.open()

    def close(self) -> None:
        for transfers in self._transfer_streams if self._staging else ():
            transfers.close()
        self._staging = []

    def send_weights(self) -> None:
        """Copy the masters to the other replicas, every time: an edit through ``.data`` leaves no trace."""
        with self._on_side_streams("fxdp::send_weights"):
            for number, (pieces, packed) in enumerate(zip(self._pieces, self._staging, strict=True)):
                chain = [buckets[number] for buckets in self.by_replica.values()]
                flats = [packed, *(part.weights for part in chain[1:])]
                chain[0].transfers.receiving()
                torch.cat(pieces, out=packed)
                (_broadcast_with_nccl if can_use_nccl(flats) else _pass_along)(chain, flats)

    def sum_gradients(self, replicas: Sequence[int], first: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Add the gradients as the backward replays deliver them. ``first`` has the first replica's, by weight."""
        totals: dict[int, Tensor] = {}
        with self._on_side_streams("fxdp::sum_gradients"):
            for number, bucket in reversed(list(enumerate(self._buckets))):
                if not bucket.trainable:
                    continue
                chain = [self.by_replica[replica][number] for replica in replicas]
                flats = [self._staging[number], *(part.gradients for part in chain[1:])]
                views = {i: view for i, view in zip(bucket.members, bucket.views(flats[0]), strict=True) if i in first}
                if views:
                    chain[0].transfers.receiving(chain[0].computed)
                    _torch.copy_all(list(views.values()), [first[position] for position in views])
                    (_reduce_with_nccl if can_use_nccl(flats) else _add_along)(chain, flats)
                    totals |= views
        return totals

    @contextmanager
    def _on_side_streams(self, label: str) -> Iterator[None]:
        annotation = torch.profiler.record_function(label) if _torch.is_profiling() else nullcontext()
        self._open()
        with annotation, as_current(self._transfer_streams[0].device) if self._transfer_streams else nullcontext():
            try:
                yield
            finally:
                for transfers in self._transfer_streams:
                    transfers.release()


def _pass_along(chain: Sequence[ReplicaBucket], flats: Sequence[Tensor]) -> None:
    chain[0].transfers.received(chain[0].arrived)
    for (source, sent), (target, received) in itertools.pairwise(zip(chain, flats, strict=True)):
        if source.transfers is not target.transfers:  # else its inbound stream is current, and has the earlier copy
            source.transfers.sending(source.arrived)
            target.transfers.receiving(source.arrived)
        copy_into(received, sent)
        target.transfers.received(target.arrived)


def _add_along(chain: Sequence[ReplicaBucket], flats: Sequence[Tensor]) -> None:
    chain[-1].transfers.receiving(chain[-1].computed)
    for (source, sent), (target, total) in itertools.pairwise(zip(reversed(chain), reversed(flats), strict=True)):
        if source.transfers is not target.transfers:
            source.transfers.received(source.arrived)
            source.transfers.sending(source.arrived)
            target.transfers.receiving(source.arrived)
        target.transfers.receiving(target.computed)
        total.add_(send(sent, target.transfers.device))


def _broadcast_with_nccl(chain: Sequence[ReplicaBucket], flats: Sequence[Tensor]) -> None:
    for part in chain:
        part.transfers.receiving()
    nccl_broadcast(flats)
    for part in chain:
        part.transfers.received(part.arrived)


def _reduce_with_nccl(chain: Sequence[ReplicaBucket], flats: Sequence[Tensor]) -> None:
    for part in chain:
        part.transfers.receiving(part.computed)
    nccl_reduce(flats, flats[0])
