"""The benchmark runs, and refuses to time a wrong result. Nothing here asserts on speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks import agreement, step, subjects
from benchmarks.machine import VirtualDevices
from benchmarks.workloads import TINY, Workload, criterion


def test_cpu_mode_checks_and_times_every_default_row(tmp_path):
    pytest.importorskip("torchvision")
    pytest.importorskip("transformers")
    figures = tmp_path / "figures.json"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.step", "--cpu", "--json", figures],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "virtual devices" in done.stdout and "bert-base, 2 replicas, stock" in done.stderr

    results = json.loads(figures.read_text())
    assert results["hardware"] and results["versions"]["torch"] == torch.__version__
    assert [(cell["model"], cell["replicas"]) for cell in results["cells"]] == [("resnet50", 2), ("bert-base", 2)]
    for cell in results["cells"]:
        assert list(cell["rows"]) == ["fxdp", "stock", "stock-threads", "whole"]
        for row in cell["rows"].values():
            assert 0 < row["host_ms"] <= row["wall_ms"]
            assert len(row["first_steps_ms"]) == 3 and row["peak_reserved_mib"] is None
        assert cell["rows"]["fxdp"]["form"] == "graph"
        assert cell["rows"]["fxdp"]["check"]["gradient_error"] < agreement.GRADIENT_TOLERANCE


@pytest.mark.parametrize("name", TINY)
def test_without_dropout_a_workload_is_deterministic_and_trains_its_first_layer(name):
    pytest.importorskip("transformers" if name in ("bert-base", "gpt2") else "torchvision")
    model, (x, target) = TINY[name].build().train(), TINY[name].batch(4, torch.device("cpu"))
    layers = agreement.dropout_layers(model)
    with agreement.dropout_off(model):
        assert torch.equal(model(x), model(x))
    assert agreement.dropout_layers(model) == layers
    criterion(model(x), target).backward()
    assert next(model.parameters()).grad.any()


@pytest.fixture
def cell(devices):
    def batch(rows, device):
        return torch.randn(rows, 4, device=device), torch.randint(3, (rows,), device=device)

    workload = Workload(lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout()), batch, 4)
    return subjects.Cell(workload, workload.build().to(devices[0]), 2, VirtualDevices(devices))


def test_the_check_expects_the_right_batchnorm_statistics(cell):
    def per_shard(x, target):
        return criterion(nn.DataParallel(cell.model, cell.devices)(x), target)

    with agreement.dropout_off(cell.model):
        assert agreement.check(cell, per_shard, sync_batchnorm=False)["gradient_error"] < 1e-4
        with pytest.raises(agreement.DisagreementError):
            agreement.check(cell, per_shard, sync_batchnorm=True)


@pytest.mark.parametrize("spoil", [lambda loss: 2 * loss - loss.detach(), lambda loss: loss + 1, lambda loss: loss / 0])
def test_the_check_catches_a_fault_that_starts_at_the_third_call(cell, spoil):
    losses = []

    def net(x, target):
        losses.append(criterion(cell.model(x), target))
        return losses[-1] if len(losses) < 3 else spoil(losses[-1])

    with agreement.dropout_off(cell.model), pytest.raises(agreement.DisagreementError, match="call 3"):
        agreement.check(cell, net, sync_batchnorm=True)


def test_a_failed_row_has_no_time_and_fails_the_run(cell, monkeypatch, tmp_path, capsys):
    def disagree(*args):
        raise agreement.DisagreementError("differs")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setitem(TINY, "gpt2", cell.workload)
    monkeypatch.setattr(subjects, "parallelize", disagree)
    figures = tmp_path / "figures.json"
    assert step.main(["--cpu", "--models", "gpt2", "--rows", "fxdp", "shard", "--json", str(figures)]) == 1
    rows = json.loads(figures.read_text())["cells"][0]["rows"]
    assert rows["fxdp"] == {"error": "DisagreementError: differs"} and rows["shard"]["repeats"] >= 2
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--rows", "graphs"], "needs CUDA"), (["--replicas", "0"], "at least 1"), (["--json", "no/such.json"], "folder")],
)
def test_bad_usage(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        step.main(["--cpu", *arguments])
    assert message in capsys.readouterr().err
