"""Timing a step, for ``bench`` and for the project's own benchmarks."""

import time
from collections.abc import Callable
from typing import NamedTuple

FIRST_STEPS = 3  # the first traces, and the second captures CUDA graphs
FEWEST_REPEATS = 3


class StepTime(NamedTuple):
    """The time of one step."""

    wall_ms: float  # until the devices have finished
    host_ms: float  # until the call returns


def time_once(step: Callable[[], None], synchronize: Callable[[], None]) -> StepTime:
    """Time ``step`` on idle devices. ``synchronize`` waits for them."""
    synchronize()
    start = time.perf_counter()
    step()
    returned = time.perf_counter()
    synchronize()
    return StepTime(1e3 * (time.perf_counter() - start), 1e3 * (returned - start))


def repeat(take: Callable[[], StepTime], budget_ms: float, most: float, fewest: int = FEWEST_REPEATS) -> list[StepTime]:
    """Take ``fewest`` samples, and then more up to ``most``, until their times add up to ``budget_ms``."""
    samples: list[StepTime] = []
    while len(samples) < fewest or (len(samples) < most and sum(sample.wall_ms for sample in samples) < budget_ms):
        samples.append(take())
    return samples
