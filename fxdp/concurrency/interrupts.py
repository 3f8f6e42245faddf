"""Holding Ctrl-C back. Python may raise it anywhere, also while a stream or a setting is being restored."""

import _thread
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

LONGEST_WAIT_SECONDS = 2


@contextmanager
def deferred_interrupt() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends, unless that takes long or it is pressed again."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    is_held = False

    def press_again() -> None:
        time.sleep(LONGEST_WAIT_SECONDS)
        if is_held:
            _thread.interrupt_main()

    def hold(*press: Any) -> None:
        nonlocal is_held
        is_held = not is_held
        if not is_held:
            raise KeyboardInterrupt
        _thread.start_new_thread(press_again, ())  # `threading` takes locks that the interrupted code may hold

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if is_held:
            is_held = False
            raise KeyboardInterrupt
