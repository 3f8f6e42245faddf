"""What the forms tell the user: the latest program, and warnings that are given once."""

import functools
import inspect
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import fx

import fxdp
from fxdp.errors import FxdpWarning
from fxdp.reporting import Form, Row

NO_OVERLAP = "no per-sample work passes from one device to another without an operation on the whole batch between"
ONE_ROW = "the batch has a single row"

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

    def about_idle_devices(self, outcome: Outcome, little_spread: float) -> None:
        """Warn if a call has spread less than ``little_spread`` of its work, or an unknown share."""
        names = ", ".join(outcome.uncounted)
        fix = f" If {names} treats samples apart, declare that with fxdp.per_sample." if names else ""
        if outcome.form == "single":
            message = f"This call runs on the first device alone: {outcome.reason}. The result is exact.{fix}"
            self.once(re.sub(r"\d+", "", outcome.reason), message)
        elif names:
            message = f"fxdp cannot look into {names} or count its work, which runs on the first device alone."
            self.once(names, f"{message} The result is exact.{fix}")
        elif outcome.spread is not None and outcome.spread < little_spread:
            self.once(
                "little spread",
                f"fxdp can spread only {outcome.spread:.0%} of this model's multiply-adds, and the rest runs on the "
                "first device. The result is exact; fxdp.report(net) says what runs there, and why.",
            )
