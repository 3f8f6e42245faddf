"""A trace rewinds no generator under another thread, and leaves the model's own draws as on one device."""

import random
import threading

import numpy as np
import pytest
import torch

import fxdp
from fxdp import _torch
from fxdp.capture.observer import TraceObserver
from fxdp.forms.graph.executable import Executable
from tests.support.parity import assert_trains_like_one_device, layers, model_of

pytestmark = pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")

MODELS = {
    "captured": layers,
    "draws too": lambda self, x: layers(self, x) * random.uniform(1, 2) + random.randint(1, 5),
    "opened": lambda self, x: layers(self, x * random.uniform(1, 2)) * len(x.tolist()),
    "other axis": lambda self, x: layers(self, x.cumsum(0)[:, None].expand(-1, 2, -1).sum(0)) * random.uniform(1, 2),
}


def draw():
    return random.random(), torch.rand((), dtype=torch.float64).item(), np.random.rand()


def in_another_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


@pytest.mark.parametrize("name", MODELS)
def test_another_thread_never_gets_a_number_twice(devices, monkeypatch, name):
    """It draws at each call that is traced, before each run of a graph, and at length afterwards."""
    drawn = []

    def interrupted(method):
        return lambda *args: in_another_thread(lambda: drawn.append(draw())) or method(*args)

    monkeypatch.setattr(TraceObserver, "on_call", interrupted(TraceObserver.on_call))
    monkeypatch.setattr(Executable, "run", interrupted(Executable.run))
    fxdp.parallelize(model_of(MODELS[name])(devices[0]), devices)(torch.randn(7, 4, device=devices[0]))
    assert len(drawn) > 3
    drawn += [draw() for _ in range(3 * len(drawn))]
    assert [len(set(numbers)) for numbers in zip(*drawn, strict=True)] == [len(drawn)] * 3


@pytest.mark.parametrize("name", MODELS)
def test_alone_the_model_draws_what_it_draws_on_one_device(devices, name):
    def seed(model, step):
        random.seed(step), np.random.seed(step)

    options = {"between": seed, "observe": lambda _: draw(), "spread": name != "other axis"}
    assert_trains_like_one_device(model_of(MODELS[name]), devices, capture="auto", **options)


def test_another_thread_can_restore_a_generator_during_a_trace(devices, monkeypatch):
    originals, pairs = (random.setstate, torch.random.set_rng_state, torch.cuda.set_rng_state), []

    def draw_twice():
        states, first = (random.getstate(), torch.get_rng_state()), draw()[:2]
        random.setstate(states[0]), torch.random.set_rng_state(states[1])
        pairs.append((first, draw()[:2]))

    on_call = TraceObserver.on_call
    monkeypatch.setattr(TraceObserver, "on_call", lambda *args: in_another_thread(draw_twice) or on_call(*args))
    fxdp.parallelize(model_of(layers)(devices[0]), devices)(torch.randn(7, 4, device=devices[0]))
    assert pairs and all(first == second for first, second in pairs)
    assert (random.setstate, torch.random.set_rng_state, torch.cuda.set_rng_state) == originals


def test_draws_are_not_undone_past_those_of_another_thread():
    state, own = random.getstate(), [(random.uniform, (1, 2), {})]
    first = random.uniform(1, 2)
    _torch.undo_draws(state, own)
    assert random.uniform(1, 2) == first
    foreign = random.random()
    _torch.undo_draws(state, own)
    assert foreign not in (random.random(), random.random())


def test_inductor_does_not_rewind_another_thread(monkeypatch):
    drawn = []

    def compile_graph(*args):
        with torch._dynamo.utils.preserve_rng_state():  # as AOTAutograd does
            in_another_thread(lambda: drawn.append(draw()))

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_graph)
    _torch.InductorCode(torch.fx.symbolic_trace(lambda x: (x + 1,)), [torch.ones(2)], (), (), False)
    assert draw()[1] != drawn[0][1]
