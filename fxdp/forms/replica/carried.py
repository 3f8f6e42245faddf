"""Per-sample tensors that a model keeps from one call to the next, such as a recurrent state."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxdp import tree
from fxdp.forms.replica.clone import Clone
from fxdp.model import objects
from fxdp.model.references import References
from fxdp.runtime.shards import Split, has_rows

Axes = dict[tree.Path, int]

# A gathered tensor notes its key and batch axis, so that another net knows it too, also in a copy of the model.
_MARK = "_fxdp_stored_as"
_LENDERS = (dict, list)


class CarriedState:
    """Lends the replicas their shards of what an earlier call gathered into an attribute."""

    def __init__(self) -> None:
        # By the id of the holder and the key, which still fit after the user has detached or reset the tensors.
        self._axes: dict[tuple[int, Any], Axes] = {}
        self._lent: list[tuple[Any, Any, Any, Any]] = []

    def follow(self, references: References) -> None:
        """Forget the holders that are gone, and learn from what other nets have stored."""
        self._axes = {place: axes for place, axes in self._axes.items() if place[0] in references.objects}
        keys = {mark[0] for tensor in references.tensors() if (mark := vars(tensor).get(_MARK))}
        for holder in [value for value in references.objects.values() if type(value) in _LENDERS] if keys else ():
            for key in keys.intersection(holder if type(holder) is dict else range(len(holder))):
                for path, leaf in tree.leaves(holder[key]):
                    if isinstance(leaf, Tensor) and (mark := vars(leaf).get(_MARK)) and mark[0] == key:
                        self._axes.setdefault((id(holder), key), {}).setdefault(path, mark[1])

    def axes(self, holder: Any, key: Any) -> Axes:
        return dict(self._axes.get((id(holder), key), {}))

    def learn(self, holder: Any, key: Any, before: dict, now: dict, axes: Axes, rows: int) -> bool:
        """Note that ``now[key]`` was gathered. Returns whether it replaces a batch that each replica got whole."""
        old = {path: leaf for path, leaf in tree.leaves(before.get(key)) if isinstance(leaf, Tensor)}
        # An item that is appended or moved up is a record, not a state.
        is_state = isinstance(key, str) or (
            type(key) is int and key in before and not (old and any(before[key] is item for item in now.values()))
        )
        if not is_state or type(holder) not in _LENDERS:
            return False
        known, self._axes[id(holder), key] = self.axes(holder, key), axes
        for path, leaf in tree.leaves(now[key]):
            if path in axes and has_rows(leaf, axes[path], rows):
                vars(leaf)[_MARK] = key, axes[path]
        return any(has_rows(old.get(path), axes[path], rows) for path in axes.keys() - known.keys())

    def lend(self, references: References, clones: Sequence[Clone], split: Split) -> None:
        for (owner, key), axes in self._axes.items() if clones else ():
            holder = references.objects[owner]
            whole = objects.entries(holder).get(key) if type(holder) in _LENDERS else None  # ids are reused
            shards = {
                id(leaf): split.scatter(leaf, axes[path])
                for path, leaf in tree.leaves(whole)
                if path in axes and has_rows(leaf, axes[path], split.rows)
            }
            for index, target in enumerate([holder, *(clone.of(holder) for clone in clones)]) if shards else ():
                parts = {key: parts[index] for key, parts in shards.items()}
                part = tree.map_leaves(lambda leaf: parts.get(id(leaf), leaf), whole)  # noqa: B023
                self._lent.append((target, key, part, target[key]))
                target[key] = part

    def take_back(self) -> None:
        """Put the whole state where a replica has left its shard in place."""
        for target, key, part, whole in self._lent:
            if objects.entries(target).get(key) is part:
                target[key] = whole
        self.settle()

    def settle(self) -> None:
        self._lent = []
