"""The host launches one island after another without waiting for a device, unless it must compare weights."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdp
from fxdp import _torch
from fxdp.forms.islands.scope import Scope
from fxdp.runtime.cuda_graphs.segment import Segment
from fxdp.virtual import dispatch
from tests.support.costs import use_gpu_costs
from tests.support.parity import assert_same, gradients

WIDTH, LAYERS = 16, 3
WAITING = {"aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select"}


class Opened(nn.Module):
    def __init__(self, waits=False):
        super().__init__()
        self.layers, self.waits = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)), waits

    def forward(self, x):
        print(end="")
        for layer in self.layers:
            x = x + F.gelu(layer(x))
            if self.waits:
                x.sum().item()
        return x.square().mean()


@pytest.fixture
def events(monkeypatch, simulated_graphs):
    """In order, "f" or "b" for each replay of a forward or backward, and "w" wherever a host would wait for a GPU."""
    found, wrap = [], dispatch._HostAliases.wrap

    def note_wait(aliases, value, device):
        kinds = {own.type for own in (device, *aliases.devices)}
        crosses = aliases.signature.name in _torch.COPIES and kinds == {"cpu", "vdev"}
        found.extend("w" * (crosses or aliases.signature.name in WAITING))
        return wrap(aliases, value, device)

    monkeypatch.setattr(dispatch._HostAliases, "wrap", note_wait)
    for name in ("forward", "backward"):
        replay = getattr(Segment, name)
        monkeypatch.setattr(Segment, name, lambda *args, own=replay: found.append(own.__name__[0]) or own(*args))
    return found


def events_of_a_step(model, devices, events):
    net, x = fxdp.parallelize(model, devices[:2]), torch.randn(6, 32, WIDTH).to(devices[0]).requires_grad_()
    for _ in range(4):
        with torch.no_grad():
            for weight in model.parameters():
                if weight.grad is not None:
                    weight -= 0.1 * weight.grad
        model.zero_grad()
        events.clear()
        (loss := net(x)).backward()
    order, actual = "".join(events), (loss, gradients(model))
    model.zero_grad()
    (loss := model(x)).backward()
    assert_same(actual, (loss, gradients(model)))
    return order


@pytest.mark.parametrize("plain_bytes", [2**20, 2**10], ids=["plain results", "lazy results"])
def test_no_wait_comes_between_islands(devices, events, monkeypatch, plain_bytes):
    use_gpu_costs(monkeypatch.setattr, island_multiply_adds=0, lazy_function_bytes=0, plain_bytes=plain_bytes)
    assert events_of_a_step(Opened().to(devices[0]), devices, events) == "ff" * LAYERS + "bb" * LAYERS


def test_the_models_own_waits_are_the_only_ones(devices, events, monkeypatch):
    use_gpu_costs(monkeypatch.setattr, island_multiply_adds=0)
    assert events_of_a_step(Opened(waits=True).to(devices[0]), devices, events) == "ffw" * LAYERS + "bb" * LAYERS


def test_large_frozen_weights_are_compared_once_their_island_is_launched(devices, events, monkeypatch):
    use_gpu_costs(monkeypatch.setattr, island_multiply_adds=0, compared_bytes=4 * WIDTH**2)
    order = events_of_a_step(Opened().to(devices[0]).requires_grad_(False), devices, events)
    assert order == "ffw" * LAYERS + "wbb" * LAYERS


def test_an_ordinary_function_is_examined_once_in_a_call(devices, monkeypatch):
    examined, intercept = [], Scope._intercept
    monkeypatch.setattr(Scope, "_intercept", lambda *args: examined.append(args[1]) or intercept(*args))
    fxdp.parallelize(Opened().to(devices[0]), devices)(torch.randn(6, WIDTH).to(devices[0]))
    assert examined.count(F.gelu) == 1
