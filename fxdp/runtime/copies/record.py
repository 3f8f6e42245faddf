"""Making copies of the user's tensors, and recording them so that backward sees later edits to the originals.

Every tensor that goes to the replicas passes through `copy_parts` or `record_weights`, and every result that comes back
passes through `join_parts`. Backward can therefore reach a copy only through a node that `join_parts` has seen, and
that node first brings the copies up to date.
"""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.concurrency.variables import Assigned
from fxdp.costs import CostModel
from fxdp.devices.streams import CallerStreams
from fxdp.runtime.conditions import Conditions
from fxdp.runtime.copies.later_edits import Copy, CopyTree, Cut, Original, is_rebound, overwrite, pass_on_edits, rebind
from fxdp.runtime.copies.refresh import Refresh, refresh_before
from fxdp.runtime.lazy.memory import Geometry
from fxdp.runtime.lazy.tensor import memory_of, plain, split_axis
from fxdp.runtime.weights.buckets import is_plain
from fxdp.runtime.weights.replica_weights import ReplicaWeights
from fxdp.runtime.weights.store import SeenBackwards

Parts = Sequence[Tensor]
# For a static tensor, it makes a function that gives that memory for as long as it belongs to the call.
Holder = Callable[[Tensor], Callable[[], Tensor | None]]


def copy_parts(source: Tensor, copy: Callable[[Tensor], Parts], cut: Cut | None = None) -> Parts:
    """Return ``copy(source)``: copies of the parts that ``cut`` gives, or else copies of the whole of ``source``."""
    copies = copy(source)
    if (run := current_run.get()) is not None and torch.is_grad_enabled():
        run.record.add(source, copies, cut)
    return copies


def join_parts(parts: Parts, join: Callable[[Parts], Tensor], cut: Cut | None) -> Tensor:
    """Return ``join(parts)``, a tensor for the user. ``cut`` finds the parts in it again, if it holds their values."""
    whole = join(parts)
    if (run := current_run.get()) is not None and any(part.requires_grad for part in parts):
        refresh_before(parts, [run.weights, run.record.later_edits], run.streams)
    if run is not None and cut and torch.is_grad_enabled():
        run.record.add(whole, parts, cut)
    return whole


def own_copy(tensor: Tensor) -> Tensor:
    """A copy of a result for the user, as one in static memory needs."""
    return join_parts([tensor], lambda parts: parts[0].clone(), lambda whole: [whole])


def record_weights(
    weights: ReplicaWeights,
    pairs: Callable[[], Iterable[tuple[Tensor, Parts]]],
    is_stored: bool = True,
    read: Set[int] | None = None,
) -> None:
    """Record copies of weights. ``pairs`` gives each weight with its copies.

    The store's copies are checked by the bucket, and only where backward is known to ``read`` one of its weights.
    """
    if (run := current_run.get()) is None:
        return
    if is_stored and (numbers := weights.buckets_of(read)):
        weights.hold_memory()
        run.weights.tasks.append(functools.partial(weights.refresh, numbers))
    for weight, copies in pairs() if torch.is_grad_enabled() and (run.record.is_opened or not is_stored) else ():
        run.record.add(weight, copies, None, is_stored)


def record_rebinding(given: Parts, weights: ReplicaWeights, copies: Sequence[Parts], seen: SeenBackwards) -> None:
    """After `record_weights`, have each replica's ``copies`` follow assignments to the ``given`` weights' ``.data``."""

    def follow() -> None:
        for position in itertools.compress(itertools.count(), map(is_rebound, given, weights.masters)):
            seen.has_rebinding = True
            for own in copies:
                rebind(own[position], given[position])

    if (run := current_run.get()) is not None:
        run.weights.tasks.append(follow)


def report_to(seen: SeenBackwards) -> None:
    """Have the current call's backward note in ``seen`` what it finds."""
    if (run := current_run.get()) is not None:
        run.record.seen = seen


def record_static_memory(tensors: Iterable[tuple[Tensor, bool]], holder: Holder) -> None:
    """Record tensors of a CUDA graph, each with whether backward reads it. Another call may reuse their memory."""
    if (run := current_run.get()) is not None and torch.is_grad_enabled():
        for tensor, is_saved in tensors:
            run.record.add_static(tensor, holder if is_saved else None)


class WeakTensor:
    """A weak reference to a tensor's memory, which may outlive the tensor, as that of a view does."""

    def __init__(self, tensor: Tensor, on_free: Callable | None = None) -> None:
        self._tensor, self._storage = weakref.ref(tensor), weakref.ref(tensor.untyped_storage(), on_free)
        self._dtype, self._geometry = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def now(self) -> Tensor | None:
        tensor, storage = self._tensor(), self._storage()
        if tensor is not None or storage is None:
            return tensor
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._geometry)


class _Entry(NamedTuple):
    """Some copies of one tensor.

    Attributes:
        source: ``None`` while it is a lazy tensor in shards.
        given: The tensor itself and its version, unless it is a weight in the store, which has a check of its own.
    """

    source: WeakTensor | None
    cut: Cut
    copies: Parts
    given: tuple[weakref.ref, int] | None


class CopyRecord:
    """The copies that one call of a net has made, in all its islands.

    Args:
        is_opened: Whether the call runs any plain Python, which may edit a tensor while the call is under way.

    Attributes:
        later_edits: Passes on, in backward, the edits that the script makes after the call has returned.
        seen: Is told if the script assigns to ``.data`` before backward.
    """

    def __init__(
        self, devices: Sequence[torch.device], costs: CostModel, is_opened: bool, is_pipeline: bool = False
    ) -> None:
        self._homes = devices if is_pipeline else devices[:1]
        self.is_opened, self.later_edits, self.devices, self._costs = is_opened, Refresh(), devices, costs
        self.seen = SeenBackwards()
        self._entries: dict[int, _Entry] = {}
        self._numbers = itertools.count()
        self._touched: list[Any] = []  # kept alive, with the memory that they had
        self._exposed: weakref.WeakSet = weakref.WeakSet()  # memory that was touched before any copy was made
        self._static: dict[int, Holder | None] = {}

    def touch(self, tensor: Any) -> None:
        """Note that the memory of ``tensor`` may be written without autograd seeing it."""
        if isinstance(tensor := plain(tensor), Tensor) and is_plain(tensor):
            if self._entries:
                self._touched.append((tensor, tensor.untyped_storage()))
            else:
                self._exposed.add(tensor.untyped_storage())

    def add(self, source: Tensor, copies: Parts, cut: Cut | None, is_stored: bool = False) -> None:
        """Remember ``copies`` until their source's memory is freed, after which nobody can edit it."""
        number, table, count = next(self._numbers), self._entries, len(copies)
        with _torch.without_torch_function():
            given = None if is_stored or source.is_inference() else (weakref.ref(source), *_torch.versions([source]))
        entry = _Entry(None, cut or (lambda whole: [whole] * count), copies, given)  # type: ignore[arg-type]
        if split_axis(source) is not None:
            self._add_once_gathered(number, source, entry)
        elif is_plain(source):
            if self._exposed and (storage := source.untyped_storage()) in self._exposed:
                self._touched.append((source, storage))
            table[number] = entry._replace(source=WeakTensor(source, lambda _: table.pop(number, None)))

    def _add_once_gathered(self, number: int, source: Any, entry: _Entry) -> None:
        """Keep a place in the order for a lazy tensor, which nobody can edit while it lies in shards."""
        table, geometry, memory = self._entries, Geometry.of(source), memory_of(source)
        table[number] = entry
        forget = weakref.finalize(memory, table.pop, number, None)

        def add(whole: Tensor) -> None:
            if forget.detach() and number in table:
                gathered = WeakTensor(whole.as_strided(*geometry), lambda _: table.pop(number, None))
                table[number] = table[number]._replace(source=gathered)

        memory.on_gather.append(add)

    def add_static(self, tensor: Tensor, holder: Holder | None) -> None:
        """Note memory that outlives its use. Backward reads it while ``holder`` gives it, and without one never."""
        storage = _torch.storage_id(tensor)
        self._static[storage] = holder or self._static.get(storage)

    def finish(self, before_write: Callable[[Tensor], None], reachable: Sequence[Any] | None = None) -> None:
        """End the call: copy again what its plain Python may have edited, and prepare `later_edits`.

        ``before_write`` is shown each copy that is written now. ``reachable``, if known, is all that the script has.
        """
        with _torch.without_torch_function():
            self._refill_touched(before_write)
            found = self._originals() if self.later_edits.is_scheduled else []
            self._entries.clear()  # the copies that are still alive are now those that backward has saved
            self._touched.clear()
            saved = [(t, version, own) for ref, version, own in found if (t := ref()) is not None and own.are_saved]
            if saved and reachable is not None:
                memory = {_memory_id(value) for value in reachable if isinstance(value, Tensor)}
                saved = [entry for entry in saved if _memory_id(entry[0]) in memory]
            at_home = (entry for entry in saved if entry[0].device in self._homes)  # one device copies the others too
            if originals := [Original(*entry, self._costs) for entry in at_home]:
                self.later_edits.tasks.append(functools.partial(pass_on_edits, originals, self.seen))

    def _refill_touched(self, before_write: Callable[[Tensor], None]) -> None:
        touched = {_torch.storage_id(tensor) for tensor, _ in self._touched}
        for original, cut, copies, _ in list(self._entries.values()) if touched else ():
            if original and (source := original.now()) is not None and _torch.storage_id(source) in touched:
                for part, copy in zip(cut(source.data), copies, strict=True):
                    if part.shape == copy.shape:
                        before_write(copy)
                        overwrite(copy, part)
                        touched.add(_torch.storage_id(copy))  # it may have been copied in turn

    def _originals(self) -> list[tuple[Callable[[], Tensor | None], int, CopyTree]]:
        """Each source that is no copy itself, with its version and all that was copied from it. None is kept alive."""
        by_source = defaultdict(list)
        for entry in list(self._entries.values()):
            if entry.given:
                by_source[id(entry.given[0]())].append(entry)
        copied = {id(copy) for entries in by_source.values() for entry in entries for copy in entry.copies}
        roots = [entry for source, entries in by_source.items() if source not in copied for entry in entries]
        return [(*entry.given, self._tree(entry, by_source)) for entry in roots]  # type: ignore[misc]

    def _tree(self, entry: _Entry, by_source: dict[int, list[_Entry]]) -> CopyTree:
        parts, source = [], entry.source.now() if entry.source else None
        for copy in entry.copies:
            further = [self._tree(own, by_source) for own in by_source.pop(id(copy), ())]
            if not is_plain(copy) or copy is source:
                parts.append(Copy(_nothing, further, _nothing))
            elif source is not None and _torch.storage_id(source) == _torch.storage_id(copy):
                parts.append(Copy(_nothing, further, weakref.ref(copy)))
            else:
                parts.append(Copy(self._if_saved(copy), further, _nothing))
        return CopyTree(entry.cut, parts)

    def _if_saved(self, copy: Tensor) -> Callable[[], Tensor | None]:
        if (storage := _torch.storage_id(copy)) not in self._static:
            return WeakTensor(copy).now
        return holder(copy) if (holder := self._static[storage]) else _nothing


def _nothing() -> None:
    return None


def _memory_id(tensor: Any) -> int | None:
    if split_axis(tensor) is not None:
        return id(memory_of(tensor))
    return _torch.storage_id(tensor) if is_plain(tensor := plain(tensor)) else None


class ProgramRun:
    """One run of a program, or of an operator that is spread by itself, within the call that ``record`` is of.

    Attributes:
        weights: Brings the buckets that this run has read up to date in backward.
    """

    def __init__(self, record: CopyRecord) -> None:
        self.record, self.weights = record, Refresh()

    @functools.cached_property
    def streams(self) -> CallerStreams:
        return CallerStreams(self.record.devices)


current_run: ContextVar[ProgramRun | None] = ContextVar("current_run", default=None)


def recording_into(run: ProgramRun | None) -> Assigned:
    """Record the block's copies in ``run``. A capture passes ``None``, since later captures reuse its memory."""
    return Assigned(current_run, run)


def run_recording_copies(
    run: Callable[[], Any], given: Sequence[Any], record: CopyRecord, conditions: Conditions
) -> Any:
    """Run a program, and follow later edits to the ``given`` tensors and to its results in ``record``.

    An island has a `ProgramRun` already, as the call that it is part of keeps the record.
    """
    if current_run.get() is not None or conditions.is_watched:
        return run()
    with recording_into(ProgramRun(record)):
        results = run()
    record.finish(lambda _: None, reachable=[*given, *results])
    return results
