"""A worker thread that Ctrl-C can stop. A ``ThreadPoolExecutor`` would run on, and keep the process from exiting."""

import ctypes
import queue
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

_GRACE_SECONDS = 2

# Delivers a job's result and error. A ``Future`` would keep the error, whose traceback keeps the future: a cycle that
# holds the activations just when memory has run out.
PendingResult = queue.SimpleQueue[tuple[Any, BaseException | None]]


class _Stopped(BaseException):
    """Ends a job from within the user's code, which must not take it for an error of its own."""


class Worker(threading.Thread):
    """Runs jobs one after another, until it is stopped."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self._jobs: queue.SimpleQueue[tuple[PendingResult, Callable] | None] = queue.SimpleQueue()
        self._is_busy = self._is_stopping = False

    def submit(self, work: Callable[[], Any]) -> PendingResult:
        pending = PendingResult()
        self._jobs.put((pending, work))
        return pending

    def run(self) -> None:
        with suppress(_Stopped):
            while self._serve_one():
                pass

    def _serve_one(self) -> bool:
        """Run the next job, in a frame of its own so that no tensor stays referenced while the thread waits."""
        job = self._jobs.get()
        self._is_busy = True
        if job is None or self._is_stopping:
            return False
        pending, work = job
        try:
            result = work()
        except BaseException as error:
            self._is_busy = False
            pending.put((None, error))
        else:
            self._is_busy = False
            pending.put((result, None))
        return True

    def stop(self) -> None:
        """End the thread. A job that is under way ends at its next line of Python."""
        self._is_stopping = True
        if self._is_busy and self.is_alive() and self is not threading.current_thread():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(_Stopped))
        self._jobs.put(None)


def wait_for(pending: PendingResult) -> tuple[Any, BaseException | None]:
    while True:
        with suppress(queue.Empty):
            return pending.get(timeout=0.1)  # an endless wait misses a Ctrl-C that comes just before it


def stop_all(workers: Collection[Worker]) -> None:
    """Stop the workers, and wait briefly. One that is blocked outside Python is left, and ends when it wakes."""
    deadline = time.monotonic() + _GRACE_SECONDS
    for worker in workers:
        worker.stop()
    for worker in workers:
        if worker.is_alive() and worker is not threading.current_thread():
            worker.join(max(deadline - time.monotonic(), 0))
