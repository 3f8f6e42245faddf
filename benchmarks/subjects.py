"""The rows of the benchmark: ways to take one step."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import fxdp
from benchmarks.machine import Machine
from benchmarks.workloads import Batch, TrainingJob, criterion

Step = Callable[[], None]

FXDP_OPTIONS: dict[str, dict[str, Any]] = {
    "fxdp": {},
    "fxdp-dropin": {},
    "fxdp-replica": {"capture": "eager"},
    "fxdp-ungraphed": {"cuda_graphs": False},
    "fxdp-syncbn": {"sync_batchnorm": True},
    "fxdp-compiled": {"compile": True},
    "fxdp-inference": {"criterion": None},
    "fxdp-varied": {},
}


@dataclass(frozen=True)
class GridCell:
    """One model on one number of replicas. All its rows share the model."""

    name: str
    workload: TrainingJob
    model: nn.Module
    replicas: int
    machine: Machine

    @property
    def devices(self) -> list[torch.device]:
        return self.machine.place(self.replicas)

    def new_batch(self) -> Batch:
        return self.workload.batch(self.replicas * self.workload.rows_per_replica, self.machine.first)

    def new_shard(self) -> Batch:
        return self.workload.batch(self.workload.rows_per_replica, self.machine.first)


def new_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=1e-5, fused=True)


def training_step(cell: GridCell, compute_loss: Callable[[], Tensor]) -> Step:
    optimizer = new_optimizer(cell.model)

    def step() -> None:
        optimizer.zero_grad()
        with cell.machine.autocast():
            loss = compute_loss()
        loss.backward()
        optimizer.step()

    return step


def parallelize(cell: GridCell, row: str) -> nn.Module:
    if row == "fxdp-dropin":
        return fxdp.DataParallel(cell.model, cell.devices)
    options = {"criterion": criterion, "sync_batchnorm": False}  # as in the rows that it is compared with
    return fxdp.parallelize(cell.model, devices=cell.devices, **options | FXDP_OPTIONS[row])


def fxdp_step(cell: GridCell, net: nn.Module) -> Step:
    x, target = cell.new_batch()
    return training_step(cell, lambda: loss_of(net, x, target))


def loss_of(net: nn.Module, x: Tensor, target: Tensor) -> Tensor:
    return criterion(net(x), target) if isinstance(net, nn.DataParallel) else net(x, target=target)


def criterion_outside(cell: GridCell, net: nn.Module, batch: Batch) -> Step:
    x, target = batch
    return training_step(cell, lambda: criterion(net(x), target))


def stock(cell: GridCell) -> Step:
    return criterion_outside(cell, nn.DataParallel(cell.model, cell.devices), cell.new_batch())


def stock_threads(cell: GridCell) -> Step:
    return criterion_outside(cell, _ThreadsKept(cell), cell.new_batch())


def whole(cell: GridCell) -> Step:
    return criterion_outside(cell, cell.model, cell.new_batch())


def shard(cell: GridCell) -> Step:
    return criterion_outside(cell, cell.model, cell.new_shard())


def compiled(cell: GridCell) -> Step:
    net: Any = torch.compile(cell.model, mode="reduce-overhead", dynamic=False)
    return criterion_outside(cell, net, cell.new_batch())


@contextlib.contextmanager
def evaluating(cell: GridCell) -> Iterator[None]:
    with cell.machine.autocast():
        # With BatchNorm's initial statistics the outputs can vanish in fp16, which would leave nothing to check.
        torch.optim.swa_utils.update_bn([cell.new_shard()], cell.model)
    cell.model.eval()
    try:
        yield
    finally:
        cell.model.train()


def inference_step(cell: GridCell, net: nn.Module) -> Step:
    x, _ = cell.new_batch()

    def step() -> None:
        with torch.no_grad(), cell.machine.autocast():
            net(x)

    return step


def stock_inference(cell: GridCell) -> Step:
    return inference_step(cell, nn.DataParallel(cell.model, cell.devices))


class _ThreadsKept(nn.DataParallel):
    """Stock with its threads kept. It starts new ones on each call, which can cost more than all else."""

    def __init__(self, cell: GridCell) -> None:
        super().__init__(cell.model, cell.devices)
        self.machine = cell.machine
        self.workers = [ThreadPoolExecutor(1) for _ in cell.devices]

    def parallel_apply(self, replicas: Sequence[nn.Module], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        def work(index: int) -> Any:
            with torch.accelerator.device_index(self.device_ids[index]), self.machine.autocast():
                return replicas[index](*inputs[index], **kwargs[index])

        jobs = [self.workers[index].submit(work, index) for index in range(len(replicas))]
        return [job.result() for job in jobs]
