"""Holding Ctrl-C back. Python may raise it between any two lines, also while a stream or a hook is being restored."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred_interrupt() -> Iterator[None]:
    """The first Ctrl-C is raised once the block has ended, and a second one at once."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    presses: list[bool] = []

    def hold(*press: Any) -> None:
        if presses:
            raise KeyboardInterrupt
        presses.append(True)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if presses:
        raise KeyboardInterrupt
