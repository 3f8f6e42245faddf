"""The report and its renderings."""

import json
import shutil
import textwrap
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tabulate import tabulate

JSON_VERSION = 1
_HEADERS = ("pass", "location", "found", "done")


class Row(NamedTuple):
    """One transformation: which pass made it, where, what it found and what it did."""

    pass_name: str
    location: str
    found: str
    done: str


@dataclass(frozen=True)
class Report:
    """What fxdp did for the latest call.

    Attributes:
        rows: The transformations, in the order of the passes.
        form: ``"graph"`` or ``"replica"``.
        reason: Why that form was chosen.
        devices: One name per replica.
        spread: The share of multiply-adds that runs per device; ``None`` in the replica form.
        traces: How many graphs this module has traced and compiled.
        graph_replays: How many CUDA graphs it has launched.
        graph_bytes: The memory that it holds for CUDA graphs, on the device that holds the most.
    """

    rows: tuple[Row, ...]
    form: Literal["graph", "replica"]
    reason: str
    devices: tuple[str, ...]
    spread: float | None = None
    traces: int = 0
    graph_replays: int = 0
    graph_bytes: int = 0

    def __str__(self) -> str:
        width = max(shutil.get_terminal_size((120, 24)).columns, 60)
        summary = f"{self.form} form on {', '.join(self.devices)}: {_printable(self.reason)}"
        if self.spread is not None:
            summary += f"; {self.spread:.0%} of the multiply-adds are spread"
        lines = textwrap.wrap(summary, width)
        if self.rows:
            cells = [[_printable(cell) for cell in row] for row in self.rows]
            lines += ["", tabulate(cells, _HEADERS, maxcolwidths=_fit(cells, width), disable_numparse=True)]
        return "\n".join(lines)

    def to_json(self) -> str:
        """The report as a JSON document with a ``version``."""
        rows = [dict(zip(_HEADERS, row, strict=True)) for row in self.rows]
        return json.dumps({"version": JSON_VERSION, **vars(self), "rows": rows}, indent=2)


def _printable(text: str) -> str:
    """Attribute names are the user's text: a newline or an escape code in one must not act."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _fit(cells: list[list[str]], width: int) -> list[int]:
    """Column widths within ``width``, taken from the widest column first."""
    widths = [max(len(header) + 2, *(len(row[i]) for row in cells)) for i, header in enumerate(_HEADERS)]
    while sum(widths) + 2 * (len(widths) - 1) > width:
        widths[widths.index(max(widths))] -= 1
    return widths
