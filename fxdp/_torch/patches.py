"""Replacing attributes of torch or of the user's code for as long as someone needs that, and putting them back."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

INHERITED: Any = object()  # the original of an attribute that its owner does not have itself
Exchange = tuple[Any, str, Any, Any]  # the owner, the attribute's name, the original and its replacement


class SharedPatches:
    """Patches that are in place, for all threads, while they have a user. ``make`` lists them when the first comes."""

    def __init__(self, make: Callable[[], Iterable[Exchange]]) -> None:
        self._make, self._lock = make, threading.RLock()
        self._made: list[Exchange] = []
        self.users: set[Hashable] = set()

    def add(self, user: Hashable) -> None:
        with self._lock:
            for owner, name, original, replacement in () if self.users else self._make():
                self._made.append((owner, name, original, replacement))
                setattr(owner, name, replacement)
            self.users.add(user)

    def discard(self, user: Hashable) -> None:
        with self._lock:
            self.users.discard(user)
            while self._made and not self.users:
                owner, name, original, _ = self._made.pop()
                if original is INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)


class ThreadPatch(SharedPatches):
    """A patch of the function ``owner.name`` for the threads that have started it. The others get the original.

    Args:
        replacement: Is called with the original function, followed by the arguments.
        decorate: Is applied to the function that is put on ``owner``.
    """

    def __init__(self, owner: Any, name: str, replacement: Callable, decorate: Callable = lambda f: f) -> None:
        @decorate
        def patched(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() in self.users:
                return replacement(self.original, *args, **kwargs)
            return self.original(*args, **kwargs)

        def make() -> Iterator[Exchange]:
            self.original = getattr(owner, name)
            yield owner, name, self.original, patched

        super().__init__(make)

    def start(self) -> None:
        self.add(threading.get_ident())

    def stop(self) -> None:
        """End the patch for this thread. This does nothing if the thread has not started it."""
        self.discard(threading.get_ident())
