"""The coverage command runs, and its verdicts can tell a wrong result from a right one."""

import json
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

from tests.support import ROOT

pytest.importorskip("torchvision")
pytest.importorskip("timm")
pytest.importorskip("transformers")

from benchmarks import contenders, coverage
from benchmarks.architectures import ARCHITECTURES, ROWS, Architecture


def tiny(*layers):
    return Architecture(
        "tests", lambda: nn.Sequential(nn.Linear(3, 3), *layers), lambda: {"x": torch.randn(ROWS, 3)}, torch.float32
    )


def test_the_command_reports_on_the_named_models(tmp_path):
    findings = tmp_path / "findings.json"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.coverage", "lr-aspp", "gmlp", "--json", findings],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "[2/2] gmlp" in done.stderr and "| lr-aspp" in done.stdout and "MISSED" not in done.stdout

    models = json.loads(findings.read_text())["models"]
    assert list(models) == ["lr-aspp", "gmlp"]
    for model in models.values():
        assert (model["fxdp"]["form"], model["fxdp"]["verdict"]) == ("graph", "same")
        assert model["fxdp"]["spread"] == model["fxdp"]["measured_spread"] == 1
    assert models["lr-aspp"]["stock"]["differs_in"] == ["outputs", "gradients", "buffers"]  # it has BatchNorm
    assert models["gmlp"]["stock"]["verdict"] == "same"


def test_a_wrong_gradient_differs_with_or_without_a_warning(devices):
    def halve_a_gradient(model):
        model[0].bias.register_hook(lambda gradient: gradient / 2)
        return model

    def warn_first(model):
        warnings.warn("the gradients will be wrong", stacklevel=1)
        return halve_a_gradient(model)

    baseline = contenders.Baseline(tiny(), devices)
    for found in map(baseline.judge, (halve_a_gradient, warn_first)):
        assert (found["verdict"], found["differs_in"]) == (contenders.DIFFERS, ["gradients"])


@pytest.mark.parametrize(("spread", "outcome"), [(0.8, "met"), (0.79, "MISSED")])
def test_a_model_that_is_not_captured_whole_has_a_target_of_its_own(spread, outcome):
    found = {"verdict": "same", "form": "islands", "spread": 1.0, "measured_spread": spread}
    text = coverage.summary({"tiny": {"has_batchnorm": False, **dict.fromkeys(coverage.CONTENDERS, found)}})
    assert outcome in next(line for line in text.splitlines() if "not captured whole" in line)


def test_a_model_that_is_still_random_gets_no_verdict(devices):
    with pytest.raises(contenders.UnrepeatableError):
        contenders.Baseline(tiny(nn.RReLU()), devices)


def test_a_model_that_raises_under_fxdp_fails_the_command(devices, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the command sets it, and this puts it back
    monkeypatch.setitem(ARCHITECTURES, "tiny", tiny())
    monkeypatch.setattr("fxdp.parallelize", lambda *args, **kwargs: 1 / 0)
    assert coverage.main(["tiny"]) == 1
    assert "MISSED" in capsys.readouterr().out
