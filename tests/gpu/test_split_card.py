"""The split card behaves as several devices do. If these fail, its other results mean nothing."""

import copy
import os

import pytest
import torch
from torch import nn

from tests.support.parity import assert_same, gradients

pytestmark = pytest.mark.skipif("SPLIT_CARD" not in os.environ, reason="needs `make test-split`")

COUNT = int(os.environ.get("SPLIT_CARD", 0))


def test_the_devices_are_there_and_refuse_to_mix():
    assert torch.cuda.device_count() == COUNT
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=0) + torch.ones(2, device=1)


def test_copies_arrive():
    x = torch.randn(1000, 1000, device=0)
    assert torch.equal(x.to(1).cpu(), x.cpu())
    assert torch.equal(x.t()[::2].to(1).to(0), x.t()[::2])


def test_stock_trains():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)).cuda().double()
    twin, x = copy.deepcopy(model), torch.randn(8, 3, 8, 8, device=0).double()
    nn.DataParallel(model)(x).sum().backward()
    twin(x).sum().backward()
    assert_same(gradients(model), gradients(twin))


def test_the_stand_in_for_nccl_sums_and_broadcasts():
    parts = [torch.arange(4.0, device=index) + index for index in range(COUNT)]
    total = sum(part.cpu() for part in parts)
    torch.cuda.nccl.reduce(parts, parts[0])
    torch.cuda.nccl.broadcast(parts)
    assert_same([part.cpu() for part in parts], [total] * COUNT)


def test_a_graph_replays_on_the_last_device():
    with torch.cuda.device(COUNT - 1):
        x, graph = torch.ones(64, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            y = x * 2
        x += 1
        graph.replay()
        assert y.sum().item() == 256


def test_default_streams_are_separate():
    torch.ones(1, device=1).item()
    with torch.cuda.device(0):
        torch.cuda._sleep(4 * 10**9)
    torch.ones(1, device=1).item()
    assert not torch.cuda.default_stream(0).query(), "device 1 waited for device 0"
    torch.cuda.synchronize(0)
