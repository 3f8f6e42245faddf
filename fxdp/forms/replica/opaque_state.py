"""State that `References` does not enter: NumPy arrays, thread-local objects and large containers."""

import copy
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fxdp.forms.replica.clone import Clone
from fxdp.forms.replica.watch import HolderWatch
from fxdp.model import objects
from fxdp.model.objects import Entry
from fxdp.model.references import References
from fxdp.tree import is_a

_MOST_ARRAYS = 32  # more, or longer ones than a container may be, are data that all replicas share


class OpaqueState:
    """Finds where the model holds such state. The script's own arrays and containers are meant to be shared."""

    def __init__(self, references: References, watch: HolderWatch) -> None:
        self._references, self._watch = references, watch
        self._found: list[Entry] = []
        self.arrays: list[Entry] = []
        self.locals: list[threading.local] = []
        self.containers: list[Entry] = []

    def scan(self, holders: Sequence[Any]) -> None:
        """Look at holders that are new or have changed, as the watch last saw them."""
        references, scanned = self._references, set(map(id, holders))
        array = getattr(sys.modules.get("numpy"), "ndarray", ())
        kinds: Any = (array, threading.local, *objects.CONTAINERS)
        self._found = [entry for entry in self._found if id(entry.holder) not in scanned] + [
            Entry(holder, key, value)
            for holder in holders
            if type(holder) is not OrderedDict or holder  # most are empty hook tables
            for key, value in self._watch.before(holder).items()
            if is_a(value, kinds) and value not in references
        ]
        self.locals = [entry.value for entry in self._found if is_a(entry.value, threading.local)]
        own = [entry for entry in self._found if id(entry.holder) not in references.outside]
        self.containers = [entry for entry in own if is_a(entry.value, objects.CONTAINERS)]
        arrays = (entry for entry in own if is_a(entry.value, array) and type(entry.holder) in (dict, list))
        self.arrays = [entry for entry in arrays if entry.value.size <= objects.LARGEST_CONTAINER][:_MOST_ARRAYS]

    def names(self, entries: Iterable[Entry]) -> list[str]:
        return [self._references.entry_name(holder, key) for holder, key, _ in entries]


class OpaqueStateCall:
    """One call's use of that state. It is made in the caller's thread."""

    def __init__(self, state: OpaqueState, clones: Sequence[Clone]) -> None:
        self._state = state
        self._lengths = [objects.size_of(entry.value) for entry in state.containers]
        self._callers = [vars(local) for local in state.locals]
        self._given = [self._callers, *([_apart(values) for values in self._callers] for _ in clones)]
        self._replicas: dict[int, list[dict]] = {}
        self._arrays: list[tuple[Entry, Any]] = []
        distinct = {id(entry.value): entry.value for entry in state.arrays}  # aliases stay aliases
        for clone in clones:
            copies = {key: copy.copy(array) for key, array in distinct.items()}
            for entry in state.arrays:
                array = copies[id(entry.value)]
                clone.put(entry.holder, entry.key, array)
                self._arrays.append((entry, array))

    def enter(self, index: int) -> None:
        """Give the thread of a replica the caller's thread-local values."""
        self._replicas[index] = [vars(local) for local in self._state.locals]
        for own, given in zip(self._replicas[index], self._given[index], strict=True):
            own.clear()
            own.update(given)

    def return_locals(self, join: Callable[[list[Any]], Any]) -> None:
        for number, callers in enumerate(self._callers):
            first, *others = (self._replicas[index][number] for index in sorted(self._replicas))
            written = {key: value for key, value in first.items() if callers.get(key) is not value}
            joined = {key: join([value, *(own.get(key) for own in others)]) for key, value in written.items()}
            objects.fill(callers, first | joined)

    def diverged_arrays(self) -> list[str]:
        return self._state.names(entry for entry, array in self._arrays if array.tobytes() != entry.value.tobytes())

    def resized_containers(self) -> list[str]:
        lengths = zip(self._state.containers, self._lengths, strict=True)
        return self._state.names(entry for entry, length in lengths if objects.size_of(entry.value) != length)


def _apart(values: dict[str, Any]) -> dict[str, Any]:
    """Copy the containers among a thread's local values, which it expects to have to itself."""
    return {key: copy.copy(value) if type(value) in objects.CONTAINERS else value for key, value in values.items()}
