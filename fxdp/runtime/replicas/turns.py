"""How the replicas of one call take turns and meet."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any


class Abandoned(Exception):
    """Another replica has failed or finished, so a meeting that this one waits for will not take place."""


class Turns:
    """Replicas that share a random generator run one after another, so that a seed always gives the same run."""

    def __init__(self, generators: Sequence[Hashable]) -> None:
        self._rivals = [[j for j in range(i) if generators[j] is own] for i, own in enumerate(generators)]
        self._posts: list[list[Any]] = [[] for _ in generators]
        self._done: set[int] = set()
        self._is_abandoned = False
        self._changed = threading.Condition()

    def _may_run(self, index: int) -> bool:
        met = len(self._posts[index])
        return all(rival in self._done or len(self._posts[rival]) > met for rival in self._rivals[index])

    def begin(self, index: int) -> None:
        with self._changed:
            self._wait(lambda: self._may_run(index))

    def end(self, index: int) -> None:
        with self._changed:
            self._done.add(index)
            self._changed.notify_all()

    def abandon(self) -> None:
        """Replicas that wait for a turn or a meeting give up."""
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()

    def _wait(self, is_ready: Callable[[], Any]) -> None:
        self._changed.wait_for(lambda: self._is_abandoned or is_ready())
        if self._is_abandoned:
            raise Abandoned

    def meet(self, index: int, value: Any) -> list[Any]:
        """Every replica's ``value`` for this meeting, once all have come."""
        with self._changed:
            self._posts[index].append(value)
            met = len(self._posts[index])
            self._changed.notify_all()

            def absent() -> set[int]:
                return {other for other, posts in enumerate(self._posts) if len(posts) < met}

            self._wait(lambda: absent() & self._done or (not absent() and self._may_run(index)))
            if absent():
                raise Abandoned
            return [posts[met - 1] for posts in self._posts]
