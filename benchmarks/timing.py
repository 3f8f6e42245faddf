"""How a step is timed."""

import statistics
import time
from typing import NamedTuple

from benchmarks.machine import Machine
from benchmarks.subjects import Step

FIRST_STEPS = 3
SLOW_STEP_MS = 1000
FEWEST_REPEATS, MOST_REPEATS = 2, 15
BUDGET_MS = 2000  # past it, a slow row stops at the repeats that it has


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


def time_first_steps(step: Step, machine: Machine) -> list[float]:
    """Wall milliseconds of the steps that compile, capture and warm up."""
    return [time_once(step, machine).wall_ms for _ in range(FIRST_STEPS)]


def time_steady_steps(step: Step, machine: Machine, first_steps_ms: list[float]) -> dict[str, float | None]:
    machine.reset_peak_memory()
    if min(first_steps_ms) < SLOW_STEP_MS:
        step()  # the allocator may still be growing
    samples: list[Sample] = []
    while len(samples) < FEWEST_REPEATS or (
        len(samples) < MOST_REPEATS and sum(sample.wall_ms for sample in samples) < BUDGET_MS
    ):
        samples.append(time_once(step, machine))
    return {
        "wall_ms": statistics.median(sample.wall_ms for sample in samples),
        "host_ms": statistics.median(sample.host_ms for sample in samples),
        "repeats": len(samples),
        "peak_reserved_mib": machine.peak_reserved_mib(),
    }
