"""How a step is timed."""

import statistics
import time
from typing import Any, NamedTuple

from benchmarks.machine import Machine
from benchmarks.subjects import Step

FIRST_STEPS = 3
SLOW_STEP_MS = 1000
FEWEST_REPEATS, MOST_REPEATS = 3, 15
BUDGET_MS = 1200  # past it, a slow row stops at the repeats that it has
ROUNDS, TURN_MS = 5, 150


class Sample(NamedTuple):
    wall_ms: float  # until the devices have finished
    host_ms: float  # until the call returns


def time_once(step: Step, machine: Machine) -> Sample:
    machine.synchronize()
    start = time.perf_counter()
    step()
    returned = time.perf_counter()
    machine.synchronize()
    return Sample(1e3 * (time.perf_counter() - start), 1e3 * (returned - start))


def time_step(step: Step, machine: Machine, *, compiles: bool) -> dict[str, Any]:
    """Time the steps that compile, capture and warm up, then the steady ones."""
    machine.reset_peak_memory()
    first = [time_once(step, machine) for _ in range(FIRST_STEPS)]
    if not compiles and min(sample.wall_ms for sample in first) > SLOW_STEP_MS:
        first, steady = first[:1], first[1:]  # one step has warmed it up, and more would take minutes
    else:
        steady = _time_steady_steps(step, machine)
    return describe(first, steady, machine)


def time_in_turns(steps: dict[str, Step], machine: Machine) -> dict[str, dict[str, Any]]:
    """Time warm steps in short turns, so that a host whose speed drifts slows them all alike."""
    samples: dict[str, list[Sample]] = {row: [] for row in steps}
    for _ in range(ROUNDS):
        for row, step in steps.items():
            turn = [time_once(step, machine)]
            while sum(sample.wall_ms for sample in turn) < TURN_MS:
                turn.append(time_once(step, machine))
            samples[row] += turn[1:] or turn  # the first finds the caches cold
    return {row: _medians(found) for row, found in samples.items()}


def _medians(samples: list[Sample]) -> dict[str, Any]:
    return {
        "wall_ms": statistics.median(sample.wall_ms for sample in samples),
        "host_ms": statistics.median(sample.host_ms for sample in samples),
        "repeats": len(samples),
    }


def describe(first: list[Sample], steady: list[Sample], machine: Machine) -> dict[str, Any]:
    return {
        "first_steps_ms": [sample.wall_ms for sample in first],
        **_medians(steady),
        "peak_reserved_mib": machine.peak_reserved_mib(),
    }


def _time_steady_steps(step: Step, machine: Machine) -> list[Sample]:
    machine.empty_cache()  # of what only the first steps needed
    machine.reset_peak_memory()
    step()  # the allocator grows again
    samples: list[Sample] = []
    while len(samples) < FEWEST_REPEATS or (
        len(samples) < MOST_REPEATS and sum(sample.wall_ms for sample in samples) < BUDGET_MS
    ):
        samples.append(time_once(step, machine))
    return samples
