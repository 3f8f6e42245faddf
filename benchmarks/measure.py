"""One row of one cell: time it, and check it if it is fxdp's."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

import fxdp
from benchmarks import agreement, ddp, subjects, varied
from benchmarks.manual_graphs import graphs
from benchmarks.subjects import FXDP_OPTIONS, GridCell, Step
from benchmarks.timing import time_in_turns, time_step
from fxdp.cli.bench.timing import FIRST_STEPS

BASELINES: dict[str, Callable[[GridCell], Step]] = {
    "stock": subjects.stock,
    "stock-threads": subjects.stock_threads,
    "stock-inference": subjects.stock_inference,
    "whole": subjects.whole,
    "shard": subjects.shard,
    "compiled": subjects.compiled,
    "graphs": graphs,
}
ROWS = [*FXDP_OPTIONS, *BASELINES, "stock-varied", "ddp"]
CUDA_ROWS = ["graphs"]
INDUCTOR_ROWS = ["compiled", "fxdp-compiled"]


def applies(row: str, cell: GridCell) -> bool:
    if row == "fxdp-syncbn":
        return any(isinstance(module, nn.BatchNorm2d) for module in cell.model.modules())
    if row == "ddp":
        return 2 <= cell.replicas <= len(cell.machine.devices)
    return bool(cell.workload.lengths) or not row.endswith("-varied")


def measure(cell: GridCell, row: str) -> dict[str, Any]:
    if row == "ddp":
        return ddp.launch(cell)
    if row == "stock-varied":
        return varied.time_stock(cell)
    with subjects.evaluating(cell) if row.endswith("-inference") else contextlib.nullcontext():
        if row in FXDP_OPTIONS:
            return _measure_fxdp(cell, row)
        return time_step(BASELINES[row](cell), cell.machine, compiles=row in INDUCTOR_ROWS)


def measure_in_turns(cell: GridCell, rows: list[str]) -> dict[str, dict[str, Any]]:
    """Time training rows in turns, all alive at once. That leaves nothing to say of each one's memory."""
    nets = {row: subjects.parallelize(cell, row) for row in rows if row in FXDP_OPTIONS}
    steps = {row: subjects.fxdp_step(cell, nets[row]) if row in nets else BASELINES[row](cell) for row in rows}
    for step in steps.values():
        for _ in range(FIRST_STEPS):
            step()
    times = time_in_turns(steps, cell.machine)
    return {row: times[row] | (_verify(cell, row, nets[row]) if row in nets else {}) for row in rows}


def warm(cell: GridCell, row: str) -> dict[str, Any]:
    """Fill Inductor's on-disk cache for one of ``INDUCTOR_ROWS``."""
    step = BASELINES[row](cell) if row in BASELINES else subjects.fxdp_step(cell, subjects.parallelize(cell, row))
    for _ in range(FIRST_STEPS):
        step()
    return {}


def release(cell: GridCell) -> None:
    cell.model.zero_grad()
    cell.machine.release()


def _measure_fxdp(cell: GridCell, row: str) -> dict[str, Any]:
    net = subjects.parallelize(cell, row)
    if row == "fxdp-varied":
        times, cell = varied.time_fxdp(cell, net), varied.at_a_drawn_length(cell)
    else:
        make_step = subjects.inference_step if row == "fxdp-inference" else subjects.fxdp_step
        times = time_step(make_step(cell, net), cell.machine, compiles=True)
    return times | _verify(cell, row, net)


def _verify(cell: GridCell, row: str, net: nn.Module) -> dict[str, Any]:
    report = fxdp.report(net)
    counts = {"traces": report.traces, "graph_replays": report.graph_replays, "graph_bytes": report.graph_bytes}

    # The check comes last, so that its memory does not count and it sees the very program that was timed.
    if cell.model.training and agreement.dropout_layers(cell.model):
        with agreement.dropout_off(cell.model):
            check = _check(cell, row, subjects.parallelize(cell, row))
    else:
        check = _check(cell, row, net)
    return {"form": report.form, **counts, "check": check}


def _check(cell: GridCell, row: str, net: nn.Module) -> dict[str, float]:
    before = fxdp.report(net)
    if row == "fxdp-inference":
        errors = agreement.check_outputs(cell, net)
    else:
        errors = agreement.check(cell, net, sync_batchnorm=FXDP_OPTIONS[row].get("sync_batchnorm", False))
    after = fxdp.report(net)
    return {
        **errors,
        "traces": after.traces - before.traces,
        "graph_replays": after.graph_replays - before.graph_replays,
    }
