"""A report's rows, and folding those that repeat."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

HEADERS = ("pass", "location", "found", "done")

_FEWEST_TO_FOLD = 3
# So many routine rows with the same treatment are still printed one by one.
_MOST_IN_A_GRAPH, _MOST_AMONG_ISLANDS = 8, 3
_MOST_LISTED = 4
_BY_DEVICE = ("placement", "pipeline")  # passes with a row for each device, which are never folded
_INDEX = re.compile(r"(?<![:\d])(\d+)")  # not the line of file:line
_SIZE = re.compile(r"(\d+)(?=[\d, ]*\])")
_COUNT = re.compile(r"(\d+) x ")
_OBSTACLES = ("opened", "runs once,", "runs on the first device", "keeps ", "no CUDA graphs")
# The rows that every program has, and which therefore say nothing about one island among many.
_BOOKKEEPING = re.compile(r"scattered$|a copy each on |a GraphModule with |\d+% of the multiply-adds are spread")

_Item = TypeVar("_Item")


class Row(NamedTuple):
    """One transformation: which pass made it, where, what it found and what it did."""

    pass_name: str
    location: str
    found: str
    done: str


def is_obstacle(row: Row) -> bool:
    """Whether the row tells of something that costs speed. Every other row is routine."""
    return row.done.startswith(_OBSTACLES)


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


def condense(rows: Sequence[Row]) -> list[Row]:
    """The rows to print, pass by pass.

    An obstacle that repeats stands once, with a count. So do routine rows with the same treatment, if they are many.
    """
    if has_islands := any(row.pass_name == "islands" for row in rows):
        rows = [row for row in rows if not (": " in row.location and _BOOKKEEPING.match(row.done))]
    most = _MOST_AMONG_ISLANDS if has_islands else _MOST_IN_A_GRAPH
    printed: list[Row] = []
    for of_pass in _grouped(rows, lambda row: row.pass_name):
        if of_pass[0].pass_name in _BY_DEVICE:
            printed += dict.fromkeys(of_pass)
            continue
        for group in _grouped(of_pass, lambda row: (row.done, _counted(row)[1] if is_obstacle(row) else None)):
            folded = fold(group)
            repeats = len({_counted(row)[1] for row in group}) == 1 and (has_islands or is_obstacle(group[0]))
            printed += [_merge(group)] if len(group) > 1 and (repeats or len(folded) > most) else folded
    return printed


def _grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _counted(row: Row) -> tuple[int, str]:
    """How often a pass has found this at one location, and what it found."""
    match = _COUNT.match(row.found)
    return (int(match[1]), row.found[match.end() :]) if match else (1, row.found)


def _merge(rows: Sequence[Row]) -> Row:
    counts, findings = zip(*map(_counted, rows), strict=True)
    location = f"{sum(counts)} x {_listed(_INDEX, [row.location for row in rows])}"
    return rows[0]._replace(location=location, found=_listed(_SIZE, findings))


def _listed(number: re.Pattern, texts: Sequence[str]) -> str:
    """The first few kinds of text, each with ``*`` for the numbers that vary."""
    kinds = [_common(number, alike) for alike in _grouped(texts, lambda text: tuple(number.split(text)[::2]))]
    rest = f" and {len(kinds) - _MOST_LISTED} more" if len(kinds) > _MOST_LISTED else ""
    return "; ".join(kinds[:_MOST_LISTED]) + rest


def _key(row: Row) -> tuple:
    return row.pass_name, tuple(_INDEX.split(row.location)[::2]), tuple(_SIZE.split(row.found)[::2]), row.done


def _common(number: re.Pattern, texts: Sequence[str]) -> str:
    columns = zip(*map(number.split, texts), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
