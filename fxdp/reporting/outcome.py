"""What the forms tell the user: the latest program, and warnings that are given once."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import fx

import fxdp
from fxdp.errors import FxdpWarning
from fxdp.reporting import Form, Row

_LIBRARIES = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, fxdp))
_GENERATED = "<eval_with_key>"


@dataclass(frozen=True)
class Outcome:
    """The program that served a call, or a function that makes it when it is asked for.

    Attributes:
        spread: The share of the counted multiply-adds that ran per device.
        uncounted: The operators that ran on the first device, and whose work cannot be counted.
    """

    form: Form
    reason: str
    emitted: fx.GraphModule | Callable[[], fx.GraphModule]
    rows: Callable[[], list[Row]]
    spread: float | None = None
    uncounted: tuple[str, ...] = ()

    @functools.cached_property
    def program(self) -> fx.GraphModule:
        return self.emitted if isinstance(self.emitted, fx.GraphModule) else self.emitted()


@dataclass
class Warnings:
    """Gives a parallel module's warnings, each topic once, with ``postscript`` added to the message."""

    postscript: str = ""
    _given: set[str] = field(default_factory=set)

    def once(self, topic: str, message: str) -> None:
        """Warn at the line of the user's code that made the call."""
        if topic in self._given:
            return
        self._given.add(topic)
        level, frame = 1, inspect.currentframe()
        while frame and frame.f_code.co_filename.startswith((*_LIBRARIES, _GENERATED)):
            level, frame = level + 1, frame.f_back
        warnings.warn(message + self.postscript, FxdpWarning, stacklevel=level)
