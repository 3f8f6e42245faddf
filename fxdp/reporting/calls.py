"""Counting the calls of a whole run by their form."""

import re
from collections import Counter

_MOST_REASONS = 64


class Calls(dict[str, int]):
    """How many calls ran in each form. A form that no call took reads as 0.

    It is no ``Counter``, which ``dataclasses.asdict`` turns into a count of its own items.
    """

    def __missing__(self, form: str) -> int:
        return 0


class CallLog:
    """The forms of a parallel module's calls so far, and why some of them ran on one device."""

    def __init__(self) -> None:
        self.calls = Calls()
        self._reasons: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, form: str, reason: str) -> None:
        self.calls[form] += 1
        if form != "single":
            return
        kind = re.sub(r"\d+", "", reason)  # reasons that differ in a size are the same
        if kind in self._reasons or len(self._reasons) < _MOST_REASONS:
            self._reasons[kind] += 1
            self._examples[kind] = reason

    @property
    def usual_obstacle(self) -> str | None:
        """The commonest reason for running on one device, if most calls did."""
        if 2 * self.calls["single"] <= sum(self.calls.values()):
            return None
        return self._examples[self._reasons.most_common(1)[0][0]]
