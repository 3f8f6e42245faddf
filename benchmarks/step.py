"""Time a training step (forward, loss, backward, fused SGD, fp16 autocast) under fxdp and its alternatives.

Each replica gets its own GPU where there are enough. Otherwise replicas share GPUs: the host's cost is then real,
and that of the links between GPUs is absent. An fxdp row is timed only if it agrees with one device.

rows:
  fxdp            fxdp.parallelize with its defaults, and the criterion
  stock           nn.DataParallel
  stock-threads   nn.DataParallel, with its worker threads kept between steps
  whole           one eager model on the whole batch
  shard           one eager model on one replica's rows
  graphs          hand-made CUDA graphs, one per replica: the limit
  fxdp-replica    capture="eager"
  fxdp-ungraphed  cuda_graphs=False
  fxdp-syncbn     sync_batchnorm=True, for models that have BatchNorm
"""

import argparse
import contextlib
import json
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import fxdp
from benchmarks.machine import Gpus, Machine, VirtualDevices, versions
from benchmarks.measure import ROWS, applies, measure, release
from benchmarks.subjects import Cell
from benchmarks.workloads import FULL, TINY

DEFAULT_ROWS = ["fxdp", "stock", "stock-threads", "whole"]


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    with open_machine(options) as machine:
        results: dict[str, Any] = {
            "hardware": machine.hardware(),
            "versions": versions(),
            "size": "tiny" if options.cpu else "full",
            "precision": "fp16 autocast" if machine.half_precision else "fp32",
            "cells": [],
        }
        for cell in run_cells(options, machine):
            results["cells"].append(cell)
            save(results, options.json)
    print(render(results, options.rows))
    return int(any("error" in row for cell in results["cells"] for row in cell["rows"].values()))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.step", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=DEFAULT_ROWS, metavar="ROW", help="default: the first four")
    add("--models", nargs="+", choices=FULL, metavar="MODEL", help=f"of {', '.join(FULL)}; default: all")
    add("--replicas", nargs="+", type=int, metavar="N", help="default: 2 4 8")
    add("--json", type=Path, metavar="FILE", help="write all figures here, after each cell")
    add("--cpu", action="store_true", help="tiny models on virtual devices; by default two models on 2 replicas")
    options = parser.parse_args(argv)
    options.models = options.models or (["resnet50", "bert-base"] if options.cpu else list(FULL))
    options.replicas = options.replicas or ([2] if options.cpu else [2, 4, 8])
    if min(options.replicas) < 1:
        parser.error(f"--replicas must be at least 1, got {min(options.replicas)}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"cannot write {options.json}: create the folder {options.json.parent} first")
    if options.cpu and "graphs" in options.rows:
        parser.error("the row 'graphs' needs CUDA: drop it, or --cpu")
    if not options.cpu and not torch.cuda.is_available():
        parser.error("no CUDA GPU is visible: pass --cpu to try the benchmark on virtual devices")
    return options


@contextlib.contextmanager
def open_machine(options: argparse.Namespace) -> Iterator[Machine]:
    if not options.cpu:
        yield Gpus(max(options.replicas))
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA has not started yet
    with fxdp.virtual_devices(max(options.replicas)) as devices:
        yield VirtualDevices(devices)


def run_cells(options: argparse.Namespace, machine: Machine) -> Iterator[dict[str, Any]]:
    for name in options.models:
        workload = (TINY if options.cpu else FULL)[name]
        torch.manual_seed(0)
        with machine.first:  # initialising on the GPU saves seconds per model
            model = workload.build().to(machine.first).train()
        for replicas in options.replicas:
            cell = Cell(workload, model, replicas, machine)
            yield {
                "model": name,
                "replicas": replicas,
                "rows_per_replica": workload.rows_per_replica,
                "placement": machine.describe_placement(replicas),
                "rows": {row: run_row(name, cell, row) for row in options.rows if applies(row, model)},
            }


def run_row(name: str, cell: Cell, row: str) -> dict[str, Any]:
    label = f"{name}, {cell.replicas} replicas, {row}"
    print(f"{label} ...", file=sys.stderr, flush=True)
    try:
        result = measure(cell, row)
    except Exception as error:  # the other rows are still worth having; the exit status tells of this one
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"}
    release(cell)
    print(f"{label}: {summarise(result)}", file=sys.stderr, flush=True)
    return result


def save(results: dict[str, Any], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(results, indent=2) + "\n")


def summarise(result: dict[str, Any] | None) -> str:
    if result is None:
        return "-"
    if "error" in result:
        return "FAILED"
    return f"{result['wall_ms']:.1f} ({result['host_ms']:.1f})"


def render(results: dict[str, Any], rows: list[str]) -> str:
    lines = [
        [cell["model"], cell["replicas"], cell["placement"], *(summarise(cell["rows"].get(row)) for row in rows)]
        for cell in results["cells"]
    ]
    return (
        f"{', '.join(results['hardware'])}; torch {results['versions']['torch']}; "
        f"{results['size']}-size models; {results['precision']}\n"
        "Median milliseconds per training step (in brackets, until the call returns to the host)\n\n"
        + tabulate(lines, ["model", "replicas", "placement", *rows], tablefmt="github")
    )


if __name__ == "__main__":
    sys.exit(main())
