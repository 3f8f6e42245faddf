"""Text that fits a terminal."""

import shutil
import textwrap
import unicodedata
from collections.abc import Sequence

from tabulate import tabulate

from fxdp.reporting.escaping import printable
from fxdp.reporting.rows import HEADERS, Row

_NARROWEST = 40
_FOUR_COLUMNS = 120  # under this width, passes become headings
_GAP = "  "
_FILLER = "\0"  # follows a character that takes two cells, so that lengths are widths


def terminal_width() -> int:
    return max(shutil.get_terminal_size((120, 24)).columns, _NARROWEST)


def paragraph(text: str, width: int) -> str:
    return _wrap(_measurable(text), width).replace(_FILLER, "")


def table(rows: Sequence[Row], width: int) -> str:
    """Each pass is named once, and the further lines of a cell are indented."""
    passes = [_measurable(row.pass_name) for row in rows]
    passes = ["" if name == before else name for before, name in zip([None, *passes], passes, strict=False)]
    cells = [[_measurable(cell) for cell in row[1:]] for row in rows]
    if width >= _FOUR_COLUMNS:
        head, body = _lay_out(HEADERS, [[name, *row] for name, row in zip(passes, cells, strict=True)], width)
        lines = head + [line for row in body for line in row]
    else:
        head, body = _lay_out(HEADERS[1:], cells, width - len(_GAP))
        lines = [_GAP + line for line in head]
        for name, row in zip(passes, body, strict=True):
            lines += [name] * bool(name) + [_GAP + line for line in row]
    return "\n".join(line.rstrip() for line in lines).replace(_FILLER, "")


def _lay_out(headers: Sequence[str], cells: list[list[str]], width: int) -> tuple[list[str], list[list[str]]]:
    """The lines of the head, and those of each row."""
    widths = _fit(headers, cells, width)
    wrapped = [[_wrap(cell, size) for cell, size in zip(row, widths, strict=True)] for row in cells]
    lines = iter(tabulate(wrapped, headers, disable_numparse=True).split("\n"))
    head = [next(lines), next(lines)]
    return head, [[next(lines, "") for _ in range(1 + max(cell.count("\n") for cell in row))] for row in wrapped]


def _fit(headers: Sequence[str], cells: list[list[str]], width: int) -> list[int]:
    """Column widths within ``width``, taken from the widest column first."""
    widths = [
        min(width, max(len(header) + len(_GAP), *(len(row[i]) for row in cells))) for i, header in enumerate(headers)
    ]
    while sum(widths) + len(_GAP) * (len(widths) - 1) > width:
        widths[widths.index(max(widths))] -= 1
    return widths


def _wrap(text: str, width: int) -> str:
    width -= _FILLER in text and len(text) > width  # a break may fall between a character and its filler
    return textwrap.fill(text, width, subsequent_indent=_GAP, break_on_hyphens=False)


def _measurable(text: str) -> str:
    return "".join(char + _FILLER * (unicodedata.east_asian_width(char) in "WF") for char in printable(text))
