"""Replacing one of torch's functions for a single thread, while every other thread still gets the original."""

import threading
from collections.abc import Callable
from typing import Any

_lock = threading.Lock()


class ThreadPatch:
    """A patch of the function ``owner.name``, which is in place only while some thread has started it.

    Args:
        replacement: Is called with the original function, followed by the arguments.
        decorate: Is applied to the function that is put on ``owner``.
    """

    def __init__(self, owner: Any, name: str, replacement: Callable, decorate: Callable = lambda f: f) -> None:
        self._owner, self._name = owner, name
        self._threads: set[int] = set()

        def patched(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() in self._threads:
                return replacement(self.original, *args, **kwargs)
            return self.original(*args, **kwargs)

        self._patched = decorate(patched)

    def start(self) -> None:
        with _lock:
            if not self._threads:
                self.original = getattr(self._owner, self._name)
                setattr(self._owner, self._name, self._patched)
            self._threads.add(threading.get_ident())

    def stop(self) -> None:
        """End the patch for this thread. This does nothing if the thread has not started it."""
        with _lock:
            if self._threads == {threading.get_ident()}:
                setattr(self._owner, self._name, self.original)
            self._threads.discard(threading.get_ident())
