"""The project's targets for speed and memory, each judged by its worst measured case."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from benchmarks.results import CellResults, Results, figure, label

Cases = dict[str, float | None]  # by the cell's label; None where a row failed
Measure = Callable[[Results], Cases]
Select = Callable[[CellResults], bool]

NOISE = 1.05


@dataclass(frozen=True)
class Target:
    what: str
    bound: Literal["at least", "at most"]
    limit: float
    cases: Measure


class Verdict(NamedTuple):
    target: Target
    worst: float | None
    where: str
    cases: int
    misses: int


def judge(results: Results) -> list[Verdict]:
    """Targets that nothing was measured for are left out."""
    return [_judge(target, cases) for target in TARGETS if (cases := target.cases(results))]


def _judge(target: Target, cases: Cases) -> Verdict:
    sign = 1 if target.bound == "at least" else -1
    margins = {key: -float("inf") if value is None else sign * (value - target.limit) for key, value in cases.items()}
    where = min(margins, key=margins.__getitem__)
    return Verdict(target, cases[where], where, len(cases), sum(margin < 0 for margin in margins.values()))


def _cells(*models: str, replicas: int | None = None) -> Select:
    return lambda cell: (not models or cell["model"] in models) and replicas in (None, cell["replicas"])


def _each(rows: list[str], value: Callable[[CellResults], float | None], select: Select | None) -> Measure:
    def cases(results: Results) -> Cases:
        found: Cases = {}
        for cell in filter(select, results["cells"]):
            if all(row in cell["rows"] for row in rows):
                if any("error" in cell["rows"][row] for row in rows):
                    found[label(cell)] = None
                elif (measured := value(cell)) is not None:
                    found[label(cell)] = measured
        return found

    return cases


def _ratio(above: str, below: str, select: Select | None = None) -> Measure:
    """Each side is a row's name, then optionally the keys of one of its figures, all joined by dots."""

    def value(cell: CellResults) -> float | None:
        top, bottom = figure(cell, *above.split(".")), figure(cell, *below.split("."))
        return None if top is None or bottom is None else top / bottom

    return _each([above.split(".")[0], below.split(".")[0]], value, select)


def _mean_speed_up(results: Results) -> Cases:
    cases = _ratio("stock", "fxdp", lambda cell: cell["model"] != "mobilenet_v3")(results)
    ratios = [ratio for ratio in cases.values() if ratio is not None]
    if not cases:
        return {}
    return {f"over {len(cases)} cells": statistics.geometric_mean(ratios) if len(ratios) == len(cases) else None}


def _first_seconds(cell: CellResults) -> float | None:
    steps = figure(cell, "fxdp", "first_steps_ms")
    return sum(steps) / 1e3 if steps else None


_start_up = _each(["fxdp"], _first_seconds, _cells("bert-base"))


def _start_up_growth(results: Results) -> Cases:
    seconds = _start_up(results)
    few, many = (seconds.get(label({"model": "bert-base", "replicas": replicas})) for replicas in (2, 8))
    return {"bert-base": many / few} if few and many else {}


def _traffic(results: Results) -> Cases:
    counts = results.get("traffic")
    return {f"{label(counts)}, virtual devices": counts["fxdp_bytes"] / counts["gradient_bytes"]} if counts else {}


TARGETS = [
    Target("Speed-up over stock", "at least", 3.5, _ratio("stock", "fxdp")),
    Target("Its geometric mean, without MobileNetV3", "at least", 7, _mean_speed_up),
    Target("Speed-up over stock with its threads kept", "at least", 2.4, _ratio("stock-threads", "fxdp")),
    Target("Time against hand-made CUDA graphs", "at most", 1.2, _ratio("fxdp", "graphs")),
    Target(
        "Host time with 8 replicas against one eager step on one shard",
        "at most",
        1 / 3,
        _ratio("fxdp.host_ms", "shard", _cells(replicas=8)),
    ),
    Target(
        "Time with `compile=True` against `torch.compile` on the whole batch",
        "at most",
        1.35,
        _ratio("fxdp-compiled", "compiled", _cells("resnet50", "bert-base", "gpt2", replicas=2)),
    ),
    Target(
        "Time of the replica form against stock with its threads kept (1, plus noise)",
        "at most",
        NOISE,
        _ratio("fxdp-replica", "stock-threads"),
    ),
    Target(
        "Speed-up with `sync_batchnorm=True` over stock without it",
        "at least",
        1,
        _ratio("stock", "fxdp-syncbn", _cells("resnet50", replicas=2)),
    ),
    Target(
        "Speed-up of `fxdp.DataParallel` as a share of that of `parallelize`",
        "at least",
        0.8,
        _ratio("fxdp", "fxdp-dropin", _cells("resnet50", "bert-base")),
    ),
    Target("Speed-up of inference over stock", "at least", 3.5, _ratio("stock-inference", "fxdp-inference")),
    Target("Seconds for BERT-base's first three steps", "at most", 15, _start_up),
    Target("Those steps with 8 replicas against 2", "at most", 2, _start_up_growth),
    Target("Bytes that reach the first device against the gradients alone", "at most", 1.01, _traffic),
    Target(
        "Peak memory with CUDA graphs against without",
        "at most",
        1.25,
        _ratio("fxdp.peak_reserved_mib", "fxdp-ungraphed.peak_reserved_mib"),
    ),
    Target(
        "Speed-up over stock with lengths drawn from 8 values",
        "at least",
        2,
        _ratio("stock-varied.drawn.wall_ms", "fxdp-varied.drawn.wall_ms"),
    ),
    Target(
        "Speed-up over stock with a new length on every step",
        "at least",
        2,
        _ratio("stock-varied.new.wall_ms", "fxdp-varied.new.wall_ms"),
    ),
    Target(
        "Traces for all those lengths (one for the first, one for any)",
        "at most",
        2,
        _each(["fxdp-varied"], lambda cell: figure(cell, "fxdp-varied", "traces"), None),
    ),
]
