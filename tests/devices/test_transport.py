"""NCCL is used where it works and is not slower than copies, and its test cannot hang the program."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

import fxdp
from fxdp import _torch
from fxdp.devices import collectives, nccl_trial, saved_trials, transport
from fxdp.forms.graph.executable import GraphForm
from tests.support.parity import assert_same, assert_trains_like_one_device, layers, model_of

LARGE = 2**24


@pytest.fixture(autouse=True)
def undecided(monkeypatch, tmp_path):
    monkeypatch.setenv("FXDP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(transport, "_choices", {})
    monkeypatch.setattr(transport, "_trials", {})
    monkeypatch.setattr(transport, "_declared", set())
    monkeypatch.setattr(_torch, "HAS_NCCL", True)
    monkeypatch.delenv("FXDP_NCCL", raising=False)


@pytest.fixture
def trial(monkeypatch):
    """Puts a script in the place of the trial."""
    return lambda script: monkeypatch.setattr(transport, "TRIAL", [sys.executable, "-c", script])


def reporting(nccl, copies):
    return f"print('noise'); print({nccl_trial.PREFIX + str([float(nccl), float(copies)])!r})"


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
@pytest.mark.parametrize(("nccl", "copies", "expected"), [(1, 3, True), (1, 0.9, True), (5, 1, False)])
def test_the_faster_is_chosen_once(devices, trial, nccl, copies, expected):
    trial(reporting(nccl, copies))
    assert transport.choose(tuple(devices), LARGE).uses_nccl is expected
    trial("raise SystemExit(1)")
    assert transport.choose(tuple(devices), LARGE).uses_nccl is expected


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("raise RuntimeError('NCCL Error 2: unhandled system error')", "NCCL Error 2"),
        ("import os; os._exit(3)", "ended with status 3"),
    ],
)
def test_copies_are_used_where_nccl_fails(devices, trial, script, words):
    trial(script)
    with pytest.warns(fxdp.FxdpWarning, match=f"NCCL does not work here .*{words}.*FXDP_NCCL=0"):
        assert not transport.choose(tuple(devices), LARGE).uses_nccl


def test_a_trial_that_hangs_is_ended(devices, trial, monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[0])
    monkeypatch.setattr(nccl_trial, "LONGEST_SECONDS", 0.2)
    trial("import time; time.sleep(600)")
    with pytest.warns(fxdp.FxdpWarning, match="did not end within"):
        assert not transport.choose(tuple(devices), LARGE).uses_nccl
    with pytest.raises(ProcessLookupError):
        os.kill(started[0].pid, 0)


def test_the_trial_runs_beside_the_first_trace(devices, trial, monkeypatch):
    events, start, trace = [], subprocess.Popen, GraphForm._compile
    trial(reporting(5, 1))
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: events.append("trial") or start(*a, **k))
    monkeypatch.setattr(GraphForm, "_compile", lambda *args: events.append("trace") or trace(*args))
    monkeypatch.setattr(collectives, "DEVICE_TYPE", "vdev")
    assert_trains_like_one_device(lambda device: nn.Linear(4, 2**17).to(device), devices, tolerance=1e-3)
    assert events == ["trial", "trace"]
    assert "NCCL took" in transport.choose(tuple(devices), LARGE).reason


def test_the_trial_starts_with_a_trace_of_example_inputs(devices, trial, monkeypatch):
    trial(reporting(5, 1))
    monkeypatch.setattr(collectives, "DEVICE_TYPE", "vdev")
    fxdp.parallelize(nn.Linear(4, 2**17).to(devices[0]), devices, example_inputs=(torch.randn(6, 4),))
    assert list(transport._trials) == [tuple(devices)]


def test_the_trial_starts_and_reports_its_error(devices):
    with pytest.warns(fxdp.FxdpWarning, match="NCCL does not work here .RuntimeError.*vdev"):
        assert not transport.choose(tuple(devices), LARGE).uses_nccl


def test_the_trial_checks_the_sum(devices):
    assert nccl_trial.seconds_for(nccl_trial.with_copies, devices) > 0
    with pytest.raises(RuntimeError, match="came out wrong"):
        nccl_trial.seconds_for(lambda parts: None, devices)


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
def test_no_trial_is_run_where_nothing_hangs_on_it(devices, trial, monkeypatch):
    trial("raise SystemExit(1)")
    assert not transport.choose(tuple(devices), 2**10).uses_nccl
    with monkeypatch.context() as patch:
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert not transport.choose(tuple(devices), LARGE).uses_nccl
    for setting in "01":
        monkeypatch.setenv("FXDP_NCCL", setting)
        assert transport.choose(tuple(devices), LARGE).uses_nccl is (setting == "1")
    monkeypatch.setenv("FXDP_NCCL", "off")
    with pytest.raises(fxdp.FxdpError, match="FXDP_NCCL is 'off'"):
        transport.choose(tuple(devices), LARGE)


@pytest.fixture
def nccl_calls(monkeypatch):
    """Puts copies in the place of NCCL. The set gets the name and the devices of each call."""
    calls = set()

    def broadcast(buffers):
        calls.add(("broadcast", *(buffer.device for buffer in buffers)))
        for buffer in buffers[1:]:
            buffer.copy_(buffers[0])

    def reduce(parts, total):
        calls.add(("reduce", *(part.device for part in parts)))
        total.copy_(sum(part.to(total.device) for part in parts))

    monkeypatch.setattr(collectives, "DEVICE_TYPE", "vdev")
    monkeypatch.setattr(torch.cuda.nccl, "broadcast", broadcast)
    monkeypatch.setattr(torch.cuda.nccl, "reduce", reduce)
    return calls


def test_only_a_sum_waits_for_the_trial(devices, trial, nccl_calls, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    trial(f"open({str(gate)!r}).read(); {reporting(1, 5)}")
    net, x = fxdp.parallelize(nn.Linear(4, 2**17).to(devices[0]), devices), torch.randn(6, 4).to(devices[0])
    assert_same(output := net(x), net.module(x))
    assert not nccl_calls
    gate.write_text("")
    output.sum().backward()
    assert nccl_calls == {("reduce", *devices)}
    collectives.fan_out([torch.zeros(2**18, device=device) for device in devices])
    assert ("broadcast", *devices) in nccl_calls


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
def test_the_trial_outlives_ctrl_c(devices, trial, monkeypatch):
    trial(f"import os; assert os.getpgrp() != {os.getpgrp()}; {reporting(1, 5)}")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(subprocess.Popen, "wait", lambda *args: signal.default_int_handler(signal.SIGINT, None))
        transport.choose(tuple(devices), LARGE)
    trial("raise SystemExit(1)")
    assert transport.choose(tuple(devices), LARGE).uses_nccl


@pytest.fixture
def next_run(devices, monkeypatch, tmp_path):
    """Chooses as a new process would, on cards that have identities. Returns the choice, and whether a trial ran."""
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(a) or start(*a, **k))
    monkeypatch.setattr(saved_trials, "_card_ids", lambda devices: list(map(str, devices)))
    monkeypatch.setattr(saved_trials, "_BOOT_ID", tmp_path / "boot")
    saved_trials._BOOT_ID.write_text("first")

    def choose(cards=devices):
        transport._choices.clear()
        started.clear()
        return transport.choose(tuple(cards), LARGE).uses_nccl, bool(started)

    return choose


def test_a_pass_serves_later_runs_until_something_changes(devices, trial, next_run, monkeypatch, tmp_path):
    def write(text):
        return lambda: [path.write_text(text) for path in tmp_path.glob("trials/*")]

    trial(reporting(1, 5))
    for change in (
        lambda: None,
        lambda: saved_trials._BOOT_ID.write_text("second"),
        lambda: monkeypatch.setenv("NCCL_P2P_DISABLE", "a value"),
        lambda: monkeypatch.setattr(saved_trials, "_card_ids", lambda devices: ["another card"]),
        saved_trials.forget_trials,
        write('{"half'),
        write("[]"),
    ):
        change()
        assert [next_run(), next_run()] == [(True, True), (True, False)]


def test_no_failure_is_saved_and_no_folder_is_needed(trial, next_run, monkeypatch):
    trial("raise SystemExit(1)")
    with pytest.warns(fxdp.FxdpWarning, match="NCCL does not work here"):
        assert [next_run(), next_run()] == [(False, True)] * 2
    trial(reporting(1, 5))
    monkeypatch.setenv("FXDP_CACHE_DIR", str(saved_trials._BOOT_ID))  # a file, in which no folder can be made
    assert [next_run(), next_run()] == [(True, True)] * 2


FORMS = [{"cuda_graphs": False}, {"capture": "eager"}, {}]


@pytest.mark.parametrize("options", FORMS, ids=str)
def test_backward_sums_with_the_communicator_of_forward(devices, simulated_graphs, nccl_calls, monkeypatch, options):
    monkeypatch.setenv("FXDP_NCCL", "1")
    assert_trains_like_one_device(model_of(layers), devices, rows=(7,) * 3, spread=False, **options)
    assert nccl_calls == {("broadcast", *devices), ("reduce", *devices)}


@pytest.mark.parametrize("options", FORMS, ids=str)
def test_short_batches_start_no_further_trial_or_communicator(
    simulated_graphs, nccl_calls, trial, monkeypatch, options
):
    if torch.cuda.is_available():
        pytest.skip("needs virtual devices")
    trials, start = [], subprocess.Popen
    trial(reporting(1, 5))
    monkeypatch.setattr(transport, "_SMALLEST_BYTES", 0)
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: trials.append(a[0][3:]) or start(*a, **k))
    with fxdp.virtual_devices(4) as four:
        assert_trains_like_one_device(model_of(layers), four, rows=(3, 16, 16, 3, 3, 2, 2), spread=False, **options)
    assert trials == [list(map(str, four))]
    assert nccl_calls == {("broadcast", *four), ("reduce", *four)}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
def test_the_trial_on_gpus():
    cards = tuple(torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    assert "NCCL took" in transport.choose(cards, LARGE).reason
    assert_trains_like_one_device(lambda device: nn.Linear(4, 2**17).to(device), cards, tolerance=1e-3)
