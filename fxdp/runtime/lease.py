"""One call's use of the weight store, which lasts until its backward."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.concurrency.locks import ForkSafeLock
from fxdp.devices.streams import CallerStreams
from fxdp.runtime.weight_store import StageWeights, WeightStore

_RESTORING = ForkSafeLock()  # each device's backward has its own thread

Reads = list[tuple[StageWeights, list[int]]]


class Lease:
    """Remembers which copies a call has read.

    Before its backward another call may fill them with other values, such as a moving average that the script swaps in
    and out again. Backward then first brings them up to date.
    """

    def __init__(self, store: WeightStore) -> None:
        self.store = store
        self._reads: Reads = []

    def add(self, weights: StageWeights) -> None:
        if weights.copies:
            self._reads.append((weights, weights.sendings()))

    def guard(self, results: Iterable[Any], devices: Iterable[Any]) -> None:
        """Check the copies that have been read so far when backward reaches any of ``results``."""
        nodes = {value.grad_fn for value in results if isinstance(value, Tensor)} - {None} if self._reads else ()
        if nodes:
            streams = CallerStreams(devices)
            for node in nodes:  # each may have a backward of its own
                node.register_prehook(functools.partial(_restore, list(self._reads), streams))  # type: ignore[union-attr]


def _restore(reads: Reads, streams: CallerStreams, _: Any) -> None:
    with _RESTORING.current:
        for weights, sendings in reads:
            if overwritten := weights.overwritten_since(sendings):
                with streams.fenced():
                    weights.restore(overwritten)
            if torch.is_grad_enabled():  # under create_graph new nodes read the copies, and nothing guards those
                weights.withdraw()
        if not _torch.backward_keeps_graph():
            reads.clear()  # or a loss that the script keeps would keep the copies alive
