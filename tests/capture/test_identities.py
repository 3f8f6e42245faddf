"""A trace that relies on one particular object does not serve a model that has another in its place."""

import functools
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


def setting(first, second):
    first.factor = 3.0
    return second.factor


def appending(first, second):
    first.append(1)
    return len(second)


# A function that makes an object, and a number that depends on whether two such objects are one.
PAIRS = {
    "an attribute is set": (lambda: Scale(2.0), setting),
    "a list grows": (list, appending),
    "modules are compared": (nn.ReLU, lambda first, second: first in [second]),
    "functions with one code": (lambda: scaled_by(2), lambda first, second: first is second),
    "functions as keys": (lambda: scaled_by(2), lambda first, second: len({first: 1, second: 2})),
    "tuples": (lambda: tuple(range(2)), lambda first, second: first is second),
}


@pytest.mark.parametrize("name", PAIRS)
def test_two_objects_become_one_in_a_second_model_and_two_again(devices, name):
    make, number = PAIRS[name]

    def forward(self, x):
        return self.a(x) * (1 + number(*self.part))

    train(devices, forward, lambda: [[make(), make()]])
    assert fxdp.report(train(devices, forward, lambda: [[make()] * 2, [make(), make()]])).form == "graph"


def test_partials_are_equal_only_if_they_are_one(devices):
    def parts():
        return [[functools.partial(max, 1)] * 2, [functools.partial(max, 1) for _ in range(2)]]

    train(devices, lambda self, x: self.a(x) * (1 + (self.part[0] == self.part[1])), parts)


def test_a_copied_layer_comes_to_share_the_object_that_forward_changes(devices):
    def build(device):
        model = Net(forward)
        model.state, model.layers = Scale(1.0), nn.Sequential(*(Net(scaled) for _ in range(4)))
        for layer in model.layers:
            layer.state = Scale(2.0)
        return model.to(device)

    def scaled(self, x):
        return self.a(x) * self.state.factor

    def forward(self, x):
        self.state.factor = 3.0
        return self.layers(x)

    def share(model, step):
        model.state.factor = 2.0
        model.layers[3].state = model.state if step else model.layers[3].state

    assert_trains_like_one_device(build, devices[:2], rows=(7, 7), between=share)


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
