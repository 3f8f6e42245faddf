"""Profile one fxdp training step of BERT-base on 2 replicas, and print how far its transfers overlap with kernels.

Where the replicas share a GPU this shows the schedule, not the speed of a link. Profiling slows the host's launches, so
the step is queued behind other work: the host is then ahead of the GPU, as it is in a loop that does not wait.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from tabulate import tabulate
from torch import profiler

from benchmarks import subjects
from benchmarks.machine import open_machine
from benchmarks.subjects import GridCell
from benchmarks.timeline import Overlap, overlaps
from benchmarks.workloads import FULL, build_model
from fxdp.cli.bench.timing import FIRST_STEPS

MODEL, REPLICAS = "bert-base", 2
HEAD_START = 12_288  # the side of a matrix, two products of which take a tenth of a second or more
CARGO = {"forward": "weights", "backward": "gradients"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--trace", type=Path, metavar="FILE.json", help="save the Chrome trace here")
    source.add_argument("--read", type=Path, metavar="FILE.json", help="read a saved trace instead; needs no GPU")
    parser.add_argument("--idle", action="store_true", help="start the step on an idle GPU")
    options = parser.parse_args(argv)
    if options.trace and (options.trace.suffix != ".json" or not options.trace.parent.is_dir()):
        parser.error(f"cannot write {options.trace}: name a .json file in a folder that exists")
    if not options.read and not torch.cuda.is_available():
        parser.error("no CUDA GPU is visible: only --read works without one")

    with tempfile.TemporaryDirectory() as folder:
        path = options.read or options.trace or Path(folder, "trace.json")
        if not options.read:
            with open_machine(REPLICAS, cpu=False) as machine:
                print(
                    f"{MODEL}, {REPLICAS} replicas, {machine.describe_placement(REPLICAS)}: {machine.hardware()[0]}\n"
                )
                cell = GridCell(MODEL, FULL[MODEL], build_model(FULL[MODEL], machine.first), REPLICAS, machine)
                record(cell, path, head_start=0 if options.idle else HEAD_START)
        try:
            print(render(overlaps(json.loads(path.read_text())["traceEvents"])))
        except (OSError, KeyError, ValueError) as error:
            sys.exit(f"error: cannot find the overlap in {path.name}: {error}")
    return 0


def record(cell: GridCell, path: Path, head_start: int = 0) -> None:
    step = subjects.fxdp_step(cell, subjects.parallelize(cell, "fxdp"))
    for _ in range(FIRST_STEPS):
        step()
    with profiler.profile(
        activities=profiler.supported_activities() & {profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.CUDA},
        schedule=profiler.schedule(wait=0, warmup=1, active=1, repeat=1),  # the profiler's own first step is slow
        on_trace_ready=lambda done: done.export_chrome_trace(str(path)),
    ) as running:
        for _ in range(2):
            torch.ones(head_start, head_start, device=cell.machine.first).matrix_power(4)
            step()
            cell.machine.synchronize()
            running.step()


def render(found: dict[str, Overlap]) -> str:
    lines = [
        [phase, CARGO[phase], operations, busy / 1e3, overlapped / 1e3, f"{overlapped / busy:.0%}"]
        for phase, (operations, busy, overlapped) in found.items()
    ]
    headers = ["pass", "transfers", "GPU operations", "ms", "ms beside the replicas' kernels", "overlap"]
    return tabulate(lines, headers, tablefmt="github", floatfmt=".2f")


if __name__ == "__main__":
    sys.exit(main())
