"""Whether a CUDA graph can span the devices is tested once, and in a second process."""

import sys

import pytest
import torch

import fxdp
from fxdp.forms.graph.executable import GraphForm
from fxdp.runtime.cuda_graphs import spanning_trial
from fxdp.runtime.cuda_graphs.spanning_trial import can_span
from tests.support.parity import model_of
from tests.support.simulated_graphs import SimulatedStream

CARDS = tuple(torch.device("cuda", index) for index in range(3))
READY = f"print({spanning_trial._READY!r}, flush=True); "


@pytest.fixture(autouse=True)
def untested(monkeypatch, tmp_path):
    monkeypatch.setenv("FXDP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(spanning_trial, "_tests", [])
    monkeypatch.setattr(spanning_trial, "spanning_fault", lambda devices: pytest.fail("it was tested in this process"))


@pytest.fixture
def trial(monkeypatch):
    """Puts a script in the place of the trial."""
    return lambda script: monkeypatch.setattr(spanning_trial, "_TRIAL", [sys.executable, "-c", script])


def test_one_trial_also_serves_short_batches(trial):
    trial(READY + f"print({spanning_trial._PREFIX + 'null'!r})")
    assert can_span(CARDS)
    trial("raise SystemExit(1)")
    assert can_span(CARDS) and can_span(CARDS[:2])


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("raise RuntimeError('CUDA error: an illegal memory access')", "illegal memory access"),
        ("import os; os._exit(3)", "ended with status 3"),
        (f"""print({spanning_trial._PREFIX + '"random numbers repeat"'!r})""", "random numbers repeat"),
    ],
)
def test_a_fault_in_the_trial_costs_one_warning(trial, script, words):
    trial(READY + script)
    with pytest.warns(fxdp.FxdpWarning, match=f"cannot span these GPUs .*{words}") as caught:
        assert not can_span(CARDS) and not can_span(CARDS)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "script",
    ["raise RuntimeError('CUDA error: the devices are busy')", READY + "raise RuntimeError('CUDA out of memory')"],
)
def test_where_no_second_process_gets_the_gpus_this_one_is_used(trial, monkeypatch, script):
    tested = []
    trial(script)
    monkeypatch.setattr(spanning_trial, "spanning_fault", tested.append)
    assert can_span(CARDS) and tested == [CARDS]


@pytest.mark.parametrize("is_training", [True, False])
def test_the_trial_runs_beside_the_first_trace_of_batchnorm_in_training(devices, monkeypatch, is_training):
    events, trace = [], GraphForm._compile
    monkeypatch.setattr(spanning_trial, "ReplicaStream", SimulatedStream)
    monkeypatch.setattr(spanning_trial, "Trial", lambda *args: events.append("trial"))
    monkeypatch.setattr(GraphForm, "_compile", lambda *args: events.append("trace") or trace(*args))
    fxdp.parallelize(torch.nn.BatchNorm1d(4).to(devices[0]).train(is_training), devices)(torch.randn(9, 4))
    assert events == ["trial"] * is_training + ["trace"]


@pytest.mark.parametrize("exchanges", [0, 3])
def test_the_trial_starts_before_the_first_run_of_any_other_region(devices, monkeypatch, exchanges):
    def forward(self, x):
        for _ in range(exchanges):
            x = self.a(x - x.mean(0)).tanh()
        return self.b(x)

    trials = []
    monkeypatch.setattr(spanning_trial, "ReplicaStream", SimulatedStream)
    monkeypatch.setattr(spanning_trial, "Trial", lambda command, devices, *args: trials.append(devices))
    fxdp.parallelize(model_of(forward)(devices[0]), devices)(torch.randn(9, 4))
    assert trials == [tuple(devices)] * bool(exchanges)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
def test_the_trial_on_gpus():
    assert can_span(CARDS[:2])
