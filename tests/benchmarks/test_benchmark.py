"""The benchmark runs, and refuses to time a wrong result. Nothing here asserts on speed."""

import dataclasses
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from benchmarks import agreement, measure, overlap, step, subjects, timing, traffic, varied
from benchmarks.machine import VirtualDevices
from benchmarks.workloads import FULL, TINY, TrainingJob, criterion
from fxdp.cli.bench.timing import FEWEST_REPEATS
from tests.support import ROOT


def test_cpu_mode_checks_and_times_every_default_row(tmp_path):
    pytest.importorskip("torchvision")
    pytest.importorskip("transformers")
    figures = tmp_path / "figures.json"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.step", "--cpu", "--json", figures],
        cwd=ROOT,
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
            assert len(row["first_steps_ms"]) in (1, 3)  # one if the machine is so busy that the row is very slow
            assert row["peak_reserved_mib"] is None
        assert cell["rows"]["fxdp"]["form"] == "graph"
        assert cell["rows"]["fxdp"]["check"]["gradient_error"] < agreement.GRADIENT_TOLERANCE
        assert cell["rows"]["fxdp"]["traces"] == 1 and cell["rows"]["fxdp"]["check"]["traces"] == 0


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

    workload = TrainingJob(lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout()), batch, 4)
    return subjects.GridCell("gpt2", workload, workload.build().to(devices[0]), 2, VirtualDevices(devices))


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
    [
        (["--rows", "graphs"], "needs CUDA"),
        (["--replicas", "0"], "at least 1"),
        (["--json", "no/such.json"], "folder"),
        (["--in-turns", "--rows", "stock-varied"], "drop stock-varied"),
        (["--warm-only", "--rows", "stock"], "only the rows"),
    ],
)
def test_bad_usage(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        step.main(["--cpu", *arguments])
    assert message in capsys.readouterr().err


@pytest.fixture
def run(cell, monkeypatch, tmp_path):
    """Runs the command on the small model, always into one file, and returns that file's rows."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setitem(TINY, "gpt2", cell.workload)
    figures = tmp_path / "figures.json"

    def run(*arguments):
        assert step.main(["--cpu", "--models", "gpt2", "--json", str(figures), *arguments]) == 0
        return json.loads(figures.read_text())["cells"][0]["rows"]

    return run


def test_runs_add_to_one_file_unless_their_conditions_differ(run):
    before = run("--rows", "stock", "shard")
    after = run("--rows", "shard", "whole")
    assert list(after) == ["stock", "shard", "whole"]
    assert after["stock"] == before["stock"] and after["shard"] != before["shard"]
    with pytest.raises(SystemExit, match="differ in dropout"):
        run("--rows", "shard", "--dropout")


def test_rows_in_turns_are_timed_and_checked(run, monkeypatch):
    monkeypatch.setattr(timing, "TURN_MS", 0)
    rows = run("--rows", "fxdp-dropin", "stock", "--in-turns")
    assert rows["stock"]["repeats"] == rows["fxdp-dropin"]["repeats"] == timing.ROUNDS
    assert rows["fxdp-dropin"]["check"]["gradient_error"] < agreement.GRADIENT_TOLERANCE


def test_with_dropout_on_a_second_program_is_checked(run):
    assert run("--rows", "fxdp", "--dropout")["fxdp"]["check"]["traces"] == 1


def test_inference_is_checked_and_leaves_the_model_training(cell):
    assert measure.measure(cell, "fxdp-inference")["check"]["output_error"] < 1e-5
    assert measure.measure(cell, "stock-inference")["wall_ms"] > 0
    assert cell.model.training and all(parameter.grad is None for parameter in cell.model.parameters())
    with subjects.evaluating(cell), pytest.raises(agreement.DisagreementError):
        agreement.check_outputs(cell, lambda x: cell.model(x).flip(0))


def test_warming_takes_the_first_steps_and_times_nothing(cell, monkeypatch, capsys):
    steps = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setitem(TINY, "gpt2", cell.workload)
    monkeypatch.setitem(measure.BASELINES, "compiled", lambda cell: lambda: steps.append(cell.replicas))
    assert step.main(["--cpu", "--models", "gpt2", "--warm-only", "--rows", "compiled"]) == 0
    assert steps == [2] * timing.FIRST_STEPS and not capsys.readouterr().out


@pytest.mark.parametrize(("compiles", "first_steps", "repeats"), [(False, 1, 2), (True, 3, FEWEST_REPEATS)])
def test_a_very_slow_row_takes_few_steps(cell, monkeypatch, compiles, first_steps, repeats):
    monkeypatch.setattr(timing, "time_once", lambda step, synchronize: timing.StepTime(5000, 4000))
    times = timing.time_step(lambda: None, cell.machine, compiles=compiles)
    assert (len(times["first_steps_ms"]), times["repeats"]) == (first_steps, repeats)


@pytest.mark.parametrize("name", ["bert-base", "gpt2"])
def test_new_lengths_never_repeat_and_drawn_ones_are_all_warmed_up(name):
    new, drawn = varied.phases(FULL[name].lengths).values()
    seen = new.warm_up + new.timed + drawn.warm_up
    assert len(set(seen)) == len(seen)
    assert len(drawn.warm_up) == 8 and set(drawn.timed) <= set(drawn.warm_up)


def test_varied_rows_see_the_same_lengths_without_a_trace_for_each(devices):
    def batch(rows, device, length=5):
        return torch.randn(rows, length, 4, device=device), torch.randint(3, (rows, length), device=device)

    workload = TrainingJob(lambda: nn.Linear(4, 3), batch, 4, range(10, 40))
    cell = subjects.GridCell("gpt2", workload, workload.build().to(devices[0]), 2, VirtualDevices(devices))
    ours, stock = measure.measure(cell, "fxdp-varied"), measure.measure(cell, "stock-varied")
    for phase in ("new", "drawn"):
        assert ours[phase]["lengths"] == stock[phase]["lengths"] and ours[phase]["traces"] <= 2
    assert ours["form"] == "graph" and ours["check"]["traces"] == 0


def test_ddp_needs_a_device_for_each_of_several_replicas(cell):
    assert [n for n in range(1, 5) if measure.applies("ddp", dataclasses.replace(cell, replicas=n))] == [2, 3]


def test_ddp_runs_under_torchrun_with_gloo(cell, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    result = measure.measure(dataclasses.replace(cell, name="vit_b_16"), "ddp")
    assert (result["backend"], result["ranks"]) == ("gloo", 2) and 0 < result["host_ms"] <= result["wall_ms"]


def test_only_gradients_and_scalars_reach_the_first_device(devices, monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert traffic.main(["--tiny", "--json", str(tmp_path / "figures.json")]) == 0
    counts = json.loads((tmp_path / "figures.json").read_text())["traffic"]
    assert 0 <= counts["fxdp_bytes"] - counts["gradient_bytes"] < counts["logit_bytes"]
    assert counts["stock_bytes"] == counts["gradient_bytes"] + counts["logit_bytes"]


def test_the_profile_holds_one_step(cell, tmp_path):
    overlap.record(cell, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "Optimizer.step#SGD.step" for event in events) == 1
