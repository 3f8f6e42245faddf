"""One row of one cell: check it if it is fxdp's, then time it."""

from collections.abc import Callable
from typing import Any

from torch import nn

import fxdp
from benchmarks import agreement, subjects
from benchmarks.manual_graphs import graphs
from benchmarks.subjects import FXDP_OPTIONS, Cell, Step
from benchmarks.timing import time_first_steps, time_steady_steps

BASELINES: dict[str, Callable[[Cell], Step]] = {
    "stock": subjects.stock,
    "stock-threads": subjects.stock_threads,
    "whole": subjects.whole,
    "shard": subjects.shard,
    "graphs": graphs,
}
ROWS = [*FXDP_OPTIONS, *BASELINES]


def applies(row: str, model: nn.Module) -> bool:
    return row != "fxdp-syncbn" or any(isinstance(module, nn.BatchNorm2d) for module in model.modules())


def measure(cell: Cell, row: str) -> dict[str, Any]:
    if row in FXDP_OPTIONS:
        return _measure_fxdp(cell, row)
    step = BASELINES[row](cell)
    first_steps_ms = time_first_steps(step, cell.machine)
    return {"first_steps_ms": first_steps_ms, **time_steady_steps(step, cell.machine, first_steps_ms)}


def release(cell: Cell) -> None:
    cell.model.zero_grad()
    cell.machine.release()


def _measure_fxdp(cell: Cell, row: str) -> dict[str, Any]:
    check = None
    if agreement.dropout_layers(cell.model):
        # Without dropout it is another program, whose memory must not count against the one that is timed.
        with agreement.dropout_off(cell.model):
            check = _check(cell, row, subjects.parallelize(cell, row))
        release(cell)

    net = subjects.parallelize(cell, row)
    step = subjects.fxdp_step(cell, net)
    first_steps_ms = time_first_steps(step, cell.machine)
    if check is None:
        check = _check(cell, row, net)
        cell.machine.empty_cache()  # of the reference's activations
    steady = time_steady_steps(step, cell.machine, first_steps_ms)
    report = fxdp.report(net)
    return {
        "first_steps_ms": first_steps_ms,
        **steady,
        "form": report.form,
        "graph_replays": report.graph_replays,
        "check": check,
    }


def _check(cell: Cell, row: str, net: nn.Module) -> dict[str, float]:
    replays_before = fxdp.report(net).graph_replays
    errors = agreement.check(cell, net, sync_batchnorm=FXDP_OPTIONS[row].get("sync_batchnorm", False))
    return {**errors, "graph_replays": fxdp.report(net).graph_replays - replays_before}
