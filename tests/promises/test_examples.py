"""The examples run. Most of them show stock DataParallel fail and fxdp succeed."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import fxdp
from fxdp import virtual
from tests.support import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.mark.parametrize(
    ("name", "stock_failures"),
    [
        ("mesh_autoencoder", ["same device"]),
        ("bound_methods", ["same device"]),
        ("segmentation", ["is wrong"]),
        ("several_inputs", ["is wrong: shape (7, 2)", "is wrong: shape (12, 6, 3)"]),
    ],
)
def test_example_runs(name, stock_failures):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py"],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for failure in stock_failures:
        assert failure in done.stdout
    assert done.stdout.count("agrees with one device") == len(stock_failures)


def test_fine_tuning_a_pretrained_model_follows_one_device(devices, load, capsys):
    example = load("finetune_gpt2")
    try:
        model, tokenizer = example.download()
    except OSError as error:
        pytest.skip(f"{example.MODEL} cannot be downloaded: {error}")
    virtual.products.clear()
    example.fine_tune(model, tokenizer, devices[:2], steps=2, new_tokens=3)
    printed = capsys.readouterr().out
    assert "loss curve agrees with one device (graph form)" in printed
    assert "tokens agree with one device" in printed
    assert virtual.products[1] > 0


def test_the_comparison_exits_if_stock_does_not_fail(devices, load):
    with pytest.raises(SystemExit, match="expected to fail"):
        load("comparison").compare(lambda: nn.Linear(2, 2), [torch.randn(4, 2)], devices)


def test_the_comparison_exits_if_fxdp_is_wrong(devices, load, monkeypatch):
    monkeypatch.setitem(vars(fxdp), "parallelize", lambda model, **options: nn.Sequential(model, nn.Tanh()))
    example = load("bound_methods")
    with pytest.raises(SystemExit, match="differs from one device"):
        load("comparison").compare(example.classifier, example.example_inputs, devices)


@pytest.mark.parametrize(
    ("name", "builder"), [("mesh_autoencoder", "MeshAutoencoder"), ("bound_methods", "classifier")]
)
def test_stock_data_parallel_runs_the_lowered_model(devices, load, name, builder):
    example = load(name)
    x = example.example_inputs[0].to(devices[0])

    def output_and_gradients(wrap):
        torch.manual_seed(0)
        model = getattr(example, builder)().to(devices[0])
        output = wrap(model)(x)
        output.square().mean().backward()
        return output, {key: parameter.grad for key, parameter in model.named_parameters()}

    torch.testing.assert_close(
        output_and_gradients(lambda model: nn.DataParallel(fxdp.lower(model, x), devices)),
        output_and_gradients(lambda model: model),
    )
