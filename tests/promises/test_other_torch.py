"""A torch that lacks a private name is refused. On one that will not trace, fxdp says so and stays right."""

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


@pytest.fixture
def first_use():
    _torch.check_torch.cache_clear()
    yield
    _torch.check_torch.cache_clear()


@pytest.mark.parametrize(
    "path",
    [
        "torch._dynamo.reset_code",
        "torch._dynamo.config.skip_nnmodule_hook_guards",
        "torch.utils._pytree.tree_map_only",
    ],
)
def test_a_missing_name_is_an_error_at_every_entry_point(devices, monkeypatch, first_use, path):
    model, x = BUILD(devices[0]), torch.randn(6, 4)
    owner, _, name = path.rpartition(".")
    if owner.endswith(".config"):  # which keeps its settings in a table, and takes ``del`` for a reset
        monkeypatch.delitem(sys.modules[owner]._config, name)
    else:
        monkeypatch.delattr(path)
    _torch.check_torch.cache_clear()
    for use in (
        lambda: fxdp.parallelize(model, devices),
        lambda: fxdp.parallelize_(model, devices),
        lambda: fxdp.DataParallel(model, devices)(x),
        lambda: fxdp.lower(BUILD("cpu"), x),
    ):
        with pytest.raises(fxdp.FxdpError, match=rf"lacks {path}, which fxdp needs.*torch 2\.10 to 2\.16"):
            use()
    with pytest.raises(fxdp.FxdpError):
        fxdp.report(model)  # it has not become parallel


@pytest.mark.parametrize(("version", "count"), [("2.16.1+cu130", 0), ("2.17.0.dev20270101", 1), ("3.0.0", 1)])
def test_a_later_release_with_every_name_warns_once(devices, monkeypatch, first_use, version, count):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    _torch.check_torch.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            fxdp.parallelize(BUILD(devices[0]), devices)
    messages = [str(warning.message) for warning in caught if warning.category is fxdp.FxdpWarning]
    assert len(messages) == count and all(version in text and "2.10 to 2.16" in text for text in messages)


SCRIPT = """
import sys
import fxdp
assert "torch" not in sys.modules
import torch, torch.utils._python_dispatch, torch.utils._pytree

del torch._C._DisableTorchDispatch, torch._C._acc.DeviceGuard
for name in fxdp.__all__:
    getattr(fxdp, name)
assert "torch._dynamo" not in sys.modules
try:
    fxdp.parallelize(torch.nn.Linear(4, 2), ["cpu", "cpu"])
except fxdp.FxdpError as error:
    print(error)
assert "torch._inductor.compile_fx" not in sys.modules
"""


def test_importing_neither_raises_nor_loads_the_compilers():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "torch._C._DisableTorchDispatch" in result.stdout and "torch._C._acc.DeviceGuard" in result.stdout
