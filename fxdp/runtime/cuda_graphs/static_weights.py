"""`ReplicaWeights` for CUDA graphs: at fixed addresses, and sent on side streams while the replicas compute.

After `send` or `sum_gradients`, the caller must call `wait` before its own stream reads the result.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.collectives import can_use_nccl, nccl_broadcast, nccl_reduce
from fxdp.devices.links import copy_into
from fxdp.devices.naming import as_current
from fxdp.runtime.copies.later_edits import is_rebound
from fxdp.runtime.cuda_graphs.transfer_streams import Event, TransferStreams
from fxdp.runtime.profiling import profiled
from fxdp.runtime.weights.buckets import Bucket, plan_buckets
from fxdp.runtime.weights.replica_weights import Gradients, ReplicaWeights
from fxdp.runtime.weights.store import WeightStore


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
        return self.bucket.allocate(self.transfers.device) if is_needed else None

    @functools.cached_property
    def slots(self) -> list[Tensor]:
        """Each weight's part of ``gradients``, if the replica has those."""
        return [] if self.gradients is None else self.bucket.views(self.gradients)


class StaticWeights(ReplicaWeights):
    """One stage's weights and the buffers for their gradients, which the CUDA graphs of every input shape share.

    Buckets travel along the chain of replicas: weights from the first in the order of their use, gradients from the
    last in the opposite order.

    Args:
        local: Further weights that only the first replica reads. They follow ``masters`` in all lists.

    Attributes:
        casts: By position, the type of each weight that travels in a smaller one.
        by_replica: Each replica's buckets. Only the first has those of the local weights.
    """

    def __init__(
        self,
        masters: Sequence[Tensor],
        transfer_streams: Mapping[int, TransferStreams],
        store: WeightStore,
        casts: Sequence[torch.dtype | None] = (),
        local: Sequence[Tensor] = (),
    ) -> None:
        # These have the weights' flags, but neither their hooks nor their history.
        self._aliases = [weight.detach().requires_grad_(weight.requires_grad) for weight in (*masters, *local)]
        self._addresses = list(map(Tensor.data_ptr, self._aliases))
        others = {replica: transfers.device for replica, transfers in transfer_streams.items() if replica}
        super().__init__(self._aliases[: len(masters)], others, store, casts)
        store.keep_only(self.copies)
        self.device, detached = transfer_streams[0].device, [master.detach() for master in masters]
        self._pieces = [None if bucket.cast else bucket.pieces(detached) for bucket in self.buckets]
        self.casts = {position: bucket.cast for bucket in self.buckets if bucket.cast for position in bucket.members}
        self._transfer_streams = list(dict.fromkeys(transfer_streams.values()))
        self._staging: dict[int, Tensor] = {}

        def place(bucket: Bucket, replica: int, flat: Tensor | None = None) -> ReplicaBucket:
            transfers = transfer_streams[replica]
            return ReplicaBucket(bucket, transfers, transfers.event(), transfers.event(), flat)

        local_buckets = plan_buckets(local, self.costs.smallest_bucket_bytes, first_position=len(masters))
        self.by_replica = {0: [place(bucket, 0) for bucket in (*self.buckets, *local_buckets)]}
        for replica in others:
            pairs = zip(self.buckets, self.copies, strict=True)
            self.by_replica[replica] = [place(bucket, replica, copies.flats[replica]) for bucket, copies in pairs]

    def on(self, replica: int) -> list[Tensor]:
        return self._views[replica]

    @functools.cached_property
    def _views(self) -> dict[int, list[Tensor]]:
        others = {replica: ReplicaWeights.on(self, replica) for replica in self.by_replica if replica}
        return {0: [alias.detach() for alias in self._aliases], **others}

    @functools.cached_property
    def copies_by_weight(self) -> list[tuple[Tensor, ...]]:
        return list(zip(*(self.on(replica) for replica in self.by_replica if replica), strict=True))

    def leaves(self, replica: int) -> list[Tensor]:
        """New autograd leaves for a replica's weights. That of a cast weight has the smaller type and no memory."""
        leaves = list(self.on(replica))
        for position, dtype in self.casts.items():
            leaves[position] = leaves[position].new_empty((), dtype=dtype).expand_as(leaves[position])
        return [leaf.data.requires_grad_(own.requires_grad) for leaf, own in zip(leaves, self._aliases, strict=False)]

    def rebound(self, weights: Sequence[Tensor]) -> list[int]:
        """The positions of the user's ``weights`` that no longer lie in the memory that the CUDA graphs read."""
        if list(map(Tensor.data_ptr, weights)) == self._addresses:
            return []
        return [position for position, own in enumerate(self._aliases) if is_rebound(weights[position], own)]

    def hold_memory(self) -> None:
        """Its masters are aliases already, which no assignment to ``.data`` reaches."""

    def buffers(self) -> list[Tensor]:
        """The memory that it holds besides the store's."""
        parts = itertools.chain.from_iterable(self.by_replica.values())
        return [part.gradients for part in parts if vars(part).get("gradients") is not None]

    def _chain(self, number: int) -> list[ReplicaBucket]:
        return [buckets[number] for buckets in self.by_replica.values() if number < len(buckets)]

    def pack(self, number: int, into: Tensor | None = None) -> Tensor:
        """Pack a bucket, in a single call if no type changes."""
        if (pieces := self._pieces[number]) is None:
            return super().pack(number, into)
        with _torch.without_autocast():
            return torch.cat(pieces, out=into)

    def send(self, numbers: Sequence[int]) -> None:
        """Start copying these buckets to the other replicas. The events of the rest have long been recorded."""
        if not numbers:
            return
        with profiled("send_weights"), self._on_side_streams(numbers):
            for number, packed in self._staging.items():
                chain = self._chain(number)
                flats = [packed, *(part.weights for part in chain[1:])]
                chain[0].transfers.receiving()
                self.pack(number, packed)
                (_broadcast_with_nccl if can_use_nccl(flats, waits=False) else _pass_along)(chain, flats)
                self.mark_sent(number)

    def sum_gradients(self, grads: Gradients) -> dict[int, Tensor]:
        """Start adding the gradients as the backward replays deliver them. The other replicas' lie in their buckets."""
        totals, shared = dict[int, Tensor](), len(self.buckets)
        trainable = [number for number, part in enumerate(self.by_replica[0]) if part.bucket.trainable]
        if not trainable:
            return totals
        room = max((self.buckets[number].length for number in trainable if number < shared), default=0)
        with profiled("sum_gradients"), self._on_side_streams(trainable, for_gradients=True):
            # A local bucket is complete only late in backward, and would hold up the others.
            for number in sorted(trainable, key=lambda number: (number >= shared, -number)):
                chain = self._chain(number)
                if not grads[0].keys().isdisjoint(chain[0].bucket.members):
                    totals |= _sum_bucket(chain, grads[0], self._staging[number], room)
        return totals

    def wait(self) -> None:
        """Have the caller's streams wait for the transfers that have been started."""
        for transfers in self._transfer_streams if self._staging else ():
            transfers.close()
        self._staging = {}

    @contextmanager
    def _on_side_streams(self, numbers: Sequence[int], for_gradients: bool = False) -> Iterator[None]:
        """Run the block's transfers after the caller's work so far.

        These buckets get fresh memory on the first device, for packing weights or for the sum of gradients. It belongs
        to the caller's stream, and is held until `wait` has made that stream wait.
        """
        self.wait()  # an error may have come between an earlier transfer and its wait
        self._staging = {n: self.by_replica[0][n].bucket.allocate(self.device, for_gradients) for n in numbers}
        for transfers in self._transfer_streams:
            transfers.open()
        with as_current(self.device):
            try:
                yield
            finally:
                for transfers in self._transfer_streams:
                    transfers.release()


class WeightsInPlace(StaticWeights):
    """A pipeline's weights, which are where they are needed already. Each gradient stays on its weight's device."""

    _pending: Sequence[tuple[Tensor, Tensor]] = ()

    def sum_gradients(self, grads: Gradients) -> dict[int, Tensor]:
        totals = {position: torch.empty_like(grad) for position, grad in grads[0].items()}
        self._pending = [(totals[position], grad) for position, grad in grads[0].items()]
        return totals

    def wait(self) -> None:
        """Copy the gradients out of static memory, now that the caller's streams have waited for the replay."""
        pending, self._pending = self._pending, ()
        for device in {grad.device for _, grad in pending}:
            _torch.copy_all(*map(list, zip(*(pair for pair in pending if pair[1].device == device), strict=True)))


def _sum_bucket(
    chain: Sequence[ReplicaBucket], own: Mapping[int, Tensor], total: Tensor, room: int
) -> dict[int, Tensor]:
    """Sum one bucket's gradients into ``total``, given the first replica's ``own``. Returns the sums by weight.

    Autocast computes the gradient of a cast weight in the smaller type, so it travels and is summed in that type too.
    """
    bucket = chain[0].bucket

    def by_weight(flat: Tensor) -> dict[int, Tensor]:
        return {at: view for at, view in zip(bucket.members, bucket.views(flat), strict=True) if at in own}

    chain[0].transfers.receiving(chain[0].computed)
    first = total.new_empty(room, dtype=bucket.cast)[: len(total)] if bucket.cast else total
    views, flats = by_weight(first), [first, *(part.gradients for part in chain[1:])]
    _torch.copy_all(list(views.values()), [own[position] for position in views])
    if can_use_nccl(flats):
        _reduce_with_nccl(chain, flats)
    else:
        _add_along(chain, flats, room)
    if bucket.cast:
        _torch.copy_all([total], [first])
    return by_weight(total) if bucket.cast else views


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
