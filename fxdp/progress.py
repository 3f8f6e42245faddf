"""Telling the user about a trace or a compilation that takes long.

Each one is logged to the logger ``fxdp``. After two seconds, a terminal or a notebook also shows one line, which is
removed at the end. A file or a pipe gets nothing.
"""

import logging
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any, Self, TextIO

SWITCH = "FXDP_PROGRESS"
DELAY_SECONDS = 2.0
REFRESH_SECONDS = 0.5

logger = logging.getLogger("fxdp")


class Activity:
    """A piece of slow work, as in ``with Activity("tracing ResNet"):``. It may also be started and stopped by hand.

    Args:
        description: What is being done, beginning with a verb such as "tracing".
    """

    def __init__(self, description: str) -> None:
        self.description = "".join(char if char.isprintable() else "?" for char in description)
        self._started: float | None = None

    def start(self) -> None:
        """Begin, unless the activity is running already."""
        if self._started is None:
            self._started = time.monotonic()
            logger.info("started %s", self.description)
            _board.add(self)

    def stop(self, failure: str | None = None) -> None:
        """End the activity, if it is running. ``failure`` says why it came to nothing."""
        if self._started is None:
            return
        seconds, self._started = time.monotonic() - self._started, None
        _board.remove(self)
        if failure is None:
            logger.info("finished %s in %.1f s", self.description, seconds)
        else:
            logger.info("gave up %s after %.1f s: %s", self.description, seconds, failure)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self.stop(None if kind is None else kind.__name__)


class _TerminalLine:
    """A line that is overwritten in place. It needs no escape codes, which some consoles would print."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._width = stream, 0

    def show(self, text: str) -> None:
        # A line that wraps could not be overwritten, and a character outside ASCII may take two cells.
        text = text.encode("ascii", "replace").decode()[: _columns(self._stream) - 1]
        self._width = max(self._width, len(text))
        self._write(text)

    def clear(self) -> None:
        if self._width:
            self._write("")

    def _write(self, text: str) -> None:
        self._stream.write(f"\r{text:{self._width}}\r")  # other output then overwrites the line from its start
        self._stream.flush()


class _NotebookLine:
    """An output of the running cell that is updated in place, and emptied at the end."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, text: str) -> None:
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display({"text/plain": text}, raw=True, display_id=True)
        else:
            self._handle.update({"text/plain": text}, raw=True)

    def clear(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/plain": ""}, raw=True)


_Line = _TerminalLine | _NotebookLine


def _columns(stream: TextIO) -> int:
    try:
        return os.get_terminal_size(stream.fileno()).columns or 80
    except (OSError, ValueError):
        return 80


def _open_line() -> _Line | None:
    """The line to draw on, or ``None`` if it is switched off or nobody is watching."""
    if os.environ.get(SWITCH, "").strip().lower() in ("0", "false", "no", "off"):
        return None
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if getattr(shell, "kernel", None) is not None:
        return _NotebookLine()
    with suppress(AttributeError, ValueError):  # there is no standard error, or it is closed
        if sys.stderr.isatty():
            return _TerminalLine(sys.stderr)
    return None


class _Board:
    """The running activities of all threads. They share one line, which names the latest."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._running: list[Activity] = []
        self._drawing: tuple[_Line, threading.Event] | None = None

    def add(self, activity: Activity) -> None:
        with self._lock:
            self._running.append(activity)
            if self._drawing is None and (line := _open_line()) is not None:
                self._drawing = line, threading.Event()
                with suppress(RuntimeError):  # no thread can be started
                    threading.Thread(target=self._draw, args=self._drawing, name="fxdp progress", daemon=True).start()

    def remove(self, activity: Activity) -> None:
        with self._lock:
            self._running = [other for other in self._running if other is not activity]
            if self._drawing is not None and not self._running:
                (line, is_over), self._drawing = self._drawing, None
                is_over.set()
                with suppress(OSError, ValueError):  # a closed terminal must not stop the training
                    line.clear()

    def _draw(self, line: _Line, is_over: threading.Event) -> None:
        started, pause = time.monotonic(), DELAY_SECONDS
        while not is_over.wait(pause):
            pause = REFRESH_SECONDS
            with self._lock, suppress(OSError, ValueError):
                if not is_over.is_set():
                    line.show(f"fxdp: {self._running[-1].description} ({time.monotonic() - started:.0f} s)")


_board = _Board()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_board.reset)  # the drawing thread, which may hold the lock, is not forked
