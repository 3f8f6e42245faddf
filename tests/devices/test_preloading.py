"""CUDA's libraries are loaded beside the first trace, by a thread that leaves nothing behind."""

import threading

import pytest
import torch
from torch import nn

import fxdp
from fxdp.devices import preloading
from fxdp.devices.randomness import generator_of
from fxdp.forms.graph.executable import GraphForm
from fxdp.runtime.launch.step import Launch
from tests.support.parity import assert_same


class SelfAttention(nn.Module):
    pass


@pytest.fixture(autouse=True)
def nothing_loaded(monkeypatch):
    monkeypatch.setattr(preloading, "_done", set())


def is_preloading():
    return any(thread.name == "fxdp-preloading" for thread in threading.enumerate())


def test_the_thread_works_during_the_trace_and_ends_before_the_launch(devices, monkeypatch):
    used, launched, trace, launch = [], [], GraphForm._compile, Launch.run
    tracing, finished = threading.Event(), threading.Event()

    def use_cublas(x):
        assert tracing.wait(60)
        used.append(x.device)
        if len(used) == len(devices):
            finished.set()
        raise RuntimeError("a library is missing")

    monkeypatch.setattr(preloading, "DEVICE_TYPE", "vdev")
    monkeypatch.setattr(preloading, "_use_cublas", use_cublas)
    monkeypatch.setattr(GraphForm, "_compile", lambda *args: tracing.set() or (finished.wait(60) and trace(*args)))
    monkeypatch.setattr(Launch, "run", lambda *args: launched.append(is_preloading()) or launch(*args))
    for _ in range(2):  # a second net finds all done
        net, x = fxdp.parallelize(nn.Linear(4, 4).to(devices[0]), devices), torch.randn(6, 4).to(devices[0])
        assert_same(net(x), net.module(x))
    assert used == list(devices)
    assert launched == [False] * 2 * len(devices)


def test_an_error_in_the_call_ends_the_thread(devices, monkeypatch):
    monkeypatch.setattr(preloading, "DEVICE_TYPE", "vdev")
    with pytest.raises(KeyboardInterrupt), preloading.Preloading(nn.Linear(4, 4), devices):
        raise KeyboardInterrupt
    assert not is_preloading()


def test_only_the_libraries_of_the_layers_are_used_and_none_draws(graph_devices):
    assert preloading._uses_of(nn.Linear(4, 4)) == [preloading._use_context, preloading._use_cublas]
    uses = preloading._uses_of(nn.Sequential(nn.Linear(4, 4), nn.Conv1d(4, 4, 1), SelfAttention()))
    generator = generator_of(graph_devices[0])
    state = generator.get_state()
    assert [use(torch.zeros(2, 8, 64, 64, device=graph_devices[0])).any().item() for use in uses] == [False] * 4
    assert torch.equal(generator.get_state(), state)
