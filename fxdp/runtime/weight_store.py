"""The replicas' copies of the weights, which stay on their devices and are sent again only when they have changed."""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.collectives import fan_out
from fxdp.devices.streams import CallerStreams
from fxdp.runtime.buckets import Bucket, is_plain, plan_buckets
from fxdp.runtime.fingerprint import Fingerprinter

# More buckets overlap better, but each costs the host a few calls per replica, and is packed in memory of its size.
_BUCKETS = 4
_SMALLEST_BUCKET_BYTES = 16 * 2**20
_LARGEST_BUCKET_BYTES = 256 * 2**20
# A comparison has the host wait for the first GPU, which is not worth it for less.
_COMPARED_BYTES = 32 * 2**20
# A bucket that keeps changing is compared in only so many calls of each period, and is otherwise just sent.
_COMPARED_CALLS, _PERIOD = 4, 32
_MOST_SUCCESSORS = 2


def is_worth_comparing(size: int, device: torch.device) -> bool:
    """Whether ``size`` bytes are sooner compared than sent. Virtual devices serve tests, and compare all."""
    return size >= _COMPARED_BYTES or device.type == "vdev"


class BucketCopies:
    """One bucket of weights on the other replicas.

    Attributes:
        flats: The buffers, by replica. They keep their addresses, as CUDA graphs need.
        holders: The replicas that have the contents which ``fingerprint`` describes.
        version: The version of the first weight at that time. Another one suggests a change.
        changes: In how many forwards in a row it has been sent.
        checked_in: The backward that last brought it up to date.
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


class WeightStore:
    """The copies that one net's stages, islands and calls in flight share. It keeps no weight alive."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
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
            self._give_way_to(copies)
        copies.successors = 0
        self._kept[key] = self._known[key] = copies
        return copies

    def _give_way_to(self, copies: BucketCopies) -> None:
        """Let go of buckets that others keep replacing, as they do if one member is a new tensor in each call."""
        for key, other in list(self._kept.items()):
            other.successors += not other.addresses.isdisjoint(copies.addresses)
            if other.successors >= _MOST_SUCCESSORS:
                self._kept.pop(key, None)

    def prefer(self, buckets: Sequence[BucketCopies]) -> None:
        """Free any other buckets of the same weights, such as those of the calls before a capture."""
        addresses = set[int]().union(*(copies.addresses for copies in buckets))
        for key, other in list(self._kept.items()):
            if other not in buckets and not other.addresses.isdisjoint(addresses):
                self._kept.pop(key, None)

    def withdraw(self, buckets: Sequence[BucketCopies]) -> None:
        """Leave these copies to whoever holds them."""
        for key, copies in list(self._known.items()):
            if copies in buckets:
                self._kept.pop(key, None)
                self._known[id(copies)] = self._known.pop(key)

    def claim(self) -> None:
        """Order the caller's streams after those that last used the copies."""
        if self._streams is None or not self._streams.are_current():
            known = list(self._known.values())
            held = [tensor for copies in known for tensor in (*copies.flats.values(), *copies.fingerprinter.spans)]
            self._streams = (self._streams or CallerStreams(self._devices)).hand_over(held)

    def distrust(self, tensor: Tensor) -> None:
        """Have the bucket that ``tensor`` lies in, if any, sent again: something else is going to write to it."""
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


class StageWeights:
    """The plain weights of one stage in buckets, with their copies on ``replicas``.

    Args:
        replicas: The devices of the other replicas, by index.
        store: Where the copies stay; ``None`` for fresh ones.
        casts: For each weight, a smaller type in which it may travel, if any.
    """

    def __init__(
        self,
        masters: Sequence[Tensor],
        replicas: Mapping[int, torch.device],
        store: WeightStore | None,
        casts: Sequence[torch.dtype | None] = (),
    ) -> None:
        self._masters, self._replicas, self._store = masters, replicas, store
        self._serves_tests = all(device.type == "vdev" for device in replicas.values())  # these always compare
        total = sum(master.numel() * master.element_size() for master in masters)
        limit = min(max(total // _BUCKETS, _SMALLEST_BUCKET_BYTES), _LARGEST_BUCKET_BYTES)
        # Under autocast, backward reads only the norms' vectors, and so need not check the buckets of the matrices.
        is_large = total >= _COMPARED_BYTES  # else further buckets cost more than they save
        self.buckets = plan_buckets(masters, limit, is_large, casts if is_large else ())
        self._doubted: dict[int, Tensor] = {}
        if store and replicas:
            store.claim()
        self.copies = [self._copies_of(bucket) for bucket in self.buckets] if replicas else []

    def _copies_of(self, bucket: Bucket) -> BucketCopies:
        members = [self._masters[position] for position in bucket.members]
        copies = self._store.copies_of(members, bucket.cast) if self._store else BucketCopies()
        for replica in self._replicas.keys() - copies.flats.keys():
            with torch.inference_mode(False):
                copies.flats[replica] = bucket.allocate(self._replicas[replica])
        return copies

    def pack(self, number: int, into: Tensor | None = None) -> Tensor:
        """One bucket of the masters in a flat buffer, by default a fresh one."""
        bucket = self.buckets[number]
        packed = bucket.allocate(bucket.device) if into is None else into
        with torch.no_grad():
            _torch.copy_all(bucket.views(packed), self._members(number))
        return packed

    def buckets_of(self, positions: Set[int]) -> list[int]:
        return [number for number, bucket in enumerate(self.buckets) if not positions.isdisjoint(bucket.members)]

    def outdated(self, waits: bool = True) -> list[int]:
        """The numbers of the buckets that a forward must send. Call `mark_sent` once each is on its way.

        Unless it ``waits``, buckets that were unchanged last time are taken to be so again. `found_changed` then tells.
        """
        numbers = range(len(self.copies))
        compared = self._worth_comparing([n for n in numbers if self._may_be_unchanged(n)])
        for_backward = self._worth_comparing([n for n in numbers if self.copies[n].checked_in is not None])
        prints = self._fingerprints({*compared, *for_backward})
        candidates = {number: prints[number] for number in compared if self._may_match(number)}
        # Old indices with a new batch could fail on the device, so integers are sent or waited for.
        floats = {number: new for number, new in candidates.items() if self.buckets[number].dtype.is_floating_point}
        waits |= sum(self.buckets[number].nbytes for number in candidates.keys() - floats) > _SMALLEST_BUCKET_BYTES
        self._doubted = {} if waits or any(self.copies[number].changes for number in floats) else floats
        self._conclude(numbers, prints, self._doubted.keys() or self._matching(candidates), counts=True)
        return [number for number in numbers if not self._is_everywhere(number)]

    def found_changed(self) -> list[int]:
        """The buckets that `outdated` has wrongly taken to be unchanged. They are now outdated."""
        prints, self._doubted = self._doubted, {}
        changed = sorted(prints.keys() - self._matching(prints))
        self._conclude(changed, prints, set(), counts=True)
        return changed

    def update(self) -> None:
        """Send the `outdated` buckets on the current streams."""
        self._send(self.outdated(), self.pack)

    def update_once(self, backward: int, numbers: Sequence[int], pack: Callable[[int], Tensor]) -> None:
        """Bring these buckets up to date, unless the backward with this number has done so."""
        due = [n for n in numbers if self.copies[n].checked_in != backward or not self._is_everywhere(n)]
        prints = self._fingerprints(self._worth_comparing(due))
        self._conclude(due, prints, self._matching({n: new for n, new in prints.items() if self._may_match(n)}))
        self._send([number for number in due if not self._is_everywhere(number)], pack)
        for number in due:
            self.copies[number].checked_in = backward

    def _send(self, numbers: Sequence[int], pack: Callable[[int], Tensor]) -> None:
        for number in numbers:
            fan_out([pack(number), *(self.copies[number].flats[replica] for replica in self._replicas)])
            self.mark_sent(number)

    def mark_sent(self, number: int) -> None:
        self.copies[number].holders |= self._replicas.keys()

    def hold_memory(self) -> None:
        """Keep to the masters' present memory, as a saved view does when the script assigns to ``.data``."""
        self._masters = [master.detach() if is_plain(master) else master for master in self._masters]

    def withdraw(self) -> None:
        """Have later calls make other copies."""
        if self._store:
            self._store.withdraw(self.copies)

    def _members(self, number: int) -> list[Tensor]:
        return [self._masters[position] for position in self.buckets[number].members]

    def _is_everywhere(self, number: int) -> bool:
        return self.copies[number].holders >= self._replicas.keys()

    def _may_be_unchanged(self, number: int) -> bool:
        return self._serves_tests or self.copies[number].changes % _PERIOD < _COMPARED_CALLS

    def _worth_comparing(self, numbers: Sequence[int]) -> list[int]:
        """Those of these buckets for which a fingerprint may save more than it costs."""
        if not (self._store and numbers) or set(self._replicas.values()) == {self.buckets[0].device}:
            return []
        numbers = [number for number in numbers if self.buckets[number].length]
        return numbers if self._serves_tests or sum(self.buckets[n].nbytes for n in numbers) >= _COMPARED_BYTES else []

    def _fingerprints(self, numbers: Collection[int]) -> dict[int, Tensor]:
        if self._store and self.copies:
            self._store.claim()
        return {number: self.copies[number].fingerprinter(self._members(number)) for number in sorted(numbers)}

    def _may_match(self, number: int) -> bool:
        copies = self.copies[number]
        return copies.fingerprint is not None and copies.version == self._first_version(number)

    def _matching(self, prints: Mapping[int, Tensor]) -> set[int]:
        """The buckets whose copies have these fingerprints. The host waits for the answer."""
        same = [(new == self.copies[n].fingerprint).all().to(self.buckets[0].device) for n, new in prints.items()]
        flags = torch.stack(same).tolist() if same else []
        return {number for number, flag in zip(prints, flags, strict=True) if flag}

    def _conclude(
        self, numbers: Sequence[int], prints: Mapping[int, Tensor], unchanged: Collection[int], counts: bool = False
    ) -> None:
        """Take the copies of these buckets for outdated, but the ``unchanged``. A forward ``counts`` the changes."""
        for number in numbers:
            copies = self.copies[number]
            if number not in unchanged:
                copies.holders, copies.fingerprint = set(), prints.get(number)
                copies.version = self._first_version(number)
            if counts:
                copies.changes = 0 if number in unchanged else copies.changes + 1

    def _first_version(self, number: int) -> int:
        first = self._masters[self.buckets[number].members[0]]
        return _torch.versions([first])[0] if self.buckets[number].trainable and not first.is_inference() else 0
