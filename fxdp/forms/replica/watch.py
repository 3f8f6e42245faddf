"""Noticing which of many containers were edited, quickly when none was."""

import operator
from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain
from typing import Any

from fxdp.model import objects


class HolderWatch:
    """Remembers the entries of some holders. They are compared by identity."""

    def __init__(self, holders: Iterable[Any]) -> None:
        self._holders = {id(holder): holder for holder in holders}
        self._seen = {key: objects.entries(holder) for key, holder in self._holders.items()}
        self._index: _Index | None = None

    def changed(self) -> list[Any]:
        self._index = self._index or _Index(self._holders, self._seen)
        suspects = self._index.others if self._index.is_same() else self._holders
        return [self._holders[key] for key in suspects if self._differs(key)]

    def _differs(self, key: int) -> bool:
        now, seen = objects.entries(self._holders[key]), self._seen[key]
        return list(now) != list(seen) or not all(map(operator.is_, now.values(), seen.values()))

    def before(self, holder: Any) -> dict[Any, Any]:
        return self._seen[id(holder)]

    def accept(self, holder: Any) -> None:
        seen, now = self._seen[id(holder)], objects.entries(holder)
        if bool(seen) != bool(now):
            self._index = None
        seen.clear()
        seen.update(now)


class _Index:
    """Compares the plain containers without a line of Python for each. Most are a module's empty hook tables."""

    def __init__(self, holders: dict[int, Any], seen: dict[int, dict]) -> None:
        plain = {key for key, holder in holders.items() if type(holder) in (dict, OrderedDict, list, set)}
        self.others = holders.keys() - plain
        self._empty = [holders[key] for key in plain if not seen[key]]
        self._live: list[Any] = []
        self._old: list[Any] = []
        for holder, old in ((holders[key], seen[key]) for key in plain if seen[key]):
            self._live += [holder, holder.values()] if isinstance(holder, dict) else [holder]
            self._old += [old, old.values()] if isinstance(holder, dict) else [old.values()]

    def is_same(self) -> bool:
        if any(self._empty) or list(map(len, self._live)) != list(map(len, self._old)):
            return False
        return all(map(operator.is_, chain.from_iterable(self._live), chain.from_iterable(self._old)))
