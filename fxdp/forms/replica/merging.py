"""Repeating on an object what a replica did to its copy of that object."""

import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from fxdp import tree
from fxdp.concurrency.locks import ForkSafeLock
from fxdp.model import objects
from fxdp.model.objects import ABSENT

Entries = dict[Any, Any]

_MERGING = ForkSafeLock()


def written_keys(before: Entries, now: Entries) -> list[Any]:
    return [key for key in before | now if before.get(key, ABSENT) is not now.get(key, ABSENT)]


def assigned_keys(holder: Any, before: Entries, now: Entries) -> list[Any]:
    """The keys that were assigned or deleted. Items that were added to a collection have none."""
    is_collection = isinstance(holder, (set, deque)) or (isinstance(holder, list) and len(before) != len(now))
    return [] if is_collection else written_keys(before, now)


def merge(holder: Any, before: Entries, now: Entries, original: Callable[[Any], Any]) -> None:
    """Change ``holder`` as its copy changed from ``before`` to ``now``. ``original`` maps copies back."""
    if isinstance(holder, set):
        old_items, new_items = (set(map(original, entries.values())) for entries in (before, now))
        holder.difference_update(old_items - new_items)
        holder.update(new_items - old_items)
    elif keys := assigned_keys(holder, before, now):
        current = objects.entries(holder)
        for key in keys if not isinstance(holder, list) else current.keys() & keys:
            old, new, others = before.get(key, ABSENT), now.get(key, ABSENT), current.get(original(key), ABSENT)
            if all(type(number) in (int, float) for number in (old, new, others)) and others != old:
                new += others - old  # both have counted on from the same number
            objects.put(holder, original(key), original(new))
    elif isinstance(holder, (list, deque)):
        holder.extend(map(original, _appended(list(before.values()), list(now.values()))))


def _appended(old: list[Any], new: list[Any]) -> list[Any]:
    """What follows the longest end of ``old`` that ``new`` starts with: a bounded queue drops its oldest items."""
    for kept in range(min(len(old), len(new)), 0, -1):
        if all(map(operator.is_, old[-kept:], new)):
            return new[kept:]
    return new if len(new) >= len(old) else []


class MergeAfterForward:
    """A forward hook for a replica that fxdp hands out, and so does not run itself."""

    def __init__(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        self._copies = [(holder, copy, objects.entries(copy)) for holder, copy in pairs]

    def __call__(self, *hook_arguments: Any) -> None:
        with _MERGING.current:
            for holder, copy, before in self._copies:
                now = objects.entries(copy)
                # The first replica may still be reading its own tensor in that place.
                replaced = (key for key in assigned_keys(holder, before, now) if key in before)
                kept = {key: before[key] for key in replaced if _has_device_tensors((before[key], now.get(key)))}
                if written_keys(before, now | kept):
                    merge(holder, before, now | kept, lambda value: value)
                before.clear()
                before.update(now)


def _has_device_tensors(value: Any) -> bool:
    return any(not tensor.is_cpu for tensor in tree.tensors(value))
