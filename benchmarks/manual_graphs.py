"""The limit that fxdp aims at: one hand-made CUDA graph per replica, with no guards and no autograd outside it."""

import copy

import torch
from torch import Tensor, nn

from benchmarks.subjects import GridCell, Step, new_optimizer
from benchmarks.workloads import criterion


class _GraphedReplica:
    def __init__(self, model: nn.Module, x: Tensor, target: Tensor, device: torch.device, replicas: int) -> None:
        self.model = copy.deepcopy(model).to(device)
        self.parameters: list[Tensor] = list(self.model.parameters())
        self.x, self.target = x.to(device, copy=True), target.to(device, copy=True)
        self.replicas = replicas
        self.stream = torch.cuda.Stream(device)
        self.cuda_graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                for _ in range(2):  # libraries set themselves up on first use, which a capture forbids
                    self._flat_gradients()
            torch.cuda.synchronize()
            with torch.cuda.graph(self.cuda_graph, stream=self.stream):
                self.gradients = self._flat_gradients()

    def _flat_gradients(self) -> Tensor:
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            loss = criterion(self.model(self.x), self.target) / self.replicas
        return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, self.parameters)])

    def launch(self, x: Tensor, target: Tensor) -> None:
        self.stream.wait_stream(torch.cuda.current_stream(self.x.device))
        with torch.cuda.stream(self.stream):
            self.x.copy_(x)
            self.target.copy_(target)
            self.cuda_graph.replay()

    def join(self) -> None:
        torch.cuda.current_stream(self.x.device).wait_stream(self.stream)


def graphs(cell: GridCell) -> Step:
    x, target = cell.new_batch()
    shards = list(zip(x.chunk(cell.replicas), target.chunk(cell.replicas), strict=True))
    replicas = [
        _GraphedReplica(cell.model, *shard, device, cell.replicas)
        for shard, device in zip(shards, cell.devices, strict=True)
    ]
    first, *others = replicas
    optimizer = new_optimizer(first.model)
    pieces = first.gradients.split([parameter.numel() for parameter in first.parameters])
    for parameter, piece in zip(first.parameters, pieces, strict=True):
        parameter.grad = piece.view_as(parameter)

    @torch.no_grad()
    def step() -> None:
        for other in others:
            torch._foreach_copy_(other.parameters, first.parameters)
        for replica, shard in zip(replicas, shards, strict=True):
            replica.launch(*shard)
        for replica in replicas:
            replica.join()
        for other in others:
            first.gradients.add_(other.gradients.to(first.gradients.device))
        optimizer.step()

    return step
