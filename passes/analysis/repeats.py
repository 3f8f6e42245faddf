"""Running each kind of call on fake tensors only once, so that like layers are analysed once.

With symbolic sizes, making a fake tensor takes nearly as long as running the operator. So a call that repeats an
earlier one gets that call's `Trace` under new names, and its results are made only if a new kind of call needs them.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.passes.analysis.facts import Op, Trace, Value
from fxdp.passes.analysis.recorder import Deferred, Recorder
from fxdp.runtime.modes import InMode


class FakeCall(NamedTuple):
    """A call on fake tensors.

    Attributes:
        kind: Equal for calls that do the same; ``None`` if that cannot be told.
        tensors: The tensors in its arguments, with their ``values`` before the call.
    """

    function: InMode
    arguments: tuple[Any, Any]
    kind: Hashable
    tensors: list[Any]
    values: list[Value]


class _Precedent(NamedTuple):
    """What the first call of a kind did.

    Attributes:
        result: What it returned, with a position in place of an argument, and a `Deferred` in place of a new tensor.
    """

    values: list[Value]
    ops: list[Op]
    result: Any
    makes_views: bool


class _Position(int):
    """Stands for a tensor among a call's arguments."""


class Repeats:
    """The calls of one `FakeRun`, by kind."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._precedents: dict[Hashable, _Precedent] = {}
        self._views: defaultdict[int, list[Deferred]] = defaultdict(list)  # by the storage of each of their inputs

    def call(self, function: InMode, args: Any, kwargs: Any) -> FakeCall:
        tensors: list[Any] = []
        kind = _torch.kind_of_arguments((args, kwargs), tensors, Deferred)
        values = list(map(self._recorder.describe, tensors))
        if kind is not None:
            keys, storages = [value.key for value in values], [value.storage for value in values]
            sharing = (tuple(map(own.index, own)) for own in (list(map(id, tensors)), keys, storages))
            kind = function.function, function.mode, kind, *sharing
        return FakeCall(function, (args, kwargs), kind, tensors, values)

    def recall(self, call: FakeCall) -> tuple[Any, list[Op]] | None:
        """The result and the operators of ``call``, if one of its kind has run."""
        if (precedent := self._precedents.get(call.kind)) is None:
            return None
        rename = _Renaming(zip(precedent.values, call.values, strict=True), self._recorder.new_name)
        new: list[Deferred] = []

        def stand_in(leaf: Any) -> Any:
            if type(leaf) is _Position:
                return call.tensors[leaf]
            new.append(own := Deferred(rename(leaf.value), leaf.kind, leaf.layout))
            own.make = functools.partial(self._make_views, call, new) if precedent.makes_views else None
            return own

        result = _map_tensors(stand_in, precedent.result, (_Position, Deferred))
        for value in call.values if precedent.makes_views else ():
            self._views[value.storage] += new
        return result, [replace(op, args=rename(op.args), results=rename(op.results)) for op in precedent.ops]

    def remember(self, call: FakeCall, result: Any, trace: Trace) -> None:
        """Keep what ``call`` has just done, unless it has read data or changed the metadata of its arguments."""
        if call.kind is None or _torch.kind_of_arguments(result, []) is None or any(op.reads_data for op in trace.ops):
            return
        if trace.reshaped or call.kind != self.call(call.function, *call.arguments).kind:
            return
        positions = {id(_fake_of(tensor)): position for position, tensor in enumerate(call.tensors)}
        new: list[Deferred] = []

        def stand_in(fake: Tensor) -> Any:
            if id(fake) in positions:
                return _Position(positions[id(fake)])
            new.append(Deferred(self._recorder.describe(fake), _torch.kind_of_fake(fake), _torch.blank_layout(fake)))
            return new[-1]

        result = _map_tensors(stand_in, result, Tensor)
        storages = [own.value.storage for own in new]
        makes_views = not {value.storage for value in call.values}.isdisjoint(storages)
        are_blanks = len(set(storages)) == len(new) and all(own.layout for own in new)
        are_distinct = len({own.value.key for own in new}) == len(new)
        if are_distinct and (makes_views or are_blanks):
            self._precedents[call.kind] = _Precedent(call.values, trace.ops, result, makes_views)

    def made(self, item: Any) -> Any:
        """``item`` with real fake tensors, for a call that may change them. So their views are made first."""

        def make(tensor: Any) -> Tensor:
            for view in self._views.pop(self._recorder.describe(tensor).storage, ()):
                self._make(view)
            return self._make(tensor)

        return _map_tensors(make, item, (Tensor, Deferred))

    def _make(self, tensor: Any) -> Tensor:
        if isinstance(tensor, Deferred) and tensor.fake is None:
            if tensor.make:
                tensor.make()
            else:
                self._recorder.adopt(tensor, tensor.layout.make())
        return _fake_of(tensor)

    def _make_views(self, call: FakeCall, views: list[Deferred]) -> None:
        args, kwargs = _map_tensors(self._make, call.arguments, (Tensor, Deferred))
        with self._recorder:
            result = call.function(*args, **kwargs)
        self._recorder.take()
        given = {id(_fake_of(tensor)) for tensor in call.tensors}
        fakes = [leaf for leaf in _torch.tree_flatten(result)[0] if isinstance(leaf, Tensor) and id(leaf) not in given]
        for view, fake in zip(views, fakes, strict=True):
            self._recorder.adopt(view, fake)


class _Renaming:
    """Gives a precedent's values the keys and storages of another call. Those that it made itself get new ones."""

    def __init__(self, pairs: Iterable[tuple[Value, Value]], new_name: Callable[[], int]) -> None:
        self._keys, self._storages = defaultdict[int, int](new_name), defaultdict[int, int](new_name)
        for old, new in pairs:
            self._keys[old.key], self._storages[old.storage] = new.key, new.storage

    def __call__(self, item: Any) -> Any:
        if type(item) is Value:
            return item.renamed(self._keys[item.key], self._storages[item.storage])
        if type(item) is dict:
            return {name: self(part) for name, part in item.items()}
        return list(map(self, item)) if type(item) is list else item


def _fake_of(tensor: Any) -> Any:
    return tensor.fake if isinstance(tensor, Deferred) else tensor


def _map_tensors(function: Callable, item: Any, kinds: Any) -> Any:
    if isinstance(item, kinds):
        return function(item)
    if not isinstance(item, (list, tuple, dict)) or isinstance(item, torch.Size):
        return item
    leaves, structure = _torch.tree_flatten(item)
    return _torch.tree_unflatten([function(leaf) if isinstance(leaf, kinds) else leaf for leaf in leaves], structure)
