"""Timing a row: its first steps, its steady ones, and its memory."""

import math
import statistics
from functools import partial
from typing import Any

from benchmarks.machine import Machine
from benchmarks.subjects import Step
from fxdp.cli.bench.timing import FIRST_STEPS, StepTime, repeat, time_once

SLOW_STEP_MS = 1000
MOST_REPEATS = 15
BUDGET_MS = 1200  # past it, a slow row stops at the repeats that it has
ROUNDS, TURN_MS = 5, 150


def time_step(step: Step, machine: Machine, *, compiles: bool) -> dict[str, Any]:
    """Time the steps that compile, capture and warm up, then the steady ones."""
    machine.reset_peak_memory()
    first = [time_once(step, machine.synchronize) for _ in range(FIRST_STEPS)]
    if not compiles and min(sample.wall_ms for sample in first) > SLOW_STEP_MS:
        first, steady = first[:1], first[1:]  # one step has warmed it up, and more would take minutes
    else:
        steady = _time_steady_steps(step, machine)
    return describe(first, steady, machine)


def time_in_turns(steps: dict[str, Step], machine: Machine) -> dict[str, dict[str, Any]]:
    """Time warm steps in short turns, so that a host whose speed drifts slows them all alike."""
    samples: dict[str, list[StepTime]] = {row: [] for row in steps}
    for _ in range(ROUNDS):
        for row, step in steps.items():
            turn = repeat(partial(time_once, step, machine.synchronize), TURN_MS, most=math.inf, fewest=1)
            samples[row] += turn[1:] or turn  # the first finds the caches cold
    return {row: _medians(found) for row, found in samples.items()}


def _medians(samples: list[StepTime]) -> dict[str, Any]:
    return {
        "wall_ms": statistics.median(sample.wall_ms for sample in samples),
        "host_ms": statistics.median(sample.host_ms for sample in samples),
        "repeats": len(samples),
    }


def describe(first: list[StepTime], steady: list[StepTime], machine: Machine) -> dict[str, Any]:
    return {
        "first_steps_ms": [sample.wall_ms for sample in first],
        **_medians(steady),
        "peak_reserved_mib": machine.peak_reserved_mib(),
    }


def _time_steady_steps(step: Step, machine: Machine) -> list[StepTime]:
    machine.empty_cache()  # of what only the first steps needed
    machine.reset_peak_memory()
    step()  # the allocator grows again
    return repeat(partial(time_once, step, machine.synchronize), BUDGET_MS, MOST_REPEATS)
