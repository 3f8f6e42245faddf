"""``compile=True`` changes no result. Inductor needs a C++ compiler on the CPU, and Triton on a GPU."""

import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdp
from fxdp import _torch
from tests.support.cards import CARDS
from tests.support.parity import assert_same, assert_trains_like_one_device, gradients, layers, model_of

pytestmark = pytest.mark.gpu


@pytest.fixture
def compiling_devices():
    if not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    return CARDS if torch.cuda.is_available() else [torch.device("cpu")] * 2


@pytest.fixture
def compiled(monkeypatch):
    """For each graph that Inductor has really compiled, how often its code was called."""
    compile_graph, counts = _torch.inductor_compile, []

    def counting(*args):
        code, number = compile_graph(*args), len(counts)
        counts.append(0)

        def call(*tensors):
            counts[number] += 1
            return code(*tensors)

        return call

    monkeypatch.setattr(_torch, "inductor_compile", counting)
    return counts


def test_virtual_devices_run_the_graph_as_it_is(devices, compiled):
    assert_trains_like_one_device(model_of(layers), devices, compile=True)
    assert not compiled


def test_one_compilation_serves_a_devices_replicas(compiling_devices, compiled, caplog):
    caplog.set_level("INFO", "fxdp")
    build = model_of(lambda self, x: self.norm(self.a(x).tanh()).tanh(), norm=lambda _: nn.BatchNorm1d(4))
    assert_trains_like_one_device(build, compiling_devices, rows=(12, 12, 12, 9, 12), compile=True, tolerance=1e-3)
    assert len(compiled) == 2 * len(set(compiling_devices))  # the stages before and after the BatchNorm
    assert all(compiled) and caplog.text.count("finished compiling kernels") == len(compiled)


def two_heads(self, x):
    hidden = self.a(x).tanh()
    return hidden.sin(), self.b(hidden)


def twice(net, model, x):
    first, _ = net(x)
    first.square().sum().backward(retain_graph=True)
    return first


def penalty(net, model, x):
    first, _ = net(x)
    (slope,) = torch.autograd.grad(first.square().sum(), model.a.weight, create_graph=True)
    return slope.square()


def first_head(net, model, x):
    return net(x)[0]


def other_head(net, model, x):
    return net(x)[1]


@pytest.mark.parametrize("later", [first_head, twice, other_head, penalty])
def test_any_backward_may_follow_a_compiled_forward(compiling_devices, compiled, later):
    """One device gives the unused head no gradient, and so the comparison would also catch one of zeros."""
    calls = iter([first_head] * 2 * 3 + [later] * 2)  # each step calls the twin and then the net
    options = {"call": lambda *args: next(calls)(*args), "rows": (8,) * 4, "compile": True}
    assert_trains_like_one_device(model_of(two_heads), compiling_devices, **options)
    assert compiled and all(compiled)


def test_a_penalty_in_every_step_is_not_compiled(compiling_devices, compiled):
    assert_trains_like_one_device(model_of(two_heads), compiling_devices, call=penalty, rows=(8,) * 4, compile=True)
    assert not compiled


def test_dropout_is_that_of_the_uncompiled_code_also_in_a_second_derivative(compiling_devices, compiled):
    model, runs = model_of(lambda self, x: [F.dropout(self.a(x)).tanh()] * 2)(compiling_devices[0]), []
    for wanted in (True, False):
        torch.manual_seed(0)
        net, found = fxdp.parallelize(copy.deepcopy(model), compiling_devices, compile=wanted), []
        for call in (first_head, first_head, first_head, penalty):
            found.append(call(net, net.module, torch.ones(8, 4)))
            found[-1].sum().backward()
        runs.append((found, gradients(net)))
    assert compiled and all(compiled)
    assert_same(*runs)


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
