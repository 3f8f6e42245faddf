"""A head with a result for each feature map is replayed, and a backward from some results is still one device's."""

import pytest
import torch
from torch import nn

import fxdp
from fxdp.runtime.cuda_graphs.replay import Replay
from tests.support.costs import SPREAD_ALL, change_costs
from tests.support.parity import assert_trains_like_one_device, model_of


@pytest.fixture(autouse=True)
def small_islands(monkeypatch):
    change_costs(monkeypatch.setattr, **SPREAD_ALL)


def pyramid(self, x):
    fine = self.a(x).tanh()
    coarse = self.b(fine).repeat(1, 2)[:, :4].sin()
    return [fine.cos(), coarse, coarse.square()]


def head(self, maps):
    return [self.b(own).sigmoid() for own in maps]


class Doubled(torch.autograd.Function):
    """Takes zeros for a gradient that is missing."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def detector(device, between, used):
    def forward(self, x):
        print(end="")
        maps = self.pyramid(x)
        given = between(self, maps)
        results = self.head(given)
        self.hooked = []
        for number, own in enumerate([*maps, *given] if used else ()):
            own.register_hook(lambda grad, number=number: self.hooked.append((number, grad.sum().item() * 0)))
        return [results[number] for number in used or range(len(results))]

    parts = {
        "pyramid": lambda _: model_of(pyramid)(device),
        "head": lambda _: model_of(head)(device),
        "scale": lambda _: nn.Parameter(torch.ones(4)),
    }
    return model_of(forward, **parts)(device)


def replays_the_head(devices, monkeypatch, between=lambda self, maps: maps, used=()):
    """Compare with one device, and say whether the last step has replayed the head."""
    sizes, join = [], Replay.join
    monkeypatch.setattr(
        Replay, "join", lambda self, launch, *rest: sizes.extend(launch.weights) or join(self, launch, *rest)
    )
    net = assert_trains_like_one_device(
        lambda device: detector(device, between, used),
        devices,
        rows=(6,) * 4,
        capture="auto",
        observe=lambda model: sorted(model.hooked),
    )
    assert fxdp.report(net).graph_replays
    return any(weight is net.module.head.b.weight for weight in sizes)


@pytest.mark.parametrize("used", [(), (0,)], ids=["all", "first"])
def test_a_head_behind_an_island_is_replayed(graph_devices, monkeypatch, all_lazy, used):
    assert replays_the_head(graph_devices, monkeypatch, used=used)


def test_the_hooks_of_a_map_that_the_head_does_not_get_are_skipped(graph_devices, monkeypatch):
    assert replays_the_head(graph_devices, monkeypatch, lambda self, maps: maps[::2], used=(0,))


def test_a_head_behind_the_models_own_code_is_not_replayed(graph_devices, monkeypatch):
    between = lambda self, maps: [maps[0], Doubled.apply(maps[1] * self.scale).clone()]  # noqa: E731
    assert not replays_the_head(graph_devices, monkeypatch, between, used=(0,))


def test_towers_behind_a_head_can_each_have_a_backward(graph_devices):
    def towers(self, x):
        return [self.a(x).tanh(), self.c(x).flip(0).tanh()]

    def forward(self, x):
        print(end="")
        return self.head(self.towers(x))

    def call(net, model, x):
        first, second = net(x)
        first.sum().backward()
        return second

    device = graph_devices[0]
    parts = {"towers": model_of(towers, c=lambda _: nn.Linear(4, 4)), "head": model_of(head)}
    build = model_of(forward, **{name: lambda _, own=own: own(device) for name, own in parts.items()})
    assert_trains_like_one_device(build, graph_devices, rows=(6,) * 4, capture="auto", call=call)
