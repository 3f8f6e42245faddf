"""`fxdp.check` and the commands on a model whose layers lie on several devices."""

import pytest
import torch
from torch import nn

import fxdp
from fxdp.cli.bench.causes import better_way
from fxdp.cli.bench.steps import AS_PIPELINE, AS_REPLICAS, FXDP, Timing
from fxdp.cli.doctor import checks
from fxdp.cli.doctor.supervisor import FAILED, SKIPPED
from fxdp.cli.running import DeviceChoice
from fxdp.forms.pipeline import choice, placement
from fxdp.runtime.shards import Split
from fxdp.virtual import products
from tests.cli.test_commands import row
from tests.forms.pipeline.support import chain_of, in_order, vectors
from tests.support.costs import use_gpu_costs

CHAIN = "model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))"
BY_HAND = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(4, 4).to("cuda:0"), nn.Linear(4, 4).to("cuda:1")

        def forward(self, x):
            return self.b(self.a(x).tanh().to(self.b.weight.device))
"""


@pytest.fixture
def mixed_up_shards(monkeypatch):
    scatter = Split.scatter
    monkeypatch.setattr(Split, "scatter", lambda self, x, *args, **kwargs: scatter(self, x.flip(0), *args, **kwargs))


def test_check_keeps_each_layer_on_its_device_and_cuts_even_a_small_batch(devices, monkeypatch):
    use_gpu_costs(monkeypatch.setattr)
    net = fxdp.parallelize(chain_of(in_order)(), devices, criterion=nn.MSELoss(), pipeline=True)
    products.clear()
    result = fxdp.check(net, **vectors(7), target=vectors(7)["x"])
    assert result.ok and result.report.form == "pipeline" and "microbatches=3" in result.notes[-1], result
    assert len(result.comparisons) == 7 and products[1] == products[2] > products[0] / 2


def test_check_under_a_device_maps_hooks_leaves_the_model_alone(devices, released):
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.dispatch_model(chain_of(in_order)(), dict(zip("abc", map(str, devices), strict=True)))
    result = fxdp.check(fxdp.parallelize_(model), vectors(7)["x"].to(devices[0]))
    assert result.ok and result.report.form == "pipeline" and len(result.comparisons) == 7, result
    assert [weight.grad for weight in model.parameters()] == [None] * 6
    assert "_hf_hook" not in str(result.report) and "_old_forward" not in str(result.report)


def test_check_passes_a_pipeline_whose_devices_have_to_take_turns(devices):
    model = nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 12))
    result = fxdp.check(fxdp.parallelize(model, devices[:2], pipeline=True), vectors(7)["x"])
    assert result.ok and not result.is_parallel and "have to take turns" in str(result), result
    assert "such as batch_norm" in result.report.reason


def test_check_catches_a_faulty_pipeline(devices, mixed_up_shards):
    result = fxdp.check(fxdp.parallelize(chain_of(in_order)(), devices, pipeline=True), **vectors(7))
    assert str(result).startswith("DIFFERS from the plain model") and result.layer == "a", result


def test_doctor_fails_a_pipeline_that_loses_rows(devices, monkeypatch):
    scatter = Split.scatter
    monkeypatch.setattr(Split, "scatter", lambda self, x, *args, **kwargs: scatter(self, x * 0, *args, **kwargs))
    finding = checks.examine("pipeline", DeviceChoice(devices[:2], 0))
    assert finding.status == FAILED and "pipeline form differs" in finding.detail
    assert checks.examine("pipeline", DeviceChoice([devices[0]] * 2, 1)).status == SKIPPED


def test_the_check_command_never_moves_a_large_model_to_one_device(command, monkeypatch):
    for module in (placement, choice):
        monkeypatch.setattr(module, "room_on", lambda device, model: 1500)  # for one layer
    monkeypatch.setattr(nn.Sequential, "to", lambda *args: pytest.fail("the whole model was moved"))
    status, out, _ = command("check", CHAIN)
    assert status == 0 and "OK: the same as in the plain model" in out and "pipeline form" in out
    status, _, err = command("check", CHAIN.replace("16", "32"))
    assert status == 2 and "do not fit into the free memory" in err


def test_the_pipeline_flag_needs_two_devices(command):
    status, _, err = command("check", CHAIN, "--pipeline", "--devices", "1")
    assert status == 2 and "--pipeline needs two devices" in err


def test_report_describes_each_device_and_draws_its_part(command, tmp_path):
    options = "--input", "8x4", "--microbatches", "4", "--code", "--graph", str(picture := tmp_path / "net.mmd")
    status, out, _ = command("report", BY_HAND, *options)
    assert status == 0 and "agrees with the plain model" in out and "nn.DataParallel" not in out
    assert "Spread: yes, as a pipeline of 4 shards, in which each device waits for about 20% of the time" in out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert {"vdev:1 b holds 80 bytes", "vdev:1 50% of the multiply-adds works on one shard at a time"} <= set(lines)
    assert out.count("linear(") == 2
    assert [text.count("linear") for text in picture.read_text().split("subgraph")[1:]] == [1, 1]


def test_the_header_never_says_that_a_pipelined_model_ran_on_one_device(devices):
    net = fxdp.parallelize(chain_of(in_order)(), devices, pipeline=True)
    assert {own.pass_name for own in fxdp.report(net).rows} == {"placement"}
    net(torch.randn(1, 12))
    text = " ".join(str(fxdp.report(net)).split())
    assert "Calls: 1 on one device at a time Program: on vdev:0, vdev:1, vdev:2, one device at a time" in text


def test_bench_times_a_model_on_several_devices_also_without_fxdp(command):
    status, out, err = command("bench", BY_HAND, "--input", "8x4", "--criterion", "MSELoss", "--steps", "1")
    assert status == 0 and "[4/4] plain model" in err and "fxdp ran in the pipeline form" in out
    assert all(float(row(out, name)[0]) > 0 for name in ("fxdp", "as replicas", "one device", "plain model"))


@pytest.mark.parametrize(
    ("times", "sentence"),
    [
        ({FXDP: 2, AS_PIPELINE: 3}, "Replicas are 1.50 times as fast as a pipeline."),
        ({FXDP: 4, AS_PIPELINE: 2}, "A pipeline is 2.00 times as fast as replicas. To get that, pass pipeline=True."),
        ({FXDP: 4, AS_REPLICAS: 2}, "Replicas are 2.00 times as fast as a pipeline. To get that, pass pipeline=False."),
        ({FXDP: 4, AS_REPLICAS: None}, "A pipeline is the only way that runs."),
    ],
)
def test_bench_says_which_way_is_faster(times, sentence):
    timings = {name: Timing(steps=[time]) if time else Timing(error=MemoryError()) for name, time in times.items()}
    assert better_way(timings) == [sentence]
