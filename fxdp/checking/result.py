"""The result of `fxdp.check`, and its renderings."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from fxdp.checking.steps import StepResult
from fxdp.reporting import Report
from fxdp.reporting.escaping import for_html
from fxdp.reporting.markup import html_table
from fxdp.reporting.terminal import paragraph, table, terminal_width

SAME, DIFFERS, NOT_COMPARED = "same", "differs", "not compared"
_HEADERS = ("part", "result", "worst", "error", "limit")


class Comparison(NamedTuple):
    """One value on both sides.

    Attributes:
        part: ``"outputs"``, ``"gradients"`` or ``"buffers"``.
        verdict: ``"same"``, ``"differs"`` or ``"not compared"``.
        error: Relative to one device's value; infinite if the two are not alike in kind.
        call: The first call that differs, else the one with the largest error; counted from one.
    """

    part: str
    name: str
    verdict: str
    error: float
    limit: float
    call: int
    remark: str


class Advice(NamedTuple):
    """An option of `parallelize` with its value, or ``...`` if only the user knows that. No option means an edit."""

    option: str
    value: Any
    why: str

    def __str__(self) -> str:
        value = "..." if self.value is ... else repr(self.value).replace("'", '"')
        return f"Try {self.option}={value}: {self.why}." if self.option else f"{self.why}."


@dataclass(frozen=True, repr=False)
class CheckResult:
    """How a parallel module compares with one device.

    Attributes:
        comparisons: One for each output, gradient and buffer.
        layer: The name of the first layer that shows a difference, if one does.
        finding: Where the difference starts, or what the parallel program raised, as a sentence.
        advice: What is likely to remove the difference, the likeliest first.
        notes: How the check was made, and what it did not cover.
        report: `fxdp.report` of the copy that ran; ``None`` if no call succeeded.
        error: What the parallel program raised, where one device did not.
        is_splittable: False for a batch of a single row, and for a pipeline whose shards must meet between its devices.
    """

    comparisons: tuple[Comparison, ...]
    layer: str | None
    finding: str
    advice: tuple[Advice, ...]
    notes: tuple[str, ...]
    report: Report | None
    error: Exception | None = None
    is_splittable: bool = True

    @property
    def ok(self) -> bool:
        """No difference was found, and the call was spread if it could be."""
        return self._agrees and (self.is_parallel or not self.is_splittable)

    @property
    def is_parallel(self) -> bool:
        """The call did not leave all devices but one idle."""
        return self.report is None or self.report.form != "single" or len(self.report.devices) < 2

    @property
    def _agrees(self) -> bool:
        return self.error is None and not self.differences

    @property
    def differences(self) -> list[Comparison]:
        return [found for found in self.comparisons if found.verdict == DIFFERS]

    @property
    def not_compared(self) -> list[Comparison]:
        return [found for found in self.comparisons if found.verdict == NOT_COMPARED]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        width = terminal_width()
        headline, *blocks = ("\n".join(paragraph(line, width) for line in lines) for lines in self._paragraphs())
        tables = [table(_HEADERS, cells, width)] if (cells := self._cells()) else []
        return "\n\n".join([headline, *tables, *blocks])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        headline, *blocks = (f"<p>{'<br>'.join(map(for_html, lines))}</p>" for lines in self._paragraphs())
        return "\n".join([headline, html_table(_HEADERS, self._cells()), *blocks])

    def _paragraphs(self) -> list[list[str]]:
        is_pipeline = self.report is not None and self.report.is_pipeline
        if not self._agrees:
            headline = f"DIFFERS from {'the plain model' if is_pipeline else 'one device'}."
        elif not self.is_parallel and is_pipeline and self.is_splittable:
            headline = "NOT PARALLEL: the devices took turns, as they do in the plain model."
        elif not self.is_parallel and not is_pipeline:
            headline = "NOT PARALLEL: the call ran on one device, so nothing was checked."
        elif self.not_compared:
            share = f"{len(self.not_compared)} of {len(self.comparisons)}"
            headline = f"No difference found, but {share} values could not be compared."
        elif not self.is_parallel:
            headline = "OK: the same as in the plain model, but the devices have to take turns."
        else:
            headline = f"OK: the same as {'in the plain model' if is_pipeline else 'on one device'}."
        explanation = [*filter(None, [self.finding]), *map(str, self.advice)]
        return [lines for lines in ([headline], explanation, list(self.notes)) if lines]

    def _cells(self) -> list[list[str]]:
        cells = []
        for part in StepResult._fields:
            own = [found for found in self.comparisons if found.part == part]
            for verdict, words in ((DIFFERS, "differ"), (NOT_COMPARED, NOT_COMPARED), (SAME, "same")):
                if group := [found for found in own if found.verdict == verdict]:
                    worst = max(group, key=lambda found: found.error)
                    name = f"{worst.name} ({worst.remark})" if worst.remark else worst.name
                    numbers = [
                        f"{x:.1e}" if 0 < x < math.inf else "-" if x else "0" for x in (worst.error, worst.limit)
                    ]
                    cells.append([part, f"{len(group)} of {len(own)} {words}", name, *numbers])
        return cells
