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
from fxdp.devices.links import copy_into
from fxdp.devices.naming import as_current
from fxdp.runtime.buckets import Bucket
from fxdp.runtime.cuda_graphs.transfer_streams import Event, TransferStreams
from fxdp.runtime.weight_store import StageWeights, WeightStore


@dataclass(frozen=True)
class ReplicaBucket:
    """One bucket on one replica.

    Attributes:
        arrived: Recorded by the receiver once ``weights`` is filled, and again once ``gradients`` holds a running sum.
        computed: Recorded by the backward CUDA graph once the bucket's gradients are complete.
        weights: Flat; ``None`` on the first replica, which reads the masters themselves.
    """

    bucket: Bucket
    transfers: TransferStreams
    arrived: Event
    computed: Event
    weights: Any = None

    @functools.cached_property
    def gradients(self) -> Any:
        """Flat, and made for the first backward. The first replica's lie among its activations instead."""
        is_needed = self.bucket.trainable and self.weights is not None
        return self.bucket.allocate(self.transfers.device, for_gradients=True) if is_needed else None


class StaticWeights:
    """One stage's weights in the store, and buffers for their gradients, for the CUDA graphs of every input shape.

    Buckets travel along the chain of replicas: weights from the first in the order of their use, gradients from the
    last in the opposite order.
    """

    def __init__(
        self,
        masters: Sequence[Tensor],
        transfer_streams: Mapping[int, TransferStreams],
        store: WeightStore,
        casts: Sequence[torch.dtype | None] = (),
    ) -> None:
        self._masters = [master.detach() for master in masters]
        others = {replica: transfers.device for replica, transfers in transfer_streams.items() if replica}
        # With the masters' flags, but without their hooks and history.
        aliases = [master.detach().requires_grad_(master.requires_grad) for master in masters]
        self.stored = StageWeights(aliases, others, store, casts)
        store.prefer(self.stored.copies)
        self._buckets = self.stored.buckets
        self._pieces = [None if bucket.cast else bucket.pieces(self._masters) for bucket in self._buckets]
        self.casts = {position: bucket.cast for bucket in self._buckets if bucket.cast for position in bucket.members}
        self._transfer_streams = list(dict.fromkeys(transfer_streams.values())) if masters else []
        self._staging: dict[int, Tensor] = {}

        def place(number: int, transfers: TransferStreams, replica: int) -> ReplicaBucket:
            bucket = self._buckets[number]
            if replica == 0:
                return ReplicaBucket(bucket, transfers, transfers.event(), transfers.event())
            weights = self.stored.copies[number].flats[replica]
            return ReplicaBucket(bucket, transfers, transfers.event(), transfers.event(), weights)

        numbers = range(len(self._buckets))
        self.by_replica = {i: [place(n, streams, i) for n in numbers] for i, streams in transfer_streams.items()}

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
        """What it holds besides the store."""
        parts = itertools.chain.from_iterable(self.by_replica.values())
        return [part.gradients for part in parts if vars(part).get("gradients") is not None]

    def _open(self, numbers: Sequence[int], for_gradients: bool) -> None:
        """Let transfers start after the caller's work so far.

        These buckets get fresh memory on the first device, for packing weights or for the sum of gradients. It belongs
        to the caller's stream, and is held until `close` has made that wait.
        """
        if self._staging:  # an error came between the two
            self.close()
        self._staging = {n: self._buckets[n].allocate(self._buckets[n].device, for_gradients) for n in numbers}
        for transfers in self._transfer_streams:
            transfers.open()

    def close(self) -> None:
        for transfers in self._transfer_streams if self._staging else ():
            transfers.close()
        self._staging = {}

    def pack(self, number: int, into: Tensor | None = None) -> Tensor:
        """`StageWeights.pack`, in a single call where no type changes."""
        if (pieces := self._pieces[number]) is None:
            return self.stored.pack(number, into)
        with _torch.without_autocast():
            return torch.cat(pieces, out=into)

    def send_weights(self, outdated: Sequence[int]) -> None:
        """Copy these buckets to the other replicas. The events of the rest have long been recorded."""
        if not outdated:
            return
        with self._on_side_streams("fxdp::send_weights", outdated):
            for number, packed in self._staging.items():
                chain = [buckets[number] for buckets in self.by_replica.values()]
                flats = [packed, *(part.weights for part in chain[1:])]
                chain[0].transfers.receiving()
                self.pack(number, packed)
                (_broadcast_with_nccl if can_use_nccl(flats) else _pass_along)(chain, flats)
                self.stored.mark_sent(number)

    def sum_gradients(self, replicas: Sequence[int], first: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Add the gradients as the backward replays deliver them. ``first`` has the first replica's, by weight."""
        totals: dict[int, Tensor] = {}
        if not (trainable := [number for number, bucket in enumerate(self._buckets) if bucket.trainable]):
            return totals
        with self._on_side_streams("fxdp::sum_gradients", trainable, for_gradients=True):
            for number in reversed(trainable):
                bucket, chain = self._buckets[number], [self.by_replica[replica][number] for replica in replicas]
                flats = [self._staging[number], *(part.gradients for part in chain[1:])]
                views = {i: view for i, view in zip(bucket.members, bucket.views(flats[0]), strict=True) if i in first}
                if views:
                    chain[0].transfers.receiving(chain[0].computed)
                    _torch.copy_all(list(views.values()), [first[position] for position in views])
                    if can_use_nccl(flats):
                        _reduce_with_nccl(chain, flats)
                    else:
                        _add_along(chain, flats, room=max(self._buckets[other].length for other in trainable))
                    totals |= views
        return totals

    @contextmanager
    def _on_side_streams(self, label: str, numbers: Sequence[int], for_gradients: bool = False) -> Iterator[None]:
        annotation = torch.profiler.record_function(label) if _torch.is_profiling() else nullcontext()
        self._open(numbers, for_gradients)
        with annotation, as_current(self._transfer_streams[0].device):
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


def _add_along(chain: Sequence[ReplicaBucket], flats: Sequence[Tensor], room: int) -> None:
    """Each device receives into ``room`` elements, so that one block of its memory serves all buckets."""
    chain[-1].transfers.receiving(chain[-1].computed)
    for (source, sent), (target, total) in itertools.pairwise(zip(reversed(chain), reversed(flats), strict=True)):
        if source.transfers is not target.transfers:
            source.transfers.received(source.arrived)
            source.transfers.sending(source.arrived)
            target.transfers.receiving(source.arrived)
        target.transfers.receiving(target.computed)
        copy_into(received := total.new_empty(room)[: len(total)], sent)
        total.add_(received)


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
