"""Collecting what a trace leaves behind, so that deleting a net frees its memory at once.

Dynamo's state and its exceptions form cycles that refer to the model, the batch and every calling frame. A collection
during the trace would move them to the oldest generation, which Python seldom examines, and a full collection takes
longer than many a trace. So the collector is paused until the trace is over, and only young objects are collected then.
"""

import gc
import os
from typing import Any


class _TraceGarbage:
    """A block in which Dynamo may trace. Threads take turns, as they hold `ONE_GRAPH_AT_A_TIME` around it."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_paused = self._has_traced = False

    def __enter__(self) -> None:
        # Dynamo builds its state before it tells anyone that it traces, so every call has to begin with the pause.
        if not self._depth and gc.isenabled():
            self._is_paused = True
            gc.disable()
        self._depth += 1

    def note_trace(self) -> None:
        self._has_traced = self._depth > 0

    def resume_unless_traced(self) -> None:
        """End the pause early, in the usual call that an earlier trace serves."""
        if not self._has_traced:
            self.resume()

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            gc.enable()

    def __exit__(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        has_traced, self._has_traced = self._has_traced, False
        try:
            if has_traced:
                gc.collect(1)
        finally:
            self.resume()


TRACE_GARBAGE = _TraceGarbage()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=TRACE_GARBAGE.resume)  # another thread may start a data loader during a trace


def without_frames(error: BaseException | None) -> BaseException | None:
    """Cut ``error`` loose from its frames, one of which would otherwise hold it in a cycle."""
    if error is not None:
        for name in ("__traceback__", "__context__", "__cause__"):
            BaseException.__setattr__(error, name, None)  # a frozen dataclass refuses plain assignment
    return error
