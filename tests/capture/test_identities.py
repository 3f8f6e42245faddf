"""A trace that relies on one particular object does not serve a model that has another in its place."""

import gc
import math
import types
import weakref

import pytest
import torch
from torch import nn

import fxdp
from fxdp import libraries
from fxdp.declared import registry
from tests.support.parity import assert_trains_like_one_device

CONFIG = types.SimpleNamespace(scale=2.0)
ON, OFF = object(), object()


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.body = nn.Linear(4, 4), body

    def forward(self, x):
        return self.body(self, x)


def with_config(self, x):
    return self.a(x) * CONFIG.scale * self.part.scale


def applying(self, x):
    return self.part(self.a(x))


def changing_the_first(self, x):
    first, second = self.part
    first.scale = 3.0
    return self.a(x) * second.scale


def scaled_by(factor):
    return lambda x: x * factor


def declared(function):
    return fxdp.per_sample(function, in_dims=0)


class Scale:
    def __init__(self, factor):
        self.factor = factor

    @torch.compiler.assume_constant_result
    def read(self):
        return self.factor


@torch.compiler.assume_constant_result
def total(tensor):
    return float(tensor.sum())


@pytest.fixture(autouse=True)
def no_declarations_left(monkeypatch):
    libraries.load()
    for table in ("_by_target", "_by_callee"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))


# A forward, and a function that makes the first model's part and the second one's.
CASES = {
    "a global": (with_config, lambda: (CONFIG, types.SimpleNamespace(scale=3.0))),
    "allow_in_graph": (applying, lambda: [torch.compiler.allow_in_graph(scaled_by(n)) for n in (2, 3)]),
    "assume_constant_result": (lambda self, x: self.a(x) * self.part.read(), lambda: (Scale(2), Scale(3))),
    "a module's text": (lambda self, x: self.a(x) * len(str(self.part)), lambda: (nn.Softmax(1), nn.Softmax(-1))),
    "a sentinel": (lambda self, x: self.a(x) * (1 + (self.part is ON)), lambda: (OFF, ON)),
    "is_leaf": (
        lambda self, x: self.a(x) * (1 + self.part.is_leaf),
        lambda: (leaf := torch.ones(1, requires_grad=True), leaf + 1),
    ),
    "per_sample": (applying, lambda: [declared(scaled_by(n)) for n in (2, 3)]),
}


def train(devices, forward, parts):
    """Train one model for a step with each of the parts, which ``parts`` makes anew for the twin."""

    def build(device):
        return Net(forward).to(device)

    def edit(model, step):
        model.part = parts()[step]

    rows = [7] * len(parts())
    return assert_trains_like_one_device(build, devices[:2], rows=rows, between=edit, capture="auto")


@pytest.mark.parametrize("name", CASES)
def test_another_object_in_a_second_model_or_after_an_edit(devices, name):
    forward, make = CASES[name]
    first, second = make()
    train(devices, forward, lambda: [first])
    assert fxdp.report(train(devices, forward, lambda: [second, first])).form == "graph"


def test_two_objects_that_are_one_in_a_second_model(devices):
    train(devices, changing_the_first, lambda: [[types.SimpleNamespace(scale=2.0) for _ in range(2)]])
    train(devices, changing_the_first, lambda: [[types.SimpleNamespace(scale=2.0)] * 2])


@pytest.mark.parametrize("pair", [((1,), (1.0,)), ((0.0,), (-0.0,))], ids=str)
def test_numbers_that_are_equal_but_not_the_same_in_a_second_model(devices, pair):
    def forward(self, x):
        (number,) = self.part
        return self.a(x) * (2 if isinstance(number, int) else 3) * math.copysign(1, number)

    for part in pair:
        train(devices, forward, lambda part=part: [part])


def test_a_result_that_is_assumed_constant_follows_a_tensor(devices):
    train(devices, lambda self, x: self.a(x) * total(self.part), lambda: [torch.ones(2), torch.ones(2) * 2])


def test_a_class_that_refers_to_a_model_does_not_keep_it_alive(devices):
    def build():
        model = Net(applying).to(devices[0])
        model.part = type("Part", (), {"__call__": lambda _, x: model.a(x)})()
        fxdp.parallelize(model, devices[:2])(torch.randn(4, 4).to(devices[0]))
        return weakref.ref(model)

    watched = build()
    gc.collect()
    assert watched() is None
