"""The replicas' copies of the weights, which stay on their devices from call to call.

The store only owns that memory. It never says that a copy is up to date: `ReplicaWeights` finds that out in each call.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.costs import CostModel
from fxdp.devices.streams import CallerStreams
from fxdp.runtime.weights.fingerprint import Fingerprinter

_MOST_SUCCESSORS = 2


class BucketCopies:
    """One bucket of weights on the other replicas.

    Attributes:
        flats: The buffers, by replica. They keep their addresses, as CUDA graphs need.
        holders: The replicas that have the contents which ``fingerprint`` describes.
        version: The version of the first weight at that time. Another version suggests that the weights have changed.
        changes: In how many forwards in a row it has been sent.
        checked_in: The number of the backward that last brought it up to date.
        successors: How many other buckets have been made of its weights since it was last used.
    """

    def __init__(self) -> None:
        self.flats: dict[int, Tensor] = {}
        self.holders: set[int] = set()
        self.fingerprint: Any = None
        self.fingerprinter = Fingerprinter()
        self.version = self.changes = self.successors = 0
        self.checked_in: int | None = None
        self.addresses: set[int] = set()
        self.watchers: list[weakref.ref] = []


@dataclass
class SeenBackwards:
    """What the backwards of one net have shown so far. It holds no tensor, so an autograd node may keep it for long.

    Attributes:
        has_any: There has been a backward.
        has_selective: One has asked for the gradients of only some of the weights that travel together.
        has_several: One forward has also had several without ``retain_graph``, which a replay serves only slowly.
        has_rebinding: One has come after an assignment to ``.data``, which CUDA graphs and compiled code cannot follow.
    """

    has_any: bool = False
    has_selective: bool = False
    has_several: bool = False
    has_rebinding: bool = False

    @property
    def allow_cuda_graphs(self) -> bool:
        return not (self.has_several or self.has_rebinding)


class WeightStore:
    """The copies that all stages, islands and calls of one net share. It keeps no weight alive."""

    def __init__(self, devices: Sequence[torch.device], costs: CostModel) -> None:
        self._devices, self.costs, self.backwards = devices, costs, SeenBackwards()
        self._kept: dict[Hashable, BucketCopies] = {}
        self._known = weakref.WeakValueDictionary[Hashable, BucketCopies]()  # also those that only CUDA graphs hold
        self._streams: CallerStreams | None = None

    def copies_of(self, masters: Sequence[Tensor], cast: torch.dtype | None) -> BucketCopies:
        """The copies of the bucket that holds ``masters``, in the type ``cast`` if there is one."""
        key = masters[0].device, cast, *((w.data_ptr(), w.shape, w.stride(), w.dtype, w.is_conj()) for w in masters)
        copies = self._known.get(key)
        if copies is None:
            copies = BucketCopies()
            copies.addresses = {master.data_ptr() for master in masters}
            # Another tensor may get the address, while a backward still reads the copy of this one.
            on_free = functools.partial(_drop, weakref.ref(self), key)
            copies.watchers = [weakref.ref(master.untyped_storage(), on_free) for master in masters]
            self._drop_replaced(copies)
        copies.successors = 0
        self._kept[key] = self._known[key] = copies
        return copies

    def _drop_replaced(self, copies: BucketCopies) -> None:
        """Free the buckets that new ones keep replacing, as happens if one member is a new tensor in each call."""
        for key, other in list(self._kept.items()):
            other.successors += not other.addresses.isdisjoint(copies.addresses)
            if other.successors >= _MOST_SUCCESSORS:
                self._kept.pop(key, None)

    def keep_only(self, buckets: Sequence[BucketCopies]) -> None:
        """Free any other buckets of the same weights, such as those of the calls before a capture."""
        addresses = set[int]().union(*(copies.addresses for copies in buckets))
        for key, other in list(self._kept.items()):
            if other not in buckets and not other.addresses.isdisjoint(addresses):
                self._kept.pop(key, None)

    def remove(self, buckets: Sequence[BucketCopies]) -> None:
        """Remove these copies, so that later calls do not overwrite what a pending backward still reads."""
        for key, copies in list(self._known.items()):
            if copies in buckets:
                self._kept.pop(key, None)
                self._known[id(copies)] = self._known.pop(key)

    def claim(self) -> None:
        """Have the caller's streams wait for the streams that last used the copies."""
        if self._streams is None or not self._streams.are_current():
            known = list(self._known.values())
            held = [tensor for copies in known for tensor in (*copies.flats.values(), *copies.fingerprinter.spans)]
            self._streams = (self._streams or CallerStreams(self._devices)).hand_over(held)

    def invalidate(self, tensor: Tensor) -> None:
        """Mark the bucket that ``tensor`` lies in, if any, as outdated, because other code is about to write to it."""
        storage = _torch.storage_id(tensor)
        for copies in list(self._known.values()):
            if copies.holders and storage in map(_torch.storage_id, copies.flats.values()):
                copies.holders = set()

    def release(self) -> None:
        """Free the copies that no CUDA graph holds."""
        self._kept.clear()


def _drop(store: Callable[[], WeightStore | None], key: Hashable, _: object) -> None:
    if (own := store()) is not None:
        own._kept.pop(key, None)
        own._known.pop(key, None)
