"""One call's use of the weight store, which lasts until its backward."""

import functools
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.concurrency.locks import ForkSafeLock
from fxdp.devices.streams import CallerStreams
from fxdp.runtime.weight_store import StageWeights, WeightStore

_UPDATING = ForkSafeLock()  # each device's backward has its own thread

Reads = list[tuple[StageWeights, Sequence[int], Callable[[int], Tensor]]]


class Lease:
    """Remembers which copies a call has read.

    On one device, backward reads the weights as they are by then. The script may have edited them through ``.data``,
    or another call may have filled the copies with other values. So backward first brings the copies up to date.
    """

    def __init__(self, store: WeightStore) -> None:
        self.store = store
        self._reads: Reads = []

    def add(
        self, weights: StageWeights, saved: Set[int] | None = None, pack: Callable[[int], Tensor] | None = None
    ) -> None:
        """Note a read. ``saved`` has the positions that backward reads, if known; ``pack`` is a quicker `pack`."""
        numbers = range(len(weights.buckets)) if saved is None else weights.buckets_of(saved)
        if weights.copies and numbers:
            self._reads.append((weights, numbers, pack or weights.pack))

    def guard(self, results: Iterable[Any], devices: Iterable[Any]) -> None:
        """Check the copies that have been read so far when backward reaches any of ``results``."""
        nodes = {value.grad_fn for value in results if isinstance(value, Tensor)} - {None} if self._reads else ()
        if nodes:
            streams = CallerStreams(devices)
            for node in nodes:  # each may have a backward of its own
                node.register_prehook(functools.partial(_update, list(self._reads), streams))  # type: ignore[union-attr]


def _update(reads: Reads, streams: CallerStreams, _: Any) -> None:
    with _UPDATING.current, streams.fenced():
        for weights, numbers, pack in reads:
            weights.update_once(_torch.backward_id(), numbers, pack)
            if torch.is_grad_enabled():  # under create_graph new nodes read the copies, and nothing guards those
                weights.withdraw()
        if not _torch.backward_keeps_graph():
            reads.clear()  # or a loss that the script keeps would keep the copies alive
