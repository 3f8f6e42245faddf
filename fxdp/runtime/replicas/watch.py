"""Noticing which of many containers were edited, quickly when none was."""

import operator
from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain
from typing import Any

from fxdp.runtime import objects


class Watch:
    """Remembers the entries of some holders. They are compared by identity."""

    def __init__(self, holders: Iterable[Any]) -> None:
        self._holders = {id(holder): holder for holder in holders}
        self._seen = {key: objects.entries(holder) for key, holder in self._holders.items()}
        # These are compared without a line of Python per holder.
        quick = {key for key, holder in self._holders.items() if type(holder) in (dict, OrderedDict, list, set)}
        self._slow = self._holders.keys() - quick
        self._live: list[Any] = []
        self._old: list[Any] = []
        for key in quick:
            holder, seen = self._holders[key], self._seen[key]
            self._live += [holder, holder.values()] if isinstance(holder, dict) else [holder]
            self._old += [seen, seen.values()] if isinstance(holder, dict) else [seen.values()]

    def changed(self) -> list[Any]:
        is_same = list(map(len, self._live)) == list(map(len, self._old)) and all(
            map(operator.is_, chain.from_iterable(self._live), chain.from_iterable(self._old))
        )
        return [self._holders[key] for key in (self._slow if is_same else self._holders) if self._differs(key)]

    def _differs(self, key: int) -> bool:
        now, seen = objects.entries(self._holders[key]), self._seen[key]
        return list(now) != list(seen) or not all(map(operator.is_, now.values(), seen.values()))

    def before(self, holder: Any) -> dict[Any, Any]:
        return self._seen[id(holder)]

    def accept(self, holder: Any) -> None:
        seen = self._seen[id(holder)]
        seen.clear()
        seen.update(objects.entries(holder))
