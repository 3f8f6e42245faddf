"""Saying which way was fastest, and why if that was one device."""

import math

from fxdp.cli.bench.steps import AS_PIPELINE, AS_REPLICAS, FXDP, Timing
from fxdp.cli.running import DeviceChoice
from fxdp.passes.analysis.work import LITTLE_SPREAD

_HOST_BOUND = 0.8  # the share of a step that has passed when its last launch is made


def verdict(ours: Timing, one: Timing, choice: DeviceChoice) -> str:
    """Which of the two was faster, and the cause if that was one device."""
    if ours.median < one.median:
        return f"fxdp is {one.median / ours.median:.2f} times as fast as one device."
    return f"One device is {ours.median / one.median:.2f} times as fast as fxdp here. {_cause(ours, choice)}"


def better_way(timings: dict[str, Timing]) -> list[str]:
    """A sentence on replicas against a pipeline, if both were tried and one of them ran."""
    other = next((name for name in (AS_PIPELINE, AS_REPLICAS) if name in timings), None)
    if other is None:
        return []
    times = {name: math.inf if timings[name].error else timings[name].median for name in (FXDP, other)}
    best, worst = sorted(times, key=times.__getitem__)
    if times[best] == math.inf:
        return []
    is_pipeline = (best == other) == (other == AS_PIPELINE)
    winner, loser = ("A pipeline is", "replicas") if is_pipeline else ("Replicas are", "a pipeline")
    found = (
        "the only way that runs"
        if times[worst] == math.inf
        else f"{times[worst] / times[best]:.2f} times as fast as {loser}"
    )
    return [f"{winner} {found}." + f" To get that, pass pipeline={is_pipeline}." * (best == other)]


def _cause(ours: Timing, choice: DeviceChoice) -> str:
    report = ours.report
    assert report is not None
    if report.is_pipeline and report.form == "single":
        return f"The pipeline's devices took turns: {report.reason}."
    if report.form == "single":
        return "fxdp used only the first device, and adds the cost of its own checks."
    if report.spread is not None and report.spread < LITTLE_SPREAD:
        return (
            f"Only {report.spread:.0%} of the multiply-adds are spread. The report command says what is not, and why."
        )
    if choice.gpus < len(choice.devices):
        sharers = "layers" if report.is_pipeline else "replicas"
        return f"The {sharers} share {'a GPU' if choice.gpus else 'the CPU'}, so their work adds up."
    if ours.host >= _HOST_BOUND * ours.median:
        found = f"The GPUs wait for Python, which takes {ours.host:.1f} of the step's {ours.median:.1f} ms"
        if not report.graph_replays:
            return f"{found}: without CUDA graphs it launches each kernel once per GPU. A larger batch would hide that."
        return f"{found}. A larger batch would hide that."
    if report.is_pipeline:
        return "The GPUs wait for each other's shards. A larger batch would help, or shares that balance their work."
    return (
        "The GPUs have too little work to hide the copies between them, which carry the results and "
        f"{ours.trained_bytes / 1e6:,.0f} MB each of weights and gradients. A larger batch or faster links would help."
        if ours.trained_bytes
        else "The GPUs have too little work to hide the copies of the batch and the results. A larger batch may help."
    )
