"""Turn the result files of ``benchmarks.step`` and ``benchmarks.traffic`` into Markdown tables."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks import traffic
from benchmarks.results import CellResults, Results, ResultsError, conditions, figure, load, placement

# Each table's other rows are compared with its first.
TABLES = {
    "Training step": ["fxdp", "stock", "stock-threads", "ddp", "whole", "graphs"],
    "Other settings": ["stock-threads", "fxdp-replica", "fxdp-ungraphed", "fxdp-syncbn"],
    "As a drop-in": ["fxdp", "fxdp-dropin"],
    "With Inductor": ["compiled", "fxdp-compiled"],
    "Inference": ["fxdp-inference", "stock-inference"],
}
PHASES = {"drawn": "drawn from 8 values", "new": "new on every step"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.summary", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="RESULTS.json", help="later rows replace earlier ones")
    options = parser.parse_args(argv)
    try:
        results = load(options.files)
    except ResultsError as error:
        parser.error(str(error))
    print(render(results))
    return 0


def render(results: Results) -> str:
    sections = {title: _times(results, rows) for title, rows in TABLES.items()} | {
        "Host time and memory": _host_and_memory(results),
        "Varied lengths": _varied_lengths(results),
        "Bytes that reach the first device": traffic.render(results["traffic"]) if "traffic" in results else "",
    }
    preface = [f"{conditions(results)}; {placement(results)}."] if results["cells"] else []
    return "\n\n".join(preface + [f"### {title}\n\n{text}" for title, text in sections.items() if text])


def _times(results: Results, rows: list[str]) -> str:
    reference = rows[0]
    cells = [cell for cell in results["cells"] if any(row in cell["rows"] for row in rows[1:])]
    rows = [row for row in rows if any(row in cell["rows"] for cell in cells)]
    lines = [[cell["model"], cell["replicas"], *(_time(cell, row, reference) for row in rows)] for cell in cells]
    caption = f"Median milliseconds per step; in brackets, as a multiple of `{reference}`."
    return _table(caption, ["model", "replicas", *(f"`{row}`" for row in rows)], lines)


def _time(cell: CellResults, row: str, reference: str) -> str:
    ms, reference_ms = figure(cell, row), figure(cell, reference)
    if ms is None:
        return "FAILED" if row in cell["rows"] else "-"
    return f"{ms:.1f}" if row == reference or not reference_ms else f"{ms:.1f} ({ms / reference_ms:.2f})"


def _host_and_memory(results: Results) -> str:
    lines = [
        [
            cell["model"],
            cell["replicas"],
            _number(figure(cell, "fxdp", "host_ms")),
            _number(figure(cell, "shard")),
            _number(sum(figure(cell, "fxdp", "first_steps_ms")) / 1e3),
            *(_number(figure(cell, row, "peak_reserved_mib"), 0) for row in ("fxdp", "fxdp-ungraphed", "stock")),
        ]
        for cell in results["cells"]
        if figure(cell, "fxdp", "first_steps_ms")
    ]
    headers = ["model", "replicas", "host ms", "eager step on one shard, ms", "first three steps, s"]
    headers += ["MiB", "MiB without CUDA graphs", "MiB under stock"]
    return _table("For `fxdp` unless stated. Memory is the peak reserved by all replicas together.", headers, lines)


def _varied_lengths(results: Results) -> str:
    lines = []
    for cell in results["cells"]:
        for phase, name in PHASES.items():
            ours, stock = figure(cell, "fxdp-varied", phase), figure(cell, "stock-varied", phase)
            if ours and stock:
                times = [_number(ours["wall_ms"]), f"{stock['wall_ms']:.1f} ({stock['wall_ms'] / ours['wall_ms']:.2f})"]
                memory = [ours["graph_bytes"] / 2**20, ours["peak_reserved_mib"], stock["peak_reserved_mib"]]
                sizes = [_number(mib, 0) for mib in memory]
                lines.append([cell["model"], cell["replicas"], name, *times, ours["traces"], *sizes])
    headers = ["model", "replicas", "length", "fxdp", "stock", "traces", "CUDA graph MiB", "fxdp MiB", "stock MiB"]
    caption = "Mean milliseconds per step after warm-up (in brackets, as a multiple of fxdp), and peak reserved memory."
    return _table(caption, headers, lines)


def _number(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _table(caption: str, headers: list[str], lines: list[list[Any]]) -> str:
    return f"{caption}\n\n{tabulate(lines, headers, tablefmt='github', disable_numparse=True)}" if lines else ""


if __name__ == "__main__":
    sys.exit(main())
