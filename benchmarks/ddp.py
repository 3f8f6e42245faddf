"""The row "ddp": DistributedDataParallel under torchrun, with NCCL on GPUs and gloo on the CPU.

``launch`` starts the ranks, each of which runs this module.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn

from benchmarks import agreement, subjects
from benchmarks.machine import Gpus, Machine, VirtualDevices
from benchmarks.subjects import GridCell
from benchmarks.timing import MOST_REPEATS, describe
from benchmarks.workloads import FULL, TINY, build_model
from fxdp.cli.bench.timing import FIRST_STEPS, StepTime, time_once

LOOPBACK = "127.0.0.1"


def launch(cell: GridCell) -> dict[str, Any]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={cell.replicas}"]
    torchrun += [f"--master-addr={LOOPBACK}", f"--local-addr={LOOPBACK}", f"--master-port={_free_port()}"]
    switches = [] if cell.machine.first.type == "cuda" else ["--cpu"]
    switches += ["--dropout"] if agreement.dropout_layers(cell.model) else []
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "figures.json")
        command = [*torchrun, "-m", "benchmarks.ddp", cell.name, str(figures), *switches]
        subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
        return json.loads(figures.read_text())


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def run_rank() -> None:
    parser = argparse.ArgumentParser(description="One rank of the row 'ddp' of python -m benchmarks.step.")
    parser.add_argument("model", choices=FULL)
    parser.add_argument("figures", type=Path)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--dropout", action="store_true")
    options = parser.parse_args()

    machine = _join_group(cpu=options.cpu)
    workload = (TINY if options.cpu else FULL)[options.model]
    cell = GridCell(options.model, workload, build_model(workload, machine.first), 1, machine)
    with contextlib.nullcontext() if options.dropout else agreement.dropout_off(cell.model):
        samples = _time_slowest_rank(cell)
    if distributed.get_rank() == 0:
        figures = describe(samples[:FIRST_STEPS], samples[FIRST_STEPS:], machine)  # with this rank's memory alone
        group = {"backend": distributed.get_backend(), "ranks": distributed.get_world_size()}
        options.figures.write_text(json.dumps(figures | group))
    distributed.destroy_process_group()


def _join_group(*, cpu: bool) -> Machine:
    if cpu:
        distributed.init_process_group("gloo")
        return VirtualDevices([torch.device("cpu")])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    distributed.init_process_group("nccl", device_id=device)
    return Gpus([device])


def _time_slowest_rank(cell: GridCell) -> list[StepTime]:
    net = nn.parallel.DistributedDataParallel(cell.model, gradient_as_bucket_view=True)
    step = subjects.criterion_outside(cell, net, cell.new_shard())
    samples = []
    for _ in range(FIRST_STEPS + MOST_REPEATS):  # no time budget: all ranks must take the same number of steps
        distributed.barrier()
        samples.append(time_once(step, cell.machine.synchronize))
    slowest = torch.tensor(samples, device=cell.machine.first)
    distributed.all_reduce(slowest, distributed.ReduceOp.MAX)
    return [StepTime(*times) for times in slowest.tolist()]


if __name__ == "__main__":
    run_rank()
