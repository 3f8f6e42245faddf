"""On a torch that lacks something, or will not trace, fxdp loses one feature, says so and stays right."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch._dynamo
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fxdp
from fxdp import _torch
from tests.support import ROOT
from tests.support.parity import (
    assert_same,
    assert_trains_like_one_device,
    features,
    gradients,
    labelled,
    layers,
    model_of,
)

BUILD = model_of(layers)
WRAPPERS = {"parallelize": fxdp.parallelize, "DataParallel": fxdp.DataParallel}


def assert_step_is_right(net, device):
    x, found = torch.randn(16, 4), []
    for subject, given in ((net, x), (net.module, x.to(device))):
        net.zero_grad()
        (output := subject(given)).square().sum().backward()
        found.append((output, gradients(net.module)))
    assert_same(*found)


def assert_falls_back(devices, cause):
    """Under both wrappers, with one warning that names the version and the cause."""
    for wrap, form in ((fxdp.parallelize, "single"), (fxdp.DataParallel, "replica")):
        net = wrap(BUILD(devices[0]), devices)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                assert_step_is_right(net.train(not net.training), devices[0])
        (message,) = [str(warning.message) for warning in caught if warning.category is fxdp.FxdpWarning]
        assert f"torch {torch.__version__}" in message and cause in message
        assert fxdp.report(net).form == form
    with pytest.warns(fxdp.FxdpWarning, match="first device alone"):
        assert_trains_like_one_device(
            BUILD, devices, labelled, criterion=nn.CrossEntropyLoss, capture="auto", spread=False
        )
    x = torch.randn(6, 4)
    for call in (fxdp.parallelize(BUILD(devices[0]), devices, capture="graph"), lambda x: fxdp.lower(BUILD("cpu"), x)):
        with pytest.raises(fxdp.CaptureError) as error:
            call(x)
        assert cause in str(error.value) and "Change that code" not in str(error.value)


def delete(monkeypatch, path):
    owner, _, name = path.rpartition(".")
    if owner.endswith(".config"):  # which keeps its settings in a table, and takes ``del`` for a reset
        monkeypatch.delitem(sys.modules[owner]._config, name)
    else:
        monkeypatch.delattr(path)


@pytest.mark.parametrize(
    "path",
    [
        "torch._dynamo.reset_code",
        "torch._dynamo.variables.base.AttributeMutationExisting",
        "torch._dynamo.config.skip_nnmodule_hook_guards",
    ],
)
def test_without_a_name_of_the_graph_form(devices, monkeypatch, path):
    delete(monkeypatch, path)
    assert _torch.missing(_torch.Feature.GRAPH_FORM) == [path]
    assert_falls_back(devices, path)


def broken(*args, **kwargs):
    raise RuntimeError("not on this Python")


def test_where_torch_cannot_compile(devices, monkeypatch):
    monkeypatch.setattr(torch, "compile", broken)
    assert_falls_back(devices, "RuntimeError: not on this Python")


def test_where_a_pass_dies(devices, monkeypatch):
    monkeypatch.delattr("torch.fx.Graph.find_nodes")
    assert_falls_back(devices, "find_nodes")


@pytest.mark.parametrize(
    "switch",
    [
        lambda: FlopCounterMode(display=False),
        lambda: torch._dynamo.config.patch(disable=True),
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch.compiler.set_stance("eager_on_recompile"),
        lambda: torch.compiler.set_stance("aot_eager_then_compile"),
        lambda: torch.compiler.set_stance(force_backend="eager"),
    ],
    ids=["dispatch mode", "disabled", "force_eager", "eager_on_recompile", "aot_eager_then_compile", "force_backend"],
)
def test_where_tracing_is_switched_off(devices, switch):
    """The traced function used to run as it is, on inputs that had not been filled."""
    nets = [wrap(BUILD(devices[0]), devices) for wrap in WRAPPERS.values()]
    with switch():
        assert_falls_back(devices, "tracing is off")
        for net in nets:
            with pytest.warns(fxdp.FxdpWarning, match="tracing is off"):
                assert_step_is_right(net, devices[0])
    for net in nets:
        assert_step_is_right(net, devices[0])
        assert fxdp.report(net).form == "graph"


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
def test_without_a_name_of_cuda_graphs_only_they_are_off(graph_devices, monkeypatch):
    def train():
        return fxdp.report(assert_trains_like_one_device(BUILD, graph_devices, rows=(6, 6, 6)))

    assert train().graph_replays > 0
    delete(monkeypatch, "torch._C._autograd._profiler_enabled")
    assert (train().form, train().graph_replays) == ("graph", 0)


def test_without_a_name_of_inductor_only_it_is_off(monkeypatch):
    import torch._inductor  # noqa: F401

    delete(monkeypatch, "torch._inductor.compile")
    with pytest.warns(fxdp.FxdpWarning, match=r"lacks torch\._inductor\.compile, so compile=True has no effect"):
        assert_trains_like_one_device(BUILD, ["cpu", "cpu"], rows=(6, 6, 6), compile=True)


def test_without_a_name_of_every_form(devices, monkeypatch):
    delete(monkeypatch, "torch._utils._flatten_dense_tensors")
    for wrap in WRAPPERS.values():
        with pytest.raises(fxdp.FxdpError, match=r"lacks torch\._utils\._flatten_dense_tensors, which every"):
            wrap(BUILD(devices[0]), devices)(*features(6))


def test_a_missing_name_raises_only_when_used(monkeypatch):
    monkeypatch.setitem(_torch.DECLARED, _torch.Feature.CHECK, [])
    gone = _torch.find("torch._gone.Base", _torch.Feature.CHECK)
    for use in (gone, type("Derived", (gone,), {}), lambda: isinstance(1, gone)):
        with pytest.raises(fxdp.FxdpError, match=r"lacks torch\._gone\.Base, which fxdp\.check needs"):
            use()


SCRIPT = """
import sys, warnings
import torch
{damage}
import fxdp

for name in fxdp.__all__:
    getattr(fxdp, name)
with fxdp.virtual_devices(2) as devices:
    model, x = torch.nn.Linear(4, 2).to(devices[0]), torch.randn(7, 4)
    for wrap in (fxdp.parallelize, fxdp.DataParallel):
        net = wrap(model, devices)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                output, expected = net(x), model(x.to(devices[0]))
                ours, theirs = (torch.autograd.grad(y.square().sum(), model.weight)[0] for y in (output, expected))
                assert torch.allclose(output, expected, atol=1e-5) and torch.allclose(ours, theirs, atol=1e-5)
        print(*(warning.message for warning in caught if warning.category is fxdp.FxdpWarning), sep="\\n")
"""
DELETIONS = """
import torch._dynamo, torch.utils._sympy.reference
del torch._decomp.core_aten_decompositions, torch._C._autograd._profiler_enabled
del torch.utils._python_dispatch.TorchDispatchMode, torch.utils._sympy.reference.PythonReferenceAnalysis
del torch.amp.autocast_mode._enter_autocast, torch._pack_padded_sequence
"""


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (DELETIONS, "lacks torch.utils._python_dispatch.TorchDispatchMode"),
        ("sys.modules['torch._dynamo'] = None", "ModuleNotFound"),
    ],
    ids=["names", "dynamo"],
)
def test_what_is_gone_before_fxdp_is_imported(damage, cause):
    command = [sys.executable, "-c", SCRIPT.format(damage=damage)]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    messages = result.stdout.splitlines()
    assert len(messages) == 2 and all(cause in text and torch.__version__ in text for text in messages)
