"""Training on text whose length changes from step to step. Every row sees the same seeded lengths."""

import dataclasses
import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

import fxdp
from benchmarks import subjects
from benchmarks.subjects import GridCell, Step
from fxdp.cli.bench.timing import time_once

DRAWN_VALUES = 8
NEW_WARM_UP_STEPS = 3  # the second length makes fxdp trace for any length
TIMED_STEPS = 12


class Phase(NamedTuple):
    warm_up: list[int]
    timed: list[int]


def phases(lengths: range, sightings: int = 1) -> dict[str, Phase]:
    """The lengths of each phase. None repeats in "new"; in "drawn" each comes ``sightings`` times before timing."""
    generator = random.Random(0)
    chosen = generator.sample(lengths, DRAWN_VALUES + NEW_WARM_UP_STEPS + TIMED_STEPS)
    values, new = chosen[:DRAWN_VALUES], chosen[DRAWN_VALUES:]
    return {
        "new": Phase(new[:NEW_WARM_UP_STEPS], new[NEW_WARM_UP_STEPS:]),
        "drawn": Phase(values * sightings, generator.choices(values, k=TIMED_STEPS)),
    }


def at_a_drawn_length(cell: GridCell) -> GridCell:
    return _at_length(cell, phases(cell.workload.lengths)["drawn"].timed[0])


def time_stock(cell: GridCell) -> dict[str, Any]:
    return {name: _time_phase(cell, phase, subjects.stock) for name, phase in phases(cell.workload.lengths).items()}


def time_fxdp(cell: GridCell, net: nn.Module) -> dict[str, Any]:
    """Time both phases on one net, which saves tracing it again. The counts are those at the end of each."""
    results = {}
    # A shape runs plainly, is captured, and only then is replayed.
    for name, phase in phases(cell.workload.lengths, sightings=3).items():
        times = _time_phase(cell, phase, partial(subjects.fxdp_step, net=net))
        report = fxdp.report(net)
        results[name] = {**times, "traces": report.traces, "graph_bytes": report.graph_bytes}
    return results


def _time_phase(cell: GridCell, phase: Phase, make_step: Callable[[GridCell], Step]) -> dict[str, Any]:
    cell.machine.empty_cache()
    for length in phase.warm_up:
        make_step(_at_length(cell, length))()
    cell.machine.reset_peak_memory()
    samples = [time_once(make_step(_at_length(cell, length)), cell.machine.synchronize) for length in phase.timed]
    return {
        # The mean, since a median would hide a step that traces or captures.
        "wall_ms": statistics.mean(sample.wall_ms for sample in samples),
        "host_ms": statistics.mean(sample.host_ms for sample in samples),
        "steps_ms": [sample.wall_ms for sample in samples],
        "lengths": phase.timed,
        "peak_reserved_mib": cell.machine.peak_reserved_mib(),
    }


def _at_length(cell: GridCell, length: int) -> GridCell:
    workload = dataclasses.replace(cell.workload, batch=partial(cell.workload.batch, length=length))
    return dataclasses.replace(cell, workload=workload)
