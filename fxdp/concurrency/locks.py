"""A lock that a forked process can take, whichever thread held it at the fork."""

import os
import threading
import weakref


class ForkSafeLock:
    """A lock for ``with lock.current:``. That is a plain ``RLock``, which Ctrl-C cannot catch half taken."""

    def __init__(self) -> None:
        self.current = threading.RLock()
        _LOCKS.add(self)


_LOCKS: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()

# Programs borrow their devices' random generators, CUDA graphs are captured one by one, and torch 2.11 sets and
# restores a global around each of Dynamo's calls, which the user's torch.compile reads.
ONE_GRAPH_AT_A_TIME = ForkSafeLock()


def _replace_orphans() -> None:
    for lock in _LOCKS:
        if lock.current.acquire(blocking=False):  # free, or held by the thread that forked
            lock.current.release()
        else:
            lock.current = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_orphans)
