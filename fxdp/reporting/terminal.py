"""Text that fits a terminal."""

import shutil
import textwrap
import unicodedata
from collections.abc import Sequence
from itertools import islice, pairwise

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


def table(headers: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> str:
    """A table within ``width``, in which the further lines of a cell are indented."""
    return "\n".join(_lay_out(headers, rows, width))


def table_of_passes(rows: Sequence[Row], width: int) -> str:
    """A table that names each pass once: in the first column, or in a narrow terminal above its rows."""
    names = [row.pass_name for row in rows]
    passes = ["" if name == before else name for before, name in pairwise(["", *names])]
    if width >= _FOUR_COLUMNS:
        return table(HEADERS, [[name, *row[1:]] for name, row in zip(passes, rows, strict=True)], width)
    head, *body = (
        textwrap.indent(part, _GAP) for part in _lay_out(HEADERS[1:], [row[1:] for row in rows], width - len(_GAP))
    )
    lines = (f"{printable(name)}\n{row}" if name else row for name, row in zip(passes, body, strict=True))
    return "\n".join([head, *lines])


def _lay_out(headers: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> list[str]:
    """The text of the head, and that of each row. tabulate's own wrapping needs wcwidth to measure wide characters."""
    cells = [list(map(_measurable, row)) for row in rows]
    widths = _fit(headers, cells, width)
    wrapped = [list(map(_wrap, row, widths)) for row in cells]
    lines = iter(tabulate(wrapped, headers, disable_numparse=True).replace(_FILLER, "").split("\n"))
    heights = [2, *(1 + max(cell.count("\n") for cell in row) for row in wrapped)]
    return ["\n".join(islice(lines, height)) for height in heights]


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
