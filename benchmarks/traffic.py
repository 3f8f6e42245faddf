"""Count the bytes that reach the first device in one training step of GPT-2, under fxdp and stock DataParallel.

It runs on two virtual devices, in fp32, and needs no GPU. At full size it takes a few minutes on a small CPU.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import fxdp.virtual
from benchmarks import subjects
from benchmarks.machine import open_machine
from benchmarks.results import ResultsError, add_to_file
from benchmarks.subjects import GridCell, Step
from benchmarks.workloads import FULL, TINY, build_model

MODEL, REPLICAS = "gpt2", 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny GPT-2, to try the command")
    parser.add_argument("--json", type=Path, metavar="FILE", help="add the figures to this file")
    options = parser.parse_args(argv)
    workload = (TINY if options.tiny else FULL)[MODEL]
    with open_machine(REPLICAS, cpu=True) as machine:
        counts = count(GridCell(MODEL, workload, build_model(workload, machine.first), REPLICAS, machine))
    counts["size"] = "tiny" if options.tiny else "full"
    print(render(counts))
    if options.json:
        try:
            add_to_file(options.json, {"traffic": counts, "cells": []})
        except ResultsError as error:
            parser.error(str(error))
    return 0


def count(cell: GridCell) -> dict[str, Any]:
    with torch.no_grad():
        logits, others = cell.model(cell.new_shard()[0]), cell.replicas - 1
    return {
        "model": cell.name,
        "replicas": cell.replicas,
        "gradient_bytes": others * sum(parameter.nbytes for parameter in cell.model.parameters()),
        "logit_bytes": others * logits.nbytes,
        "fxdp_bytes": _bytes_received(cell, subjects.fxdp_step(cell, subjects.parallelize(cell, "fxdp"))),
        "stock_bytes": _bytes_received(cell, subjects.stock(cell)),
    }


def _bytes_received(cell: GridCell, step: Step) -> int:
    before = fxdp.virtual.traffic[cell.machine.first.index]
    step()
    return fxdp.virtual.traffic[cell.machine.first.index] - before


def render(counts: dict[str, Any]) -> str:
    lines = [
        ["reach the first device under fxdp", counts["fxdp_bytes"]],
        ["reach the first device under stock", counts["stock_bytes"]],
        ["the other replica's gradients", counts["gradient_bytes"]],
        ["the other replica's logits", counts["logit_bytes"]],
    ]
    title = f"One training step of {counts['size']}-size GPT-2 in fp32, counted on {counts['replicas']} virtual devices"
    return f"{title}\n\n" + tabulate(lines, ["", "bytes"], tablefmt="github", intfmt=",")


if __name__ == "__main__":
    sys.exit(main())
