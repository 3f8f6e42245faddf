"""Reading from a Chrome trace of torch.profiler how far fxdp's transfers overlap with the replicas' kernels."""

from collections.abc import Iterable
from typing import Any, NamedTuple

Event = dict[str, Any]
Interval = tuple[float, float]

ANNOTATIONS = {"forward": "fxdp::send_weights", "backward": "fxdp::sum_gradients"}
_HOST_CALLS = ("cuda_runtime", "cuda_driver")
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


class Overlap(NamedTuple):
    operations: int
    busy_us: float  # while at least one transfer runs
    overlapped_us: float  # while a replica's kernel runs too


def overlaps(events: list[Event]) -> dict[str, Overlap]:
    """How far transfers overlap with kernels: the weights' in forward, and the gradients' in backward."""
    calls = [event for event in events if event.get("cat") in _HOST_CALLS]
    plain_calls = [call for call in calls if not _launches_cuda_graph(call)]
    replicas = union(_device_work(events, filter(_launches_cuda_graph, calls)))
    if not replicas:
        raise ValueError("the trace has no kernel that a CUDA graph launched")
    found = {}
    for phase, name in ANNOTATIONS.items():
        ranges = [event for event in events if event.get("cat") == "user_annotation" and event["name"] == name]
        inside = [call for call in plain_calls if any(_encloses(outer, call) for outer in ranges)]
        transfers = _device_work(events, inside)
        if not transfers:
            raise ValueError(f"the trace has {len(ranges)} ranges named {name}, and no GPU work launched inside one")
        found[phase] = Overlap(len(transfers), covered(transfers), shared(transfers, replicas))
    return found


def union(intervals: Iterable[Interval]) -> list[Interval]:
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


def covered(intervals: Iterable[Interval]) -> float:
    return sum(end - start for start, end in union(intervals))


def shared(some: list[Interval], others: list[Interval]) -> float:
    return max(0.0, covered(some) + covered(others) - covered(some + others))  # rounding can dip below zero


def _launches_cuda_graph(call: Event) -> bool:
    return call["name"].startswith(("cudaGraphLaunch", "cuGraphLaunch"))


def _encloses(outer: Event, call: Event) -> bool:
    same_thread = (outer["pid"], outer["tid"]) == (call["pid"], call["tid"])
    return same_thread and outer["ts"] <= call["ts"] <= outer["ts"] + outer["dur"]


def _device_work(events: list[Event], calls: Iterable[Event]) -> list[Interval]:
    correlations = {call["args"]["correlation"] for call in calls}
    return [
        (event["ts"], event["ts"] + event["dur"])
        for event in events
        if event.get("cat") in _DEVICE_WORK and event["args"]["correlation"] in correlations
    ]
