"""`fxdp.check` and the commands on real GPUs: two cards where there are two, else two replicas on one."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdp
from fxdp.cli import doctor, main
from fxdp.cli.doctor.supervisor import OK, SKIPPED
from fxdp.devices import peers
from tests.support.cards import TWO
from tests.support.commands import statuses
from tests.support.noisy_models import NOISY, deep_network, every_noise
from tests.support.parity import layers, model_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("is_half", [False, True])
def test_check_tells_rounding_from_unsynchronised_batchnorm(is_half):
    model, x = deep_network(), torch.randn(8, 8, 16, 16, device="cuda")
    with torch.autocast("cuda", torch.float16, enabled=is_half):
        sound, faulty = (fxdp.check(fxdp.parallelize(model, TWO, sync_batchnorm=sync), x) for sync in (True, False))
    assert sound.ok and sound.report.graph_replays >= 4, str(sound)
    assert not faulty.ok and faulty.advice[0].option == "sync_batchnorm", str(faulty)
    assert torch.backends.cudnn.allow_tf32


def test_check_holds_noise_still_and_restores_the_generator(capture):
    model = model_of(lambda self, x: self.b(every_noise(self, x)), **NOISY)("cuda")
    x, state = torch.randn(8, 4), torch.cuda.get_rng_state()
    result = fxdp.check(fxdp.parallelize(model, TWO, capture=capture), x)
    assert result.ok and not result.not_compared, str(result)
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_check_reaches_the_dropout_of_fused_attention_in_cuda_graphs():
    def forward(self, x):
        heads = self.wide(x).view(-1, 2, 16, 32)
        return F.dropout(F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2), 0.3)

    model = model_of(forward, wide=lambda _: nn.Linear(4, 1024))("cuda")
    with torch.autocast("cuda", torch.bfloat16):
        result = fxdp.check(fxdp.parallelize(model, TWO), torch.randn(8, 4))
    assert result.ok and not result.not_compared and result.report.graph_replays, str(result)


def test_check_passes_a_cudnn_lstm_with_dropout():
    rnn = nn.LSTM(4, 4, 2, batch_first=True, dropout=0.5)
    model = model_of(lambda self, x: self.b(self.rnn(x)[0]), rnn=lambda _: rnn)("cuda")
    result = fxdp.check(fxdp.parallelize(model, TWO, capture="eager"), torch.randn(7, 5, 4))
    assert result.ok and not result.not_compared, str(result)


def test_check_catches_a_replay_that_does_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    result = fxdp.check(fxdp.parallelize(model_of(layers)("cuda"), TWO), torch.randn(8, 4))
    assert not result.ok and ("cuda_graphs", False) in [advice[:2] for advice in result.advice], str(result)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_check_passes_a_pipeline():
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Tanh(), nn.Linear(64, 64))
    result = fxdp.check(fxdp.parallelize(model, TWO, pipeline=True), torch.randn(8, 64))
    assert result.ok and result.report.form == "pipeline" and not result.not_compared, str(result)


def test_the_copy_probe_passes():
    assert peers.copy_fault(*(torch.device("cuda", index) for index in TWO)) is None


def test_doctor(capsys, monkeypatch):
    monkeypatch.setenv("FXDP_NCCL", "1")  # or its checks are skipped where copies are faster
    status, out = main(["doctor", "--verbose"]), capsys.readouterr().out
    print(out)
    paired = ("peer-access", "peer-copy", "nccl-broadcast", "nccl-reduce", "pipeline", "first-device")
    untested = paired if torch.cuda.device_count() == 1 else ()
    assert status == 0 and statuses(out) == {name: SKIPPED if name in untested else OK for name in doctor.CHECKS}


@pytest.mark.parametrize(("name", "words"), [("check", "CUDA graph replays"), ("bench", "with CUDA graphs")])
def test_a_command_runs_on_the_gpus(tmp_path, monkeypatch, capsys, name, words):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    path = tmp_path / "model.py"
    path.write_text("from torch import nn\nmodel = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 3))")
    status = main([name, str(path), "--criterion", "CrossEntropyLoss", "--autocast", "float16"])
    out = " ".join(capsys.readouterr().out.split())
    print(out)
    assert status == 0 and words in out and "fails" not in out
    assert ("share a GPU" in out) == (torch.cuda.device_count() == 1)
