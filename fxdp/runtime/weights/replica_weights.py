"""The one interface for weights and gradients: these weights on that replica, and those gradients back.

A forward asks which buckets are `outdated`, has them sent, and reads the weights with `on`. No flag on the host shows
an edit through ``.data`` or by a fused optimizer, so only a bucket's fingerprint can say that it is unchanged.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence, Set

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.costs import cost_model
from fxdp.devices.collectives import fan_in, fan_out
from fxdp.devices.links import send
from fxdp.runtime.profiling import profiled
from fxdp.runtime.weights.buckets import Bucket, is_plain, plan_buckets
from fxdp.runtime.weights.store import BucketCopies, WeightStore

Gradients = Mapping[int, Mapping[int, Tensor]]  # by replica, then by the weight's position


class ReplicaWeights:
    """The weights of one stage in buckets, with their copies on the other replicas. It works on the current streams.

    Args:
        replicas: The devices of the other replicas, by index.
        store: Where the copies stay between calls; ``None`` for fresh ones.
        casts: For each weight, a smaller type in which it may travel, if any.
    """

    def __init__(
        self,
        masters: Sequence[Tensor],
        replicas: Mapping[int, torch.device],
        store: WeightStore | None,
        casts: Sequence[torch.dtype | None] = (),
    ) -> None:
        self.masters, self._replicas, self._store = masters, replicas, store
        self._homes = [master.device for master in masters]
        self.costs = costs = store.costs if store else cost_model(masters[0].device)
        total = sum(master.numel() * master.element_size() for master in masters)
        limit = min(max(total // costs.buckets_per_stage, costs.smallest_bucket_bytes), costs.largest_bucket_bytes)
        # Under autocast, backward reads only the norms' vectors, and so need not check the buckets of the matrices.
        is_large = total >= costs.large_stage_bytes
        self.buckets = plan_buckets(masters, limit, is_large, casts if is_large else ())
        self._pending_checks: dict[int, Tensor] = {}
        if store and replicas:
            store.claim()
        self.copies = [self._copies_of(bucket) for bucket in self.buckets] if replicas else []

    def _copies_of(self, bucket: Bucket) -> BucketCopies:
        copies = self._store.copies_of(self._members(bucket), bucket.cast) if self._store else BucketCopies()
        for replica in self._replicas.keys() - copies.flats.keys():
            with torch.inference_mode(False):
                copies.flats[replica] = bucket.allocate(self._replicas[replica])
        return copies

    # --- Weights out ---

    def on(self, replica: int) -> list[Tensor]:
        """The weights that a replica reads. One that fits no bucket, such as a sparse one, is copied now."""
        if replica == 0:
            return list(self.masters)
        views: dict[int, Tensor] = {}
        for bucket, copies in zip(self.buckets, self.copies, strict=True):
            views.update(zip(bucket.members, bucket.views(copies.flats[replica]), strict=True))
        device = self._replicas[replica]
        return [views[i] if i in views else send(master, device, copy=True) for i, master in enumerate(self.masters)]

    def send(self, numbers: Sequence[int]) -> None:
        """Copy the buckets with these numbers to the other replicas."""
        if numbers:
            with profiled("send_weights"):
                self._send_on_current_streams(numbers)

    def _send_on_current_streams(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            fan_out([self.pack(number), *(self.copies[number].flats[replica] for replica in self._replicas)])
            self.mark_sent(number)

    def mark_sent(self, number: int) -> None:
        self.copies[number].holders |= self._replicas.keys()

    def pack(self, number: int, into: Tensor | None = None) -> Tensor:
        """One bucket of the masters in a flat buffer, by default a fresh one."""
        bucket = self.buckets[number]
        packed = bucket.allocate(bucket.device) if into is None else into
        with torch.no_grad():
            _torch.copy_all(bucket.views(packed), self._members(bucket))
        return packed

    # --- Gradients back ---

    def sum_gradients(self, grads: Gradients) -> dict[int, Tensor]:
        """Sum each weight's gradients on its own device, in a fixed order. The sums can be differentiated."""
        totals: dict[int, Tensor] = {}
        alike: dict[tuple, dict[int, list[Tensor]]] = defaultdict(dict)  # by their replicas, and the weight's device
        with profiled("sum_gradients"):
            for position in sorted(set[int]().union(*grads.values())):
                home = self._homes[position]
                found = {replica: own[position] for replica, own in grads.items() if position in own}
                if not all(is_plain(grad) and not _torch.is_batched(grad) for grad in found.values()):
                    totals[position] = functools.reduce(torch.add, (send(grad, home) for grad in found.values()))
                else:
                    alike[tuple(found), home][position] = list(found.values())
            for (_, home), parts in alike.items():
                totals |= self._sum_in_buckets(parts, home)
        return totals

    def _sum_in_buckets(self, parts: Mapping[int, list[Tensor]], home: torch.device) -> dict[int, Tensor]:
        positions, totals = list(parts), dict[int, Tensor]()
        for bucket in plan_buckets([grads[0] for grads in parts.values()], self.costs.gradient_bucket_bytes):
            members = [positions[member] for member in bucket.members]
            by_replica = list(zip(*(parts[position] for position in members), strict=True))
            total = fan_in([_torch.flatten_tensors(grads) for grads in by_replica], home)
            totals.update(zip(members, _torch.unflatten_tensors(total, by_replica[0]), strict=True))
        return totals

    def for_gradients_alone(self) -> "ReplicaWeights":
        """A twin that can only sum gradients. It holds no tensor, so an autograd node may keep it for long."""
        twin = copy.copy(self)
        twin.masters, twin.copies, twin._store = [], [], None
        return twin

    # --- Which buckets to send ---

    def outdated(self, waits: bool = True) -> list[int]:
        """The numbers of the buckets that a forward must send.

        Unless it ``waits`` for the fingerprints, it assumes that the buckets which were unchanged last time are
        unchanged again. The caller must then call `finish_checks` before it trusts its results.
        """
        numbers, costs = range(len(self.copies)), self.costs
        is_due = [copies.changes % costs.comparison_period < costs.compared_calls for copies in self.copies]
        compared = self._worth_comparing([n for n in numbers if is_due[n]])
        for_backward = self._worth_comparing([n for n in numbers if self.copies[n].checked_in is not None])
        prints = self._fingerprints({*compared, *for_backward})
        candidates = {number: prints[number] for number in compared if self._may_match(number)}
        # Old indices with a new batch could fail on the device, so integers are sent or waited for.
        floats = {number: new for number, new in candidates.items() if self.buckets[number].dtype.is_floating_point}
        waits |= sum(self.buckets[n].nbytes for n in candidates.keys() - floats) > costs.smallest_bucket_bytes
        self._pending_checks = {} if waits or any(self.copies[number].changes for number in floats) else floats
        unchanged = self._pending_checks.keys() or self._matching(candidates)
        self._invalidate([number for number in numbers if number not in unchanged], prints)
        for number, copies in enumerate(self.copies):
            copies.changes = 0 if number in unchanged else copies.changes + 1
        return [number for number in numbers if not self._is_everywhere(number)]

    def finish_checks(self) -> list[int]:
        """The buckets that `outdated` wrongly assumed to be unchanged. The host waits for the answer."""
        prints, self._pending_checks = self._pending_checks, {}
        changed = sorted(prints.keys() - self._matching(prints))
        self._invalidate(changed, prints)
        for number in changed:
            self.copies[number].changes += 1
        return changed

    def refresh(self, numbers: Sequence[int]) -> None:
        """In backward, bring these buckets up to date, since one device's backward reads the weights as they are now.

        The script may have edited them through ``.data``, or another call may have filled the copies with other values.
        """
        backward = _torch.backward_id()
        if self._store:
            self._store.backwards.has_any = True
        due = [n for n in numbers if self.copies[n].checked_in != backward or not self._is_everywhere(n)]
        prints = self._fingerprints(self._worth_comparing(due))
        unchanged = self._matching({number: new for number, new in prints.items() if self._may_match(number)})
        self._invalidate([number for number in due if number not in unchanged], prints)
        self._send_on_current_streams([number for number in due if not self._is_everywhere(number)])
        for number in due:
            self.copies[number].checked_in = backward
        if self._store and torch.is_grad_enabled():  # under create_graph, new nodes go on reading the copies
            self._store.remove(self.copies)

    def buckets_of(self, positions: Set[int] | None) -> list[int]:
        """The numbers of the copied buckets that hold any of these weights, or of all such buckets."""
        numbers = range(len(self.copies))
        return [n for n in numbers if positions is None or not positions.isdisjoint(self.buckets[n].members)]

    def hold_memory(self) -> None:
        """Keep reading the masters' present memory, as a saved view does when the script assigns to ``.data``."""
        self.masters = [master.detach() if is_plain(master) else master for master in self.masters]

    def _members(self, bucket: Bucket) -> list[Tensor]:
        return [self.masters[position] for position in bucket.members]

    def _is_everywhere(self, number: int) -> bool:
        return self.copies[number].holders >= self._replicas.keys()

    def _worth_comparing(self, numbers: Sequence[int]) -> list[int]:
        """Those of these buckets for which a fingerprint may save more time than it costs."""
        if not (self._store and numbers):
            return []
        if self.costs.compared_bytes and set(self._replicas.values()) == {self.buckets[0].device}:
            return []  # a copy within one device is as fast as a fingerprint
        numbers = [number for number in numbers if self.buckets[number].length]
        return numbers if sum(self.buckets[number].nbytes for number in numbers) >= self.costs.compared_bytes else []

    def _fingerprints(self, numbers: Collection[int]) -> dict[int, Tensor]:
        if self._store and self.copies:
            self._store.claim()
        return {n: self.copies[n].fingerprinter(self._members(self.buckets[n])) for n in sorted(numbers)}

    def _may_match(self, number: int) -> bool:
        copies = self.copies[number]
        return copies.fingerprint is not None and copies.version == self._first_version(number)

    def _matching(self, prints: Mapping[int, Tensor]) -> set[int]:
        """The buckets whose copies have these fingerprints. The host waits for the answer."""
        same = [(new == self.copies[n].fingerprint).all().to(self.buckets[0].device) for n, new in prints.items()]
        flags = torch.stack(same).tolist() if same else []
        return {number for number, flag in zip(prints, flags, strict=True) if flag}

    def _invalidate(self, numbers: Sequence[int], prints: Mapping[int, Tensor]) -> None:
        """Mark these buckets as outdated on every replica. ``prints`` describes what will be sent, where known."""
        for number in numbers:
            copies = self.copies[number]
            copies.holders, copies.fingerprint, copies.version = set(), prints.get(number), self._first_version(number)

    def _first_version(self, number: int) -> int:
        first = self.masters[self.buckets[number].members[0]]
        return _torch.versions([first])[0] if self.buckets[number].trainable and not first.is_inference() else 0
