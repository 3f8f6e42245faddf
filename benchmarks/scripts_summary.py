"""The table and the chart of what ``benchmarks.scripts`` has measured."""

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from tabulate import tabulate

Rows = dict[str, dict[str, Any]]

TIMES = ("one", "stock", "fxdp", "ddp")
RATIOS = {
    "fxdp / one": ("fxdp", "one", "ms"),
    "fxdp / ddp": ("fxdp", "ddp", "ms"),
    "slow links / one": ("fxdp_slow", "one", "ms"),
    "memory / shard": ("fxdp", "shard", "peak_gb"),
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
    lines, errors = [], []
    for name, rows in results["recipes"].items():
        times, ratios = [figure(rows, row) for row in TIMES], [ratio(rows, *parts) for parts in RATIOS.values()]
        lines.append([name, figure(rows, "fxdp", "form"), *times, *ratios, figure(rows, "fxdp", "warm_up_s")])
        errors += [f"{name}, {row}: {found['error']}" for row, found in rows.items() if "error" in found]
    columns: list[Any] = [[ratio(rows, *parts) for rows in results["recipes"].values()] for parts in RATIOS.values()]
    means = [statistics.geometric_mean(column) if all(column) else None for column in columns]
    lines.append(["geometric mean", None, *[None] * len(TIMES), *means, None])
    headers, digits = (
        ["recipe", "form", *TIMES, *RATIOS, "warm-up, s"],
        ["", "", *[".1f"] * len(TIMES), *[".2f"] * len(RATIOS), ".0f"],
    )
    return "\n\n".join(
        [conditions(results), tabulate(lines, headers, "github", floatfmt=digits, missingval="-"), *errors]
    )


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
