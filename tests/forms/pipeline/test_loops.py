"""A loop of plain Python that only passes a value through a list of layers is pipelined."""

import pytest
from torch import nn

import fxdp
from tests.forms.pipeline.support import WIDTH, assert_pipelines_like_one_device


class Block(nn.Linear):
    gain = 1.0

    def forward(self, x, shift, scale=1.0):
        return (super().forward(x) + shift).tanh() * scale * self.gain


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        shift = x.sin() if x.isfinite().all() else x
        for layer in self.layers:
            x = layer(x, shift, scale=2.0)
        return self.layers[1](x, shift)  # which is not a call of the loop

    def step(self, x):
        shift = x.sin()
        for layer in self.layers:
            x = layer(x, shift)
        return x

    def with_more_in_the_loop(self, x):
        for layer in self.layers:
            layer.gain = x.abs().max().item()
            x = layer(x, 1.0)
        return x

    def with_a_changing_argument(self, x):
        for layer in self.layers:
            x = layer(x, x)
        return x

    def with_some_layers(self, x):
        layers = self.layers[:2]
        for layer in layers:
            x = layer(x, 1.0)
        return x


def test_in_a_forward_that_cannot_be_captured(devices):
    assert_pipelines_like_one_device(Stack, devices, rows=(1, 12), longest=0.7)


def test_in_another_method_such_as_a_training_step(devices):
    model = assert_pipelines_like_one_device(Stack, devices, call=Stack.step, rows=(12, 12))
    assert fxdp.report(model).calls == {"pipeline": 2}


@pytest.mark.parametrize("call", [Stack.with_more_in_the_loop, Stack.with_a_changing_argument, Stack.with_some_layers])
def test_any_other_loop_runs_as_it_is_written(devices, call):
    model = assert_pipelines_like_one_device(Stack, devices, call=call, rows=(6,), longest=None)
    assert fxdp.report(model).traces == 0


def test_with_an_argument_from_a_later_device(devices):
    class Decoder(Stack):
        def forward(self, x):
            memory = self.layers[1](x, 0.0).detach() if x.isfinite().all() else x
            for layer in self.layers:
                x = layer(x, memory)
            return x

    assert_pipelines_like_one_device(Decoder, devices, rows=(12,))
