"""Weights keep their class and their Python attributes in every replica, as quantized layers need."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdp
from tests.support.parity import assert_same, backward_from, gradients, layers, model_of
from tests.support.quantized import skip_compilation

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:fxdp c")]

WRAPPERS = {
    "auto": fxdp.parallelize,
    "eager": lambda model, devices: fxdp.parallelize(model, devices, capture="eager"),
    "drop-in": fxdp.DataParallel,
    "functional": lambda model, devices: lambda x: fxdp.data_parallel(model, x, devices),
}


@pytest.fixture(params=WRAPPERS)
def wrap(request):
    return WRAPPERS[request.param]


@pytest.fixture
def cards(request):
    """Two GPUs where there are two, else replicas on one, else virtual devices."""
    if torch.cuda.is_available():
        return [torch.device("cuda", 0), torch.device("cuda", min(1, torch.cuda.device_count() - 1))]
    return request.getfixturevalue("devices")


def assert_like_one_device(wrap, build, devices, width=4, dtype=torch.float32, between=None, tolerance=1e-4):
    runs = []
    for make in (lambda model: wrap(model, devices), lambda model: model):
        torch.manual_seed(0)
        model = build(devices[0])
        net, steps = make(model), []
        for step, rows in enumerate((6, 6, 6, 7)):
            if between:
                between(model, step)
            model.zero_grad()
            x = torch.randn(rows, width).to(devices[0], dtype).requires_grad_()
            backward_from(output := net(x))
            steps.append((output, x.grad, gradients(model)))
        runs.append(steps)
    assert_same(*runs, tolerance=tolerance)


def test_the_attributes_of_a_parameter(cards, wrap):
    def forward(self, x):
        weight = self.b.weight
        return layers(self, x) * getattr(weight, "gain", 1) + weight.state.shift

    def between(model, step):
        model.b.weight.state = types.SimpleNamespace(shift=torch.full((3,), step + 1.0, device=cards[0]))
        model.b.weight.gain = 2 + step // 2

    assert_like_one_device(wrap, model_of(forward), cards, between=between)


@pytest.mark.parametrize("name", ["eager", "functional"])
def test_an_attribute_that_a_parameter_gets_later(cards, name):
    def between(model, step):
        if step:
            model.b.bias.gain = step + 1

    build = model_of(lambda self, x: layers(self, x) * getattr(self.b.bias, "gain", 1))
    assert_like_one_device(WRAPPERS[name], build, cards, between=between)


class WithoutCopy(nn.Parameter):
    def to(self, device, dtype=None, non_blocking=False):
        assert device == self.device, "this would move attributes that the original needs"
        return self


class Quantized(WithoutCopy):
    def dequantized(self):
        return self.data.float() * self.scales


class Scaled(WithoutCopy):
    def scaled(self):
        return self * self.gain


def test_subclasses_with_their_own_to(cards, wrap):
    def build(device):
        model = model_of(lambda self, x: self.b(F.linear(x, self.packed.dequantized(), self.shift.scaled())))(device)
        model.packed = Quantized(torch.randint(9, (4, 4), dtype=torch.int8).to(device), requires_grad=False)
        model.shift = Scaled(torch.randn(4).to(device))
        model.packed.scales, model.shift.gain = torch.rand(4).to(device), 3
        return model

    assert_like_one_device(wrap, build, cards)


@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(cards, wrap, bits, monkeypatch):
    skip_compilation(monkeypatch)
    layers = pytest.importorskip("bitsandbytes.nn")

    def build(device):
        options = {"compute_dtype": torch.float16} if bits == 4 else {"has_fp16_weights": False}
        quantized = (layers.Linear4bit if bits == 4 else layers.Linear8bitLt)(64, 64, **options)
        return nn.Sequential(quantized, nn.Tanh(), nn.Linear(64, 3)).half().to(device)

    assert_like_one_device(wrap, build, cards, width=64, dtype=torch.float16, tolerance=2e-2)
