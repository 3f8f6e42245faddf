"""``compile=True``. It needs a C++ compiler on the CPU, and Triton on a GPU."""

import shutil

import pytest
import torch
from torch import nn

import fxdp
from fxdp import _torch
from tests.gpu.test_stream_races import CARDS
from tests.support.parity import assert_same, assert_trains_like_one_device, gradients, layers, model_of

pytestmark = pytest.mark.gpu


def test_virtual_devices_run_the_graph_as_it_is(devices):
    assert_trains_like_one_device(model_of(layers), devices, compile=True)


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_one_compilation_serves_a_devices_replicas_and_gives_the_uncompiled_result(monkeypatch):
    compile_graph, compiled = _torch.inductor_compile, []
    monkeypatch.setattr(_torch, "inductor_compile", lambda *args: compiled.append(1) or compile_graph(*args))
    devices, runs = CARDS if torch.cuda.is_available() else ["cpu"] * 3, []
    for wanted in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh())
        net, outputs = fxdp.parallelize(model, devices, compile=wanted, capture="graph"), []
        for rows in (12, 12, 12, 9, 12):
            outputs.append(net(torch.randn(rows, 4)))
            outputs[-1].cos().sum().backward()
        runs.append((outputs, gradients(net), net.state_dict()))
    assert len(compiled) == 2 * len(set(devices))  # the stages before and after the BatchNorm
    assert_same(*runs, tolerance=1e-3)


def test_without_a_cpp_compiler_it_runs_uncompiled():
    from torch._inductor import config

    with (
        config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}),
        pytest.warns(fxdp.FxdpWarning, match="Inductor cannot compile this model here .*compiler"),
    ):
        assert_trains_like_one_device(model_of(layers), ["cpu"] * 2, rows=(6,) * 3, compile=True)


def test_a_failure_is_not_repeated_and_keeps_the_cuda_graphs(graph_devices, monkeypatch):
    def refuse(module, tensors):
        attempts.append(tensors[0].device)
        raise RuntimeError("BF16 is not supported")

    attempts = []
    monkeypatch.setattr(_torch, "inductor_compile", refuse)
    with pytest.warns(fxdp.FxdpWarning, match="BF16 is not supported.*compile=False"):
        net = assert_trains_like_one_device(model_of(layers), graph_devices, rows=(6, 6, 6, 8, 8, 8), compile=True)
    assert len(attempts) == len(set(graph_devices))
    assert fxdp.report(net).graph_replays > 0
