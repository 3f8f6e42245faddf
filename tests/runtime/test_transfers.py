"""Who sends what to whom: no device carries a multiple of the weights, and a batch takes no detour."""

import pytest
import torch
from torch import nn

import fxdp
from fxdp.virtual import traffic
from tests.support.parity import assert_same, assert_trains_like_one_device, layers, model_of
from tests.support.simulated_graphs import SimulatedEvent

WIDTH = 64


def stack(device):
    return nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))).to(device)


def wide_inputs(rows):
    return {"input": torch.randn(rows, WIDTH), "target": torch.randn(rows, WIDTH)}


@pytest.fixture
def eight_devices(devices):
    with fxdp.virtual_devices(8) as found:
        yield found


@pytest.mark.parametrize("path", ["graphed", "ungraphed", "replica form"])
def test_no_device_receives_the_weights_more_than_once_each_way(eight_devices, simulated_graphs, path):
    def call(net, model, **given):
        traffic.clear()
        return net(**given)

    options = {"cuda_graphs": path == "graphed", "capture": "eager" if path == "replica form" else "graph"}
    net = assert_trains_like_one_device(
        stack, eight_devices, wide_inputs, criterion=nn.MSELoss, call=call, rows=(8,) * 3, **options
    )
    assert (fxdp.report(net).graph_replays > 0) == (path == "graphed")
    weights = sum(parameter.nbytes for parameter in net.parameters())
    assert [round(traffic[index] / weights) for index in range(8)] == [1, 2, 2, 2, 2, 2, 2, 1]


def test_graphs_wait_for_each_bucket_at_its_first_use_and_signal_it_when_complete(
    devices, simulated_graphs, monkeypatch
):
    log = []
    monkeypatch.setattr(SimulatedEvent, "wait", lambda event: log.append(("wait", sum(fxdp.virtual.products.values()))))
    monkeypatch.setattr(SimulatedEvent, "record", lambda e: log.append(("signal", sum(fxdp.virtual.products.values()))))
    net = fxdp.parallelize(stack(devices[0]), devices[:2])
    for _ in range(2):
        net(torch.randn(2, WIDTH))
    # Each comes after another layer's work: four waits on the second replica, and four signals on each.
    assert [kind for kind, _ in log] == ["wait"] * 4 + ["signal"] * 8
    assert len({work for _, work in log}) == len(log)


def test_a_weight_that_backward_reads_late_is_not_overwritten_by_its_gradient(devices, simulated_graphs):
    def forward(self, x):
        return self.a((self.twin(x) @ self.a.weight.detach()).tanh())

    net = assert_trains_like_one_device(model_of(forward, twin=lambda _: nn.Linear(4, 4)), devices, rows=(5,) * 3)
    assert fxdp.report(net).graph_replays > 0


def test_a_batch_on_the_cpu_goes_straight_to_each_device(devices, capture):
    model = nn.Linear(WIDTH, 1).to(devices[0])
    net, x = fxdp.parallelize(model, devices, capture=capture), torch.randn(300, WIDTH)
    net(x)
    traffic.clear()
    out = net(x)
    assert sum(traffic.values()) < x.nbytes / 10
    assert_same(out, model(x.to(devices[0])))


@pytest.mark.parametrize("use", [lambda self, x: x, lambda self, x: x.flip(0), lambda self, x: self.seen.append(x)])
def test_a_batch_on_the_cpu_that_the_model_returns_mixes_or_keeps(devices, use):
    model = model_of(lambda self, x: (layers(self, x), use(self, x)), seen=lambda _: [])(devices[0])
    net = fxdp.parallelize(model, devices, capture="graph")
    for _ in range(3):
        x = torch.randn(6, 4)
        actual = net(x), model.seen[:]
        model.seen.clear()
        assert_same(actual, (model(x.to(devices[0])), model.seen))
        model.seen.clear()
