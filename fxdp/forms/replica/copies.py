"""Keeping the clones in step with the user's model, and returning what they write to it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch, tree
from fxdp.devices.links import send
from fxdp.forms.replica.carried import CarriedState
from fxdp.forms.replica.clone import Clone, ClonePlan, shallow_copy
from fxdp.forms.replica.joining import StoredJoiner
from fxdp.forms.replica.lost_writes import BackwardHookWatch, TensorWatch, differs
from fxdp.forms.replica.merging import MergeAfterForward, written_keys
from fxdp.forms.replica.opaque_state import OpaqueState, OpaqueStateCall
from fxdp.forms.replica.shared_writes import SharedWrites
from fxdp.forms.replica.sharing import share_plain_objects
from fxdp.forms.replica.watch import HolderWatch
from fxdp.model import objects
from fxdp.model.references import References
from fxdp.runtime.copies.broadcast import broadcast
from fxdp.runtime.shards import Split
from fxdp.runtime.weights.buckets import is_plain


class ModelCopies:
    """Keeps the replicas' copies of a model.

    The first replica is the user's model itself, so its side effects happen where they would on one device.

    Args:
        like_stock: The replicas share the model's plain objects, as under ``nn.DataParallel``.
        copies_blanks: As in `share_plain_objects`.

    Attributes:
        has_new_settings: Whether the latest `update` found another number or flag in the model.
    """

    references: References

    def __init__(
        self, model: nn.Module, devices: Sequence[torch.device], like_stock: bool = False, copies_blanks: bool = True
    ) -> None:
        self._model, self._devices, self._like_stock, self._copies_blanks = model, devices, like_stock, copies_blanks
        self.has_new_settings = False
        self._records: dict[int, Any] = {}
        self._clones: list[Clone] = []
        self._masters: dict[int, Tensor] = {}
        self._carried, self._hook_watch = CarriedState(), BackwardHookWatch()
        self._growing: set[int] = set()  # the holders that forward writes, which must never pass for shared data
        self.last_sent: list[Tensor] = []
        self._last_copies = TensorWatch([])
        self._compared: set[int] = set()
        self._rebuild()

    def _rebuild(self) -> None:
        walked = self.references.leading_to(self._growing & self.references.objects.keys()) if self._growing else set()
        references = References(self._model, walked=walked)
        self._hook_tables, self._plain = [], {}
        self.has_host_tensors = any(tensor.device.type != self._devices[0].type for tensor in references.tensors())
        if self._like_stock:
            plain = share_plain_objects(references, self._devices[0], self._records, self._copies_blanks)
            self._plain = {id(holder): holder for holder in plain}
            self._records = {key: holder for key, holder in self._records.items() if key in self._plain}
        elif tables := references.backward_hooks():
            references.drop_backward_records(tables, self._devices[0])
            self._hook_tables = [table for table in tables if table in references]
        self.references, self._growing = references, self._growing & references.objects.keys()
        self._plan = ClonePlan(self.references, self._devices[0])
        self._watch = HolderWatch([*self._plan.holders, *self._plain.values()])
        self._opaque_state = OpaqueState(references, self._watch)
        self._scan(self._plan.holders)
        self._norms = [value for value in self.references.objects.values() if isinstance(value, _torch.BatchNorm)]
        self._clones = []
        self._namespaces = {id(vars(tensor)) for tensor in self._plan.tensors}
        self._lazy = [tensor for tensor in self.references.tensors() if nn.parameter.is_lazy(tensor)]
        self._carried.follow(self.references)

    def _scan(self, holders: Sequence[Any]) -> None:
        if not self._like_stock:  # there such state is shared
            self._opaque_state.scan(holders)

    def update(self) -> None:
        """Follow the edits made since the last call. Only a change of structure needs another walk."""
        changed = self._watch.changed()
        edits = [(holder, self._watch.before(holder), objects.entries(holder)) for holder in changed]
        self.has_new_settings = any(_settings(before) != _settings(now) for _, before, now in edits)
        for holder, before, now in edits:
            if _structure(before) != _structure(now) or (not before and id(holder) in self._namespaces):
                self._rebuild()
                return
            self._watch.accept(holder)
        if changed := [holder for holder in changed if holder in self.references]:
            for clone in self._clones:
                clone.invalidate([*changed, *(entry.holder for entry in self._opaque_state.arrays)])
            self._scan(changed)

    def lazy_names(self) -> list[str]:
        return [self.references.path(tensor) for tensor in self._lazy if nn.parameter.is_lazy(tensor)]

    @property
    def least_rows(self) -> int:
        """The fewest rows in a shard: BatchNorm refuses one value per channel, and any layer might get that."""
        return 2 if any(norm.training for norm in self._norms) else 1

    def replicate(self, split: Split) -> list[nn.Module]:
        others = split.devices[1:]
        self._clones += [Clone(self._plan, device) for device in others[len(self._clones) :]]
        clones, tensors = self._clones_for(split), self._plan.tensors
        self._masters = {}
        for clone, copies in zip(clones, _copy(tensors, others), strict=True):
            clone.refresh(copies)
            self._masters.update(zip(map(id, copies), tensors, strict=True))
            if clone is clones[-1]:
                self.last_sent, self._last_copies = copies, TensorWatch(copies)
        self._carried.lend(self.references, clones, split)
        return [self._model, *(clone.model for clone in clones)]

    def _clones_for(self, split: Split) -> list[Clone]:
        """The clones that get a shard. A short batch leaves the last ones idle."""
        return self._clones[: len(split.devices) - 1]

    def prepare_opaque_state(self, split: Split, warn: Callable[[str, str], None]) -> OpaqueStateCall:
        """Give each replica its own of what the clones alone cannot keep apart. Call it after `replicate`."""
        clones = self._clones_for(split)
        if clones:
            self._hook_watch.install(self.references, self._hook_tables, clones[-1], warn)
        return OpaqueStateCall(self._opaque_state, clones)

    def shared_writes(self, split: Split) -> SharedWrites | None:
        """What follows this call's writes to the plain objects that replicas share, if any. Call `replicate` first."""
        clones = self._clones_for(split)
        if not (self._like_stock and clones):
            return None
        hidden = (tensor for tensor in self._plan.tensors if not self.references.is_registered(tensor))
        tensors = [tensor for tensor in hidden if is_plain(tensor) and not tensor.requires_grad]
        return SharedWrites(list(self._plain.values()), tensors, clones, split) if self._plain or tensors else None

    def clone_all(self, detach: bool) -> list[Any]:
        """A new replica for every device. The first shares all but its modules with the model."""
        clones = [Clone(self._plan, device) for device in self._devices[1:]]
        with torch.set_grad_enabled(torch.is_grad_enabled() and not detach):
            tensors = _copy(self._plan.tensors, self._devices[1:])
        for clone, copies in zip(clones, tensors, strict=True):
            clone.refresh(copies)
            if pairs := [(holder, clone.of(holder)) for holder in self._plain.values() if holder in self.references]:
                clone.model.register_forward_hook(MergeAfterForward(pairs), always_call=True)
        return [shallow_copy(self._model, detach), *(clone.model for clone in clones)]

    def have_all_written(self, split: Split) -> bool:
        """After an error: whether the other replicas got as far as each of the first one's writes."""
        self._carried.take_back()
        for holder, keys in self._first_writes():
            now = objects.entries(holder)
            for clone in self._clones_for(split):
                theirs = objects.entries(clone.of(holder))
                written = written_keys(clone.watch.before(clone.of(holder)), theirs)
                for key in keys:
                    own = clone.key_of(key, now)
                    if own not in written or type(theirs.get(own)) is not type(now.get(key)):
                        return False
        return True

    def undo(self) -> list[str]:
        """Take back the first replica's writes, which are of one shard. Returns their keys."""
        self._carried.take_back()
        writes = self._first_writes()
        for holder, _ in writes:
            objects.fill(holder, self._watch.before(holder))
        return [self.references.entry_name(holder, key) for holder, keys in writes for key in keys]

    def _first_writes(self) -> list[tuple[Any, list]]:
        """The holders that the first replica wrote, with the keys. In the script's own, only tensors count."""
        found = []
        for holder in self._watch.changed():
            if id(holder) in self._plain:  # what is written to these stays, as under stock
                continue
            keys = written_keys(self._watch.before(holder), now := objects.entries(holder))
            if id(holder) not in self.references.outside or tree.tensors([now.get(key) for key in keys]):
                found.append((holder, keys))
        return found

    def diverged_tensors(self) -> list[str]:
        """Paths of the model's tensors that the last replica changed differently, other than BatchNorm's."""
        written = [(copy, self._masters[id(copy)]) for copy in self._last_copies.changed()]
        written = [(copy, master) for copy, master in written if id(master) not in self._compared]
        self._last_copies = TensorWatch([])
        if not written:
            return []
        self._compared.update(id(master) for _, master in written)  # comparing waits for the device
        statistics = {id(buffer) for norm in self._norms for buffer in norm.buffers()}
        return [self.references.path(m) for copy, m in written if id(m) not in statistics and differs(copy, m)]

    def master(self, tensor: Any) -> Any:
        """The model's own tensor, if ``tensor`` is a replica's copy of one."""
        return self._masters.get(id(tensor), tensor)

    def write_back(self, split: Split, dim: int, shared: SharedWrites | None) -> tuple[list[str], list[str], list[str]]:
        """Complete the first replica's writes: a per-sample tensor becomes that of the whole batch.

        Returns the names under which scalars were averaged, weights were made, and a batch reached each replica whole.
        """
        self._carried.settle()
        averaged, made, unsplit = [], [], []
        clones = self._clones_for(split)
        assigned = {(id(holder), key): values[1:] for holder, key, values in shared.finish()} if shared else {}
        for holder in self._watch.changed() if clones else ():
            before, now = self._watch.before(holder), objects.entries(holder)
            theirs = [objects.entries(clone.of(holder)) for clone in clones]
            is_plain_holder = id(holder) in self._plain
            is_own = id(holder) not in self.references.outside
            if is_own:
                self._growing.add(id(holder))
            for key, value in now.items():
                is_new = before.get(key) is not value and not objects.is_opaque(value)
                if (id(holder), key) in assigned if is_plain_holder else is_new:
                    keys = [key if self._like_stock else clone.key_of(key, now) for clone in clones]
                    others = assigned.get((id(holder), key)) or list(map(dict.get, theirs, keys))
                    joiner = StoredJoiner(split, dim, self.references, self._carried.axes(holder, key))
                    now[key] = joiner.join([value, *others], ())
                    if before.get(key) is None and self._has_new_weights(value):
                        made.append(str(key))
                    if joiner.has_averaged:
                        averaged.append(str(key))
                    if joiner.axes:
                        self._growing.add(id(holder))
                        if self._carried.learn(holder, key, before, now, joiner.axes, split.rows) and is_own:
                            unsplit.append(self.references.entry_name(holder, key))
            objects.fill(holder, now)
        if shared:
            self._records.update((id(holder), holder) for holder in shared.grown)
        elif self.references.outside:
            self._merge_notes(clones)
        return averaged, made, unsplit

    def _merge_notes(self, clones: Sequence[Clone]) -> None:
        for clone in clones:
            for copy in clone.watch.changed():
                if id(clone.original(copy)) in self.references.outside:
                    _merge_records(clone, copy)

    def _has_new_weights(self, value: Any) -> bool:
        weights = value.parameters() if isinstance(value, nn.Module) else [value]
        return any(isinstance(weight, nn.Parameter) and weight not in self.references for weight in weights)


def _copy(tensors: Sequence[Tensor], devices: Sequence[torch.device]) -> list[list[Tensor]]:
    """Copy tensors to each device. A stored activation goes alone, or every backward would enter its history."""
    together = map(iter, broadcast([tensor for tensor in tensors if tensor.is_leaf], dict(enumerate(devices, 1))))
    return [
        [next(leaves) if tensor.is_leaf else send(tensor, device, copy=True) for tensor in tensors]
        for device, leaves in zip(devices, together, strict=True)
    ]


def _structure(entries: dict[Any, Any]) -> dict[Any, int]:
    return {key: id(value) for key, value in entries.items() if not objects.is_opaque(value)}


def _settings(entries: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in entries.items() if type(value) in objects.ATOMS}


def _merge_records(clone: Clone, copy: Any) -> None:
    """Add what a replica's hook noted in its copy to the user's own list, set or dict."""
    holder, before = clone.original(copy), clone.watch.before(copy)
    for key, value in objects.entries(copy).items():
        if isinstance(holder, set):
            holder.add(clone.original(value))
        elif isinstance(holder, list) and key not in before and not tree.tensors(value):
            holder.append(clone.original(value))
        elif isinstance(holder, dict) and before.get(key) is not value:
            is_untouched = holder.get(clone.original(key)) is clone.original(before.get(key))
            if is_untouched and key != clone.device:  # that entry has been joined with the first device's
                holder[clone.original(key)] = value
