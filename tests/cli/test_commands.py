"""The commands ``check`` and ``bench``, on virtual devices."""

import shlex

import pytest
import torch

import fxdp
from fxdp.cli.bench.causes import verdict
from fxdp.cli.bench.steps import Timing
from fxdp.cli.running import DeviceChoice
from fxdp.virtual import traffic
from tests.support import ROOT
from tests.support.commands import python

EXAMPLES = ROOT / "examples"
NORMED = "model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4))"
SUMMING = """
    class Net(nn.Linear):
        def forward(self, x):
            print("chatter")
            return {"total": super().forward(x).exp().sum()}

    model = Net(4, 3)
"""


@pytest.mark.parametrize("name", ["check", "doctor", "bench"])
def test_help_does_not_import_torch(name):
    done = python("-X", "importtime", "-m", "fxdp", name, "--help")
    assert done.returncode == 0 and f"fxdp {name}" in done.stdout
    assert "torch" not in [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]


@pytest.mark.parametrize("name", ["bound_methods", "mesh_autoencoder", "segmentation", "several_inputs"])
def test_check_passes_the_examples(command, name):
    status, out, _ = command("check", EXAMPLES / f"{name}.py")
    assert status == 0 and "OK: the same as on one device" in out and "Devices: 2, virtual" in out


@pytest.mark.parametrize(("source", "flag"), [(NORMED, "--sync-batchnorm"), (SUMMING, "--out-dims")])
def test_check_fails_on_a_difference_and_passes_with_the_flag_that_it_suggests(command, source, flag):
    arguments = "--input", "8x4", "--capture", "eager"
    status, out, _ = command("check", source, *arguments)
    assert status == 1 and "DIFFERS" in out and "chatter" not in out
    suggested = shlex.split(out.partition("As flags of this command: ")[2].partition(", --")[0])
    assert suggested[0] == flag
    assert command("check", source, *arguments, *suggested)[0] == 0


def test_a_model_without_backward_is_checked_in_forward_and_benched_with_eval(command):
    source = "model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.ReLU(inplace=True))"
    status, out, _ = command("check", source, "--capture", "eager")
    assert status == 0 and "OK: the same" in out and "only forward was compared" in out
    status, out, _ = command("bench", source, "--capture", "eager", "--steps", "1")
    assert status == 1 and "Even on one device" in out and "--eval" in out


def test_check_uses_the_cpu_beside_an_accelerator_that_is_not_cuda(command, monkeypatch):
    monkeypatch.setattr("fxdp.cli.running._has_virtual_backend", lambda: False)
    monkeypatch.setattr("torch.accelerator.is_available", lambda: True)
    status, out, _ = command("check", NORMED, "--eval", "--capture", "eager")
    assert status == 0 and "Devices: 2, on the CPU" in out and "on cpu, cpu" in out


@pytest.mark.parametrize("name", ["check", "bench"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--input", "8x5"], "even on one device"),
        (["--in-dims", "{'mask': None}"], "in_dims names 'mask'"),
        (["--autocast", "float16"], "needs a GPU"),
        (["--compile"], "needs a GPU"),
    ],
)
def test_bad_usage_exits_with_2(command, name, arguments, cause):
    status, _, err = command(name, NORMED, *arguments)
    assert status == 2 and cause in err and "Traceback" not in err


def row(out, name):
    return next(line for line in out.splitlines() if line.startswith(name)).removeprefix(name).split()


def test_bench_times_all_four_and_says_what_the_times_are_worth(command):
    status, out, err = command("bench", NORMED, "--criterion", "MSELoss", "--steps", "2")
    assert status == 0 and "say nothing about GPUs" in out and "graph form" in out
    assert all(float(row(out, name)[0]) > 0 for name in ("fxdp", "as a pipeline", "one device", "nn.DataParallel"))
    assert "[4/4] nn.DataParallel" in err and "[4/4]" not in out


@pytest.mark.parametrize(
    ("ours", "report", "gpus", "words"),
    [
        ({"steps": [5.0]}, {}, 2, "fxdp is 2.00 times as fast"),
        ({}, {"form": "single", "spread": 0.0}, 2, "only the first device"),
        ({}, {"spread": 0.4}, 2, "Only 40% of the multiply-adds"),
        ({}, {}, 1, "share a GPU"),
        ({"host": 19.0}, {"graph_replays": 0}, 2, "takes 19.0 of the step's 20.0 ms: without CUDA graphs"),
        ({"host": 19.0}, {}, 2, "takes 19.0 of the step's 20.0 ms. A larger batch"),
        ({"trained_bytes": 440 * 10**6}, {}, 2, "440 MB each of weights and gradients"),
        ({}, {}, 2, "copies of the batch and the results"),
    ],
)
def test_bench_says_why_one_device_is_faster(ours, report, gpus, words):
    made = fxdp.Report(**{"rows": (), "form": "graph", "reason": "", "devices": (), "graph_replays": 8} | report)
    timing, choice = Timing(**{"steps": [20.0], "report": made} | ours), DeviceChoice([torch.device("cuda")] * 2, gpus)
    text = verdict(timing, Timing(steps=[10.0]), choice)
    assert words in text and text.startswith("One device is 2.00 times as fast") == (timing.median > 10)


def test_bench_sends_the_weights_in_each_training_step(command):
    source, sent = "model = nn.Linear(256, 256)", []
    for steps in ("1", "3"):
        traffic.clear()
        status, out, _ = command("bench", source, "--input", "2x256", "--steps", steps, "--capture", "graph")
        sent.append(traffic[1])
    assert status == 0 and "times as fast as" in out
    assert sent[1] - sent[0] > 2 * 2 * 256 * 256 * 4  # two more steps of both fxdp and stock


def test_bench_takes_a_crash_of_stock_for_a_result(command):
    source = """
        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x) * self.scales[0]

        model = Net(4, 3)
        model.scales = [torch.ones(3)]
    """
    status, out, _ = command("bench", source, "--input", "8x4", "--steps", "1", "--eval")
    assert status == 0 and row(out, "nn.DataParallel") == ["fails"] and "to be on the same device" in out
    assert float(row(out, "one device")[0]) > 0 and "were brought over" in out


def test_bench_fails_if_fxdp_does(command):
    status, out, _ = command("bench", SUMMING, "--input", "8x4", "--steps", "1", "--capture", "graph")
    assert status == 1 and "fxdp crashes with CaptureError" in out and float(row(out, "one device")[0]) > 0
