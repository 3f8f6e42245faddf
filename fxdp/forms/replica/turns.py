"""How the replicas of one call take turns and meet."""

import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

_POLL_SECONDS = 0.01
_LONGEST_TURN_SECONDS = 30  # a replica that waits on a bare lock, or in a loop, does not look blocked


class Abandoned(Exception):
    """Another replica has failed or finished, so a meeting that this one waits for will not take place."""


class Turns:
    """Runs replicas that share a random generator one after another, so that a seed always gives the same run.

    Args:
        may_wait: Whether the model's own code may wait for another replica. Turns are then given up when it does.

    Attributes:
        are_given_up: Whether that has happened.
    """

    def __init__(self, generators: Sequence[Hashable], may_wait: bool = False) -> None:
        self.are_given_up, self._may_wait = False, may_wait
        self._running: dict[int, tuple[int, float]] = {}
        self._rivals = [[j for j in range(i) if generators[j] is own] for i, own in enumerate(generators)]
        self._posts: list[list[Any]] = [[] for _ in generators]
        self._done: set[int] = set()
        self._is_abandoned = False
        self._changed = threading.Condition()

    def _may_run(self, index: int) -> bool:
        met = len(self._posts[index])
        rivals = () if self.are_given_up else self._rivals[index]
        return all(rival in self._done or len(self._posts[rival]) > met for rival in rivals)

    def begin(self, index: int) -> None:
        with self._changed:
            while self._may_wait and not (self._is_abandoned or self._may_run(index)):
                self._changed.wait(_POLL_SECONDS)
                if any(_is_blocked(*self._running[rival]) for rival in self._running.keys() - self._done):
                    self.are_given_up = True
            self._wait(lambda: self._may_run(index))
            self._running[index] = threading.get_ident(), time.monotonic()

    def end(self, index: int) -> None:
        with self._changed:
            self._done.add(index)
            self._changed.notify_all()

    def abandon(self) -> None:
        """Have the replicas that wait for a turn or a meeting give up."""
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


def _is_blocked(thread: int, since: float) -> bool:
    """Whether a thread waits for another. Queues, barriers, events and semaphores all wait on a condition."""
    frame = sys._current_frames().get(thread)
    is_waiting = frame is not None and frame.f_code is threading.Condition.wait.__code__
    return is_waiting or time.monotonic() - since > _LONGEST_TURN_SECONDS
