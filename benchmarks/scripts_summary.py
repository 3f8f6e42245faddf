"""The table and the chart of what ``benchmarks.scripts`` has measured."""

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from tabulate import tabulate

Rows = dict[str, dict[str, Any]]


class Column(NamedTuple):
    """A row's figure with this ``key``, or its ratio to that of the row ``below``."""

    row: str
    key: str = "ms"
    below: str | None = None

    @property
    def digits(self) -> str:
        return ".2f" if self.below else ".1f" if self.key == "ms" else ".0f"

    def of(self, rows: Rows) -> Any:
        return ratio(rows, self.row, self.below, self.key) if self.below else figure(rows, self.row, self.key)


COLUMNS = {
    "form": Column("fxdp", "form"),
    **{row: Column(row) for row in ("one", "stock", "fxdp", "ddp")},
    "fxdp / one": Column("fxdp", below="one"),
    "fxdp / ddp": Column("fxdp", below="ddp"),
    "slow links / one": Column("fxdp_slow", below="one"),
    "memory / shard": Column("fxdp", "peak_gb", "shard"),
    "warm-up, s": Column("fxdp", "warm_up_s"),
    "second / first": Column("second", "warm_up_s", "fxdp"),
}
COMPILED_COLUMNS = {
    **{row: Column(row) for row in ("fxdp", "ddp")},
    "fxdp / ddp": Column("fxdp", below="ddp"),
    "warm-up, s": Column("fxdp", "warm_up_s"),
    "warm-up / torch.compile's": Column("fxdp", "warm_up_s", "shard"),
    "with the cache, s": Column("cached", "warm_up_s"),
}
SERIES = {
    "stock": ("nn.DataParallel", "#8a8f98"),
    "fxdp": ("fxdp", "#0b6bcb"),
    "ddp": ("floor under eager DDP", "#c9cdd3"),
}
BAR = 0.27


def figure(rows: Rows, row: str, key: str = "ms") -> Any:
    """One figure; ``None`` if the row failed or was not run. ``ddp`` is the larger of ``shard`` and ``card``."""
    if row == "ddp":
        return figure(rows, "shard") and max(figure(rows, "shard"), figure(rows, "card") or 0)
    return rows.get(row, {}).get(key)


def ratio(rows: Rows, above: str, below: str, key: str = "ms") -> float | None:
    first, second = figure(rows, above, key), figure(rows, below, key)
    return first / second if first and second else None


def conditions(results: dict[str, Any]) -> str:
    count, hardware = results["devices"], results.get("hardware", "unknown hardware")
    where = (
        f"{count} {results['split_card']} of one {hardware}"
        if results["split_card"]
        else f"{count} devices, {hardware}"
    )
    return f"{where}; torch {results['versions']['torch']}"


def table(results: dict[str, Any]) -> str:
    """Milliseconds per step and their ratios, in Markdown. A geometric mean is given only if no recipe is missing."""
    recipes, columns = results["recipes"], COMPILED_COLUMNS if results.get("compile") else COLUMNS
    lines = [[name, *(column.of(rows) for column in columns.values())] for name, rows in recipes.items()]
    ratios = ([column.below and column.of(rows) for rows in recipes.values()] for column in columns.values())
    lines.append(["geometric mean", *(statistics.geometric_mean(own) if all(own) else None for own in ratios)])
    digits = ["", *(column.digits for column in columns.values())]
    failed = ((name, row, found) for name, rows in recipes.items() for row, found in rows.items() if "error" in found)
    errors = [f"{name}, {row}: {found['error']}" for name, row, found in failed]
    text = tabulate(lines, ["recipe", *columns], "github", floatfmt=digits, missingval="-")
    return "\n\n".join([conditions(results), text, *errors])


def draw(results: dict[str, Any], path: Path) -> None:
    recipes = results["recipes"]
    chart = Figure(figsize=(8.5, 1.6 + 0.5 * len(recipes)), layout="constrained")
    panel = chart.subplots()
    for offset, (row, (label, colour)) in enumerate(SERIES.items(), start=-1):
        speeds = {place: speed for place, rows in enumerate(recipes.values()) if (speed := ratio(rows, "one", row))}
        places = [place + offset * BAR for place in speeds]
        panel.bar_label(
            panel.barh(places, list(speeds.values()), 0.92 * BAR, color=colour, label=label),
            fmt="%.2f",
            padding=3,
            size=8,
        )
    panel.axvline(1, color="black", linewidth=0.8, label="one device")
    panel.set_yticks(range(len(recipes)), list(recipes))
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)
    panel.set_title(
        f"Speed as a multiple of one device's (longer is better)\n{conditions(results)}", loc="left", size=11
    )
    chart.legend(loc="outside lower center", ncols=len(SERIES) + 1, frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "fxdp"}):  # with no date either, equal figures give an equal file
        chart.savefig(path, dpi=150, metadata={"Date": None})


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="a file from benchmarks.scripts --json")
    parser.add_argument("--chart", type=Path, help="draw the chart into this .svg or .png file")
    options = parser.parse_args(arguments)
    results = json.loads(options.json.read_bytes())
    print(table(results))
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
