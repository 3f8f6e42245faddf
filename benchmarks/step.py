"""Time a training step (forward, loss, backward, fused SGD, fp16 autocast) under fxdp and its alternatives.

Each replica gets its own GPU where there are enough. Otherwise replicas share GPUs: the host's cost is then real,
and that of the links between GPUs is absent. An fxdp row keeps its time only if it agrees with one device.
Dropout is off in every row, so that the program that is checked is the one that was timed, and compiles once.

rows:
  fxdp             fxdp.parallelize with the criterion, and each shard's own BatchNorm statistics as under stock
  stock            nn.DataParallel
  stock-threads    nn.DataParallel, with its worker threads kept between steps
  whole            one eager model on the whole batch
  ddp              DistributedDataParallel under torchrun, where two or more replicas have a GPU each
  shard            one eager model on one replica's rows
  graphs           hand-made CUDA graphs, one per replica: the limit
  compiled         one model on the whole batch, under torch.compile(mode="reduce-overhead")
  fxdp-compiled    compile=True
  fxdp-dropin      fxdp.DataParallel, with the criterion outside as under stock
  fxdp-replica     capture="eager"
  fxdp-ungraphed   cuda_graphs=False
  fxdp-syncbn      sync_batchnorm=True, for models that have BatchNorm
  fxdp-inference   eval mode under no_grad, with the outputs gathered and no criterion
  stock-inference  the same under nn.DataParallel
  fxdp-varied      text with a new length on every step, then with lengths drawn from 8 values
  stock-varied     the same lengths under nn.DataParallel
"""

import argparse
import contextlib
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks.agreement import dropout_off
from benchmarks.machine import Machine, open_machine, versions
from benchmarks.measure import CUDA_ROWS, INDUCTOR_ROWS, ROWS, applies, measure, measure_in_turns, release, warm
from benchmarks.results import CellResults, Results, ResultsError, add_to_file, conditions, merge
from benchmarks.subjects import GridCell
from benchmarks.workloads import FULL, TINY, build_model

DEFAULT_ROWS = ["fxdp", "stock", "stock-threads", "whole"]


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    with open_machine(max(options.replicas), cpu=options.cpu) as machine:
        results = describe_run(options, machine)
        save(results, options.json)  # a file that will not take the figures is refused before any work
        for cell in run_rows(options, machine):
            results = merge(results, {"cells": [cell]})
            save({"cells": [cell]}, options.json)
    if not options.warm_only:
        print(render(results, options.rows))
    return int(any("error" in row for cell in results["cells"] for row in cell["rows"].values()))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.step", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, metavar="ROW", help="default: the first four, and ddp on several GPUs")
    add("--models", nargs="+", choices=FULL, metavar="MODEL", help=f"of {', '.join(FULL)}; default: all")
    add("--replicas", nargs="+", type=int, metavar="N", help="default: 2 4 8")
    add("--json", type=Path, metavar="FILE", help="add each row to this file, replacing an earlier run of that row")
    add("--dropout", action="store_true", help="time with dropout on; the check then compiles a second program")
    add("--in-turns", action="store_true", help="alternate the rows of a cell, for a host whose speed drifts")
    add("--warm-only", action="store_true", help="time nothing, only fill Inductor's cache; several may run at once")
    add("--cpu", action="store_true", help="tiny models on virtual devices; by default two models on 2 replicas")
    options = parser.parse_args(argv)
    options.rows = options.rows or default_rows(options)
    options.models = options.models or (["resnet50", "bert-base"] if options.cpu else list(FULL))
    options.replicas = options.replicas or ([2] if options.cpu else [2, 4, 8])
    if min(options.replicas) < 1:
        parser.error(f"--replicas must be at least 1, got {min(options.replicas)}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"cannot write {options.json}: create the folder {options.json.parent} first")
    if options.warm_only and (options.json or not set(options.rows) <= set(INDUCTOR_ROWS)):
        parser.error(f"--warm-only takes no --json, and only the rows {' and '.join(INDUCTOR_ROWS)}")
    apart = [row for row in options.rows if row == "ddp" or row.endswith(("-varied", "-inference"))]
    if options.in_turns and (apart or options.warm_only):
        parser.error(f"--in-turns times training steps in this process: drop {apart[0] if apart else '--warm-only'}")
    if options.cpu and (rows := [row for row in options.rows if row in CUDA_ROWS]):
        parser.error(f"the row '{rows[0]}' needs CUDA: drop it, or --cpu")
    if not options.cpu and not torch.cuda.is_available():
        parser.error("no CUDA GPU is visible: pass --cpu to try the benchmark on virtual devices")
    return options


def default_rows(options: argparse.Namespace) -> list[str]:
    if options.warm_only:
        return INDUCTOR_ROWS
    return [*DEFAULT_ROWS, "ddp"] if not options.cpu and torch.cuda.device_count() > 1 else DEFAULT_ROWS


def describe_run(options: argparse.Namespace, machine: Machine) -> Results:
    return {
        "hardware": sorted(set(machine.hardware())),
        "versions": versions(),
        "size": "tiny" if options.cpu else "full",
        "precision": "fp16 autocast" if machine.half_precision else "fp32",
        "dropout": "on" if options.dropout else "off",
        "check": "on a second program, without dropout" if options.dropout else "on the program that was timed",
        "cells": [],
    }


def run_rows(options: argparse.Namespace, machine: Machine) -> Iterator[CellResults]:
    """Yield cells of one row each, so that an interrupted run loses one row at most."""
    for name in options.models:
        workload = (TINY if options.cpu else FULL)[name]
        model = build_model(workload, machine.first)
        with contextlib.nullcontext() if options.dropout else dropout_off(model):
            for replicas in options.replicas:
                cell = GridCell(name, workload, model, replicas, machine)
                facts = {
                    "model": name,
                    "replicas": replicas,
                    "rows_per_replica": workload.rows_per_replica,
                    "placement": machine.describe_placement(replicas),
                }
                rows = [row for row in options.rows if applies(row, cell)]
                if options.in_turns:
                    yield {**facts, "rows": measure_in_turns(cell, rows)}
                    release(cell)
                    continue
                for row in rows:
                    yield {**facts, "rows": {row: run_row(cell, row, warm if options.warm_only else measure)}}


def run_row(cell: GridCell, row: str, run: Callable[[GridCell, str], dict[str, Any]]) -> dict[str, Any]:
    label, start = f"{cell.name}, {cell.replicas} replicas, {row}", time.perf_counter()
    print(f"{label} ...", file=sys.stderr, flush=True)
    try:
        result = run(cell, row)
    except Exception as error:  # the other rows are still worth having; the exit status tells of this one
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"}
    release(cell)
    print(f"{label}: {summarise(result)}, after {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    return result


def save(results: Results, path: Path | None) -> None:
    if path:
        try:
            add_to_file(path, results)
        except ResultsError as error:
            sys.exit(f"error: {error}")


def summarise(result: dict[str, Any] | None) -> str:
    if result is None:
        return "-"
    if not result:
        return "compiled"
    if "error" in result:
        return "FAILED"
    if "drawn" in result:
        return f"new {summarise(result['new'])}, drawn {summarise(result['drawn'])}"
    return f"{result['wall_ms']:.1f} ({result['host_ms']:.1f})"


def render(results: Results, rows: list[str]) -> str:
    lines = [
        [cell["model"], cell["replicas"], cell["placement"], *(summarise(cell["rows"].get(row)) for row in rows)]
        for cell in results["cells"]
    ]
    return (
        f"{conditions(results)}\n"
        "Milliseconds per step: the median, or the mean where lengths vary (in brackets, until the call returns)\n\n"
        + tabulate(lines, ["model", "replicas", "placement", *rows], tablefmt="github")
    )


if __name__ == "__main__":
    sys.exit(main())
