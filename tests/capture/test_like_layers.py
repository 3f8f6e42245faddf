"""A trace copies what it has made of one layer for each further like one, and only where that is exact."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp import _torch
from tests.support.parity import assert_trains_like_one_device

LAYERS = 5
SCALES, SETTINGS = {}, type("Settings", (), {})()
SETTINGS.scale = 1.0
WEAK_SCALES = weakref.WeakKeyDictionary()
counter = 0


class Negating(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Layer(nn.Module):
    def __init__(self, number, body):
        super().__init__()
        self.linear, self.number, self.body, self.scale = nn.Linear(4, 4), number, body, 1.5
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.body(self, x)


class Stack(nn.Module):
    def __init__(self, body, between):
        super().__init__()
        self.layers, self.between = nn.ModuleList(Layer(number, body) for number in range(LAYERS)), between

    def forward(self, x):
        x = x * 2
        for number, layer in enumerate(self.layers):
            self.between(number, layer)
            x = layer(x)
        return x


def plain(self, x):
    self.calls.add_(1)
    return self.linear(x).tanh() * self.scale + x.reshape(len(x), 2, 2).flatten(1)


@pytest.fixture
def repeated(monkeypatch):
    """Has an entry for each call that has been copied."""
    found, repeat = [], _torch.TracedLayer.repeat
    monkeypatch.setattr(_torch.TracedLayer, "repeat", lambda *args: (repeat(*args), found.append(1))[0])
    return found


def train(devices, body=plain, change=lambda layers: None, within=lambda *_: None, rows=(7,), **options):
    def build(device):
        model = Stack(body, within).to(device)
        change(model.layers)
        return model

    return assert_trains_like_one_device(build, devices[:2], rows=rows, **options)


@pytest.mark.parametrize(
    "body",
    [
        plain,
        lambda self, x: checkpoint(plain, self, x, use_reentrant=False),
        lambda self, x: Negating.apply(self.linear(x)) + 1,
    ],
    ids=["plain", "checkpoint", "function"],
)
def test_all_but_the_first_layers_are_copied(devices, repeated, body):
    net = train(devices, body, rows=(7, 4))
    assert len(repeated) == LAYERS - 3 and fxdp.report(net).traces == 1  # the first one's input needs no gradient


def setting(name, value):
    return lambda layers: setattr(layers[-1], name, value)


EDITS = {
    "a number": setting("scale", 3.0),
    "a hook": lambda layers: layers[-1].linear.register_forward_hook(lambda _, args, out: out + 1),
    "a forward": lambda layers: setattr(layers[-1].linear, "forward", torch.sin),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_copied_layer_has_its_own_guards_and_is_traced_once_it_differs(devices, repeated, name):
    net = train(devices, rows=(7, 7), between=lambda model, step: step and EDITS[name](model.layers))
    assert fxdp.report(net).traces == 2 and len(repeated) == 2 * (LAYERS - 3) - 1


def with_peer(number):
    return lambda layers: [vars(layer).update(peer=layers[number]) for layer in layers]


def in_a_table(layers):
    SCALES.update({layer: 1.0 + (layer is layers[-1]) for layer in layers})


def counting(self, x):
    global counter
    counter = (counter + 1) % LAYERS
    return self.linear(x) * counter


def storing(self, x):
    self.last = self.linear(x)
    return self.last + 1


def set_globally(number, layer):
    SETTINGS.scale = 1.0 + number


def set_on_the_last(number, layer):
    if number == LAYERS - 1:
        layer.scale = 3.0


TOLD_APART = {
    "by number": {"body": lambda self, x: self.linear(x) * (self.number == LAYERS - 1)},
    "by identity": {"body": lambda self, x: self.linear(x) * (1 + (self is self.peer)), "change": with_peer(-1)},
    "by another's weight": {"body": lambda self, x: self.linear(x) + self.peer.linear(x), "change": with_peer(2)},
    "by a table": {"body": lambda self, x: self.linear(x) * SCALES[self], "change": in_a_table},
    "by a weak table": {
        "body": lambda self, x: self.linear(x) * WEAK_SCALES.get(self, 1.0),
        "change": lambda layers: WEAK_SCALES.update({layers[-1]: 2.0}),
    },
    "by a global": {"body": counting},
    "by an effect": {"body": storing, "observe": lambda model: [layer.last for layer in model.layers]},
    "by a changed object": {"body": lambda self, x: self.linear(x) * SETTINGS.scale, "within": set_globally},
}


@pytest.mark.parametrize("name", TOLD_APART)
def test_code_that_tells_like_layers_apart_is_traced_for_each(devices, repeated, name):
    train(devices, **TOLD_APART[name])
    SCALES.clear()
    assert not repeated


def test_a_layer_that_the_trace_has_changed_is_traced(devices, repeated):
    def restored(model, _):
        model.layers[-1].scale = 1.5

    train(devices, within=set_on_the_last, between=restored)
    assert len(repeated) == LAYERS - 4


def test_tied_weights_get_the_sum_of_their_gradients(devices):
    train(devices, change=lambda layers: setattr(layers[-1].linear, "weight", layers[1].linear.weight))


def test_numbers_that_are_symbols_before_the_call_are_each_layers_own(devices):
    def schedule(model, step):
        for layer in model.layers:
            layer.scale = 2 + step * (layer.number + 1)

    train(devices, within=lambda _, layer: layer.scale > 0, between=schedule, rows=(7, 7))
