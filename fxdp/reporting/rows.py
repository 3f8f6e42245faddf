"""A report's rows, and folding those that repeat for each layer."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

HEADERS = ("pass", "location", "found", "done")

_FEWEST_TO_FOLD = 3
_INDEX = re.compile(r"(?<![:\d])(\d+)")  # not the line of file:line
_SIZE = re.compile(r"(\d+)(?=[\d, ]*\])")


class Row(NamedTuple):
    """One transformation: which pass made it, where, what it found and what it did."""

    pass_name: str
    location: str
    found: str
    done: str


def fold(rows: Iterable[Row]) -> list[Row]:
    """Merge rows that differ only in the numbers of their paths and shapes, as in ``12 x layers.*.mask``."""
    keyed = [(_key(row), row) for row in rows]
    groups: dict[tuple, list[Row]] = {}
    for key, row in keyed:
        groups.setdefault(key, []).append(row)
    folded = []
    for key, row in keyed:
        if len(groups.get(key, ())) >= _FEWEST_TO_FOLD:
            _, locations, findings, _ = zip(*(group := groups.pop(key)), strict=True)
            location = f"{len(group)} x {_common(_INDEX, locations)}"
            folded.append(row._replace(location=location, found=_common(_SIZE, findings)))
        elif key in groups:
            folded.append(row)
    return folded


def _key(row: Row) -> tuple:
    return row.pass_name, tuple(_INDEX.split(row.location)[::2]), tuple(_SIZE.split(row.found)[::2]), row.done


def _common(number: re.Pattern, texts: Sequence[str]) -> str:
    columns = zip(*map(number.split, texts), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
