"""Placing the layers again, once an example has shown their work and the order of their use."""

import copy

import pytest
import torch
from torch import nn

import fxdp
from fxdp.forms.pipeline import placement
from tests.forms.pipeline.support import on_the_cpu
from tests.support.parity import assert_same

PIPELINE = {"pipeline": True, "microbatches": 2}


class Funnel(nn.Module):
    """Like a convolutional net, it has its work in the small early layers, and its weights in the late ones."""

    def __init__(self):
        super().__init__()
        self.early = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.late = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 16), nn.Linear(16, 16))
        self.early[2].register_buffer("calls", torch.zeros(()))
        self.log = []

    def forward(self, x):
        self.log.append("forward")
        self.early[2].calls.add_(1)
        for layer in self.early:
            x = layer(x).tanh()
        return self.late(x.mean(1))


def batch(devices, rows=4):
    return torch.randn(rows, 64, 4).to(devices[0])


def places(layers):
    return [layer.weight.device.index for layer in layers]


def test_an_example_moves_the_layers_with_their_state_and_runs_no_python(devices):
    model, x, found = Funnel(), batch(devices), []
    twin = copy.deepcopy(model).to(devices[0])
    fxdp.parallelize(model, devices, **PIPELINE)
    assert places(model.early) == [0, 0, 0]
    optimizers = [torch.optim.Adagrad(own.parameters()) for own in (model, twin)]  # it has its state from the start
    fxdp.parallelize_(model, devices, **PIPELINE, example_inputs=(x,))
    assert places(model.early) == [0, 1, 2]
    for own, optimizer in zip((model, twin), optimizers, strict=True):
        for _ in range(2):
            own(x).square().mean().backward()
            optimizer.step()
        found.append((on_the_cpu(own.state_dict()), own.log))
    assert_same(*found)
    assert fxdp.report(model).form == "pipeline"
    model.to(devices[0])(x)
    assert places(model.early) == [0, 1, 2]


def test_an_example_gives_the_order_of_use_but_the_first_weight_stays_on_the_first_device(devices):
    class Interleaved(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 1)
            self.second, self.first = (nn.ModuleList(nn.Linear(4, 4) for _ in range(3)) for _ in range(2))

        def forward(self, x):
            for first, second in zip(self.first, self.second, strict=True):
                x = second(first(x))
            return self.head(x)

    for model in [Interleaved(), Interleaved()]:  # as for a student and its teacher, which must lie alike
        fxdp.parallelize_(model, devices, **PIPELINE, example_inputs=(batch(devices),))
        assert (places([model.head]), places(model.first), places(model.second)) == ([0], [0, 1, 2], [0, 1, 2])


def test_no_call_moves_a_weight(devices):
    model = fxdp.parallelize_(Funnel(), devices, **PIPELINE)
    model(batch(devices))
    assert places(model.early) == [0, 0, 0] and fxdp.report(model).traces == 1


def test_no_layer_moves_to_a_device_that_is_short_of_memory(devices, monkeypatch):
    fxdp.parallelize(model := Funnel(), devices, **PIPELINE)
    monkeypatch.setattr(placement, "room_on", lambda *_: 0)
    fxdp.parallelize_(model, devices, **PIPELINE, example_inputs=(batch(devices),))
    assert places(model.early) == [0, 0, 0]


def test_a_stage_of_like_blocks_is_divided(devices):
    def stage(depth):
        found = nn.Module()
        found.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4)) for _ in range(depth)))
        return found

    model = fxdp.parallelize_(nn.Sequential(stage(2), stage(4), stage(2)), devices[:2], **PIPELINE)
    assert places(block[0] for block in model[1].blocks) == [0, 0, 1, 1]


def test_a_model_that_a_functions_example_has_moved_still_counts_as_placed(devices):
    model, x = Funnel(), batch(devices)
    expected = copy.deepcopy(model).to(devices[0])(x[:1])
    fxdp.parallelize(lambda x: model(x), devices, **PIPELINE, example_inputs=(x,))
    assert places(model.early) == [0, 1, 2]
    assert_same(fxdp.parallelize(model, devices)(x[:1]), expected)


@pytest.mark.parametrize("pipeline", [True, False])
@pytest.mark.parametrize("kind", ["net", "in place", "function"])
def test_an_example_that_fails_leaves_each_tensor_where_it_was(devices, kind, pipeline):
    def homes():
        return [own.device for own in (*model.parameters(), *model.buffers(), model.late[2].weight.grad)]

    model = Funnel()
    model(torch.ones(2, 2, 4)).sum().backward()
    model.early[2].calls = model.early[2].calls.to(devices[1])
    before, spread = homes(), fxdp.parallelize_ if kind == "in place" else fxdp.parallelize
    subject = (lambda x: model(x)) if kind == "function" else model
    with pytest.raises(fxdp.FxdpError):
        spread(subject, devices, pipeline=pipeline, capture="graph", example_inputs=(torch.ones(4, 3),))
    assert homes() == before
