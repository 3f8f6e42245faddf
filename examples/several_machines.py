"""One process per machine: fxdp spreads its batch over the local devices, and DDP joins the machines.

    torchrun --nnodes 2 --node-rank $RANK --master-addr $FIRST_MACHINE examples/several_machines.py

To try it on one machine, which needs no GPU:

    torchrun --nproc-per-node 2 examples/several_machines.py
"""

import argparse
import contextlib
import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxdp

STEPS, MICRO_BATCHES, ROWS_PER_PROCESS = 3, 2, 6


def local_devices() -> list[torch.device]:
    """This process's part of the machine's GPUs; two replicas on the CPU if it would get none."""
    rank, processes = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    each = torch.cuda.device_count() // processes
    return [torch.device("cuda", rank * each + index) for index in range(each)] or [torch.device("cpu")] * 2


def train(devices: list[torch.device]) -> None:
    rank, processes = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # every process draws the same batches here, and takes its own rows of them
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
    criterion = nn.CrossEntropyLoss()
    single = copy.deepcopy(model)

    net = DistributedDataParallel(fxdp.parallelize(model, devices, criterion=criterion))

    optimizer = torch.optim.SGD([*net.parameters(), *single.parameters()], lr=0.5)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        for part in range(1, MICRO_BATCHES + 1):
            x, y = torch.randn(processes, ROWS_PER_PROCESS, 16), torch.randint(4, (processes, ROWS_PER_PROCESS))
            # Gradients cross the network once per step.
            with net.no_sync() if part < MICRO_BATCHES else contextlib.nullcontext():
                loss = net(x[rank], target=y[rank])
                (loss / MICRO_BATCHES).backward()
            (criterion(single(x.flatten(0, 1)), y.flatten()) / MICRO_BATCHES).backward()
        optimizer.step()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.6f} on the rows of the first process")

    pairs = zip(model.parameters(), single.parameters(), strict=True)
    if not all(torch.allclose(ours.cpu(), theirs, atol=1e-4) for ours, theirs in pairs):
        sys.exit(f"the weights of process {rank} differ from one device's")
    if rank == 0:
        print(f"{processes} processes with {len(devices)} replicas each: agrees with one device")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--init-method", default="env://", help="where the processes meet, such as file:///shared/job")
    options = parser.parse_args(arguments)
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --nproc-per-node 2 examples/several_machines.py")
    devices = local_devices()
    if devices[0].type == "cuda":
        torch.cuda.set_device(devices[0])
    backend = dist.get_default_backend_for_device(devices[0])
    rank, processes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, options.init_method, rank=rank, world_size=processes)
    try:
        train(devices)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
