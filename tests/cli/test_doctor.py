"""``doctor`` catches a faulty machine, and outlives a child that crashes or hangs."""

import os
import sys
import textwrap
from types import SimpleNamespace

import pytest
import torch

from fxdp import costs
from fxdp.cli import doctor, main
from fxdp.cli.doctor import checks, training
from fxdp.cli.doctor.supervisor import FAILED, OK, SKIPPED
from fxdp.cli.running import DeviceChoice
from fxdp.devices import peers, transport
from fxdp.runtime.launch import step
from fxdp.runtime.shards import Split
from fxdp.runtime.weights import replica_weights
from tests.support import ROOT
from tests.support.commands import python, statuses
from tests.support.costs import change_costs


def test_without_a_gpu_it_passes_and_says_what_it_could_not_test(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = python("-m", "fxdp", "doctor", "--time-limit", "900", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    untested = {"peer-access", "nccl-broadcast", "nccl-reduce", "cuda-graphs", "joint-graph", "side-stream"}
    assert statuses(done.stdout) == {name: SKIPPED if name in untested else OK for name in doctor.CHECKS}
    assert torch.__version__ in done.stdout and "no GPU is visible" in done.stdout


def test_each_check_is_implemented_and_documented():
    page = (ROOT / "docs" / "reference" / "cli.md").read_text()
    assert tuple(checks.CHECKS) == doctor.CHECKS
    assert all(f"| `{name}` |" in page for name in doctor.CHECKS)


def test_a_copy_that_is_corrupt_in_one_direction_and_when_large_is_caught(devices, monkeypatch):
    def send(sent, received):
        is_faulty = (sent.device, received.device) == (devices[2], devices[1]) and sent.nbytes > 2**20
        received.copy_(sent * (not is_faulty))

    monkeypatch.setattr(peers, "_send", send)
    finding = checks.examine("peer-copy", DeviceChoice(devices, 0))
    assert finding.status == FAILED and "1 of 6 ordered pairs" in finding.detail
    assert "from vdev:2 to vdev:1" in finding.detail and "IOMMU" in finding.detail


@pytest.mark.parametrize(
    ("name", "function", "faulty"),
    [
        ("nccl-broadcast", "broadcast", lambda buffers: buffers[1].copy_(buffers[0])),
        ("nccl-reduce", "reduce", lambda parts, total: total.copy_(parts[0])),
    ],
)
def test_the_nccl_checks_tell_a_sound_collective_from_a_faulty_one(devices, monkeypatch, name, function, faulty):
    monkeypatch.setattr(transport, "choose", lambda devices, size: transport.Choice(True, "it is faster"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda index: None)
    monkeypatch.setattr(torch.cuda.nccl, "broadcast", lambda buffers: [b.copy_(buffers[0]) for b in buffers[1:]])
    monkeypatch.setattr(torch.cuda.nccl, "reduce", lambda parts, total: total.copy_(sum(p.cpu() for p in parts)))
    assert checks.examine(name, DeviceChoice(devices, 3)).status == OK
    monkeypatch.setattr(torch.cuda.nccl, function, faulty)
    finding = checks.examine(name, DeviceChoice(devices, 3))
    assert finding.status == FAILED and "NCCL_P2P_DISABLE" in finding.detail


def test_it_says_why_nccl_is_not_used(devices, monkeypatch):
    monkeypatch.setattr(transport, "choose", lambda devices, size: transport.Choice(False, "FXDP_NCCL=0"))
    finding = checks.examine("nccl-reduce", DeviceChoice(devices, 3))
    assert finding.status == SKIPPED and "FXDP_NCCL=0" in finding.detail


@pytest.mark.parametrize(
    ("sizes", "hint"),
    [
        ([(40, 15), (40, 15)], None),
        ([(82, 24), (28, 12)], "shares=[82, 28]"),
        ([(108, 80), (108, 40)], "shares=[80, 40]"),
    ],
)
def test_cards_of_unequal_size_get_a_hint_at_shares(devices, monkeypatch, sizes, hint):
    cards = [
        SimpleNamespace(name="card", major=7, minor=5, multi_processor_count=count, total_memory=memory * 2**30)
        for count, memory in sizes
    ]
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    said = checks.devices(DeviceChoice(devices[:2], 2))
    assert hint in said if hint else "shares" not in said


def test_the_check_of_cuda_graphs_has_several_buckets_in_flight(devices, request, monkeypatch):
    smallest, plan, counts = costs.GPU.smallest_bucket_bytes, replica_weights.plan_buckets, []
    request.getfixturevalue("simulated_graphs")
    change_costs(monkeypatch.setattr, smallest_bucket_bytes=smallest)
    monkeypatch.setattr(replica_weights, "plan_buckets", lambda *a: counts.append(len(found := plan(*a))) or found)
    assert "of one device" in training.cuda_graphs(DeviceChoice(devices[:2], 2))
    assert max(counts) >= 3


def test_missing_peer_access_is_listed(devices, monkeypatch):
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda a, b: 2 not in (a, b))
    assert "none for 0>2 1>2 2>0 2>1;" in checks.peer_access(DeviceChoice(devices, 3))


def test_training_on_a_stale_batch_is_caught(devices, monkeypatch):
    scatter, seen = Split.scatter, {}

    def stale(split, value, *args, **kwargs):
        shards = scatter(split, value, *args, **kwargs)
        return shards if value.dim() != 4 else [*shards[:-1], seen.setdefault("last", shards[-1])]

    monkeypatch.setattr(Split, "scatter", stale)
    finding = checks.examine("graph-form", DeviceChoice(devices, 0))
    assert finding.status == FAILED and "differs from one device" in finding.detail


def test_stale_weights_are_caught(devices, monkeypatch):
    monkeypatch.setattr("fxdp.runtime.weights.fingerprint._by_operators", lambda tensors: tensors[0].new_zeros(1))
    finding = checks.examine("kept-data", DeviceChoice(devices, 0))
    assert finding.status == FAILED and "differ from one device" in finding.detail


def test_a_recomputation_with_other_masks_is_caught(simulated_graphs, devices, monkeypatch):
    monkeypatch.setattr("fxdp.runtime.kept_draws.draws", lambda op, arguments: False)
    finding = checks.examine("dropout", DeviceChoice(devices, 0))
    assert finding.status == FAILED and "other masks than its forward" in finding.detail


def test_replicas_with_the_same_dropout_mask_are_caught(devices, monkeypatch):
    monkeypatch.setattr(step, "draw_seeds", lambda home, count: [1] * count)
    finding = checks.examine("dropout", DeviceChoice(devices, 0))
    assert finding.status == FAILED and "replica 1 in step 1 has the same mask" in finding.detail


@pytest.fixture
def with_child(monkeypatch, capsys):
    """Runs the command on a child without torch, which executes ``trouble`` at ``peer-copy`` or before it is ready."""

    def run(trouble, *arguments, at="peer-copy"):
        script = f"""
            import os, signal, sys, time
            from fxdp.cli.doctor.supervisor import *
            for name in [READY, *sys.argv[1:]]:
                print("noise from a library", end="")
                if name == {at!r}:
                    {trouble}
                announce(Finding(name, OK, "fine"))
        """
        monkeypatch.setattr(doctor, "WORKER", [sys.executable, "-c", textwrap.dedent(script)])
        status = main(["doctor", *arguments])
        out = capsys.readouterr().out
        return status, statuses(out), " ".join(out.split())

    return run


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "the process crashed: Killed"),
        ("sys.exit('out of luck')", "ended with status 1: out of luck"),
        ("signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)", "no answer within 4 s"),
    ],
)
def test_the_other_checks_go_on_after_a_crash_or_a_hang(with_child, trouble, words):
    status, found, out = with_child(trouble, "--time-limit", "12")
    assert status == 1 and words in out
    assert found == {name: FAILED if name == "peer-copy" else OK for name in doctor.CHECKS}


def test_the_time_limit_holds_and_leaves_no_process(with_child, tmp_path):
    trouble = f"print(os.getpid(), file=open({str(tmp_path / 'pid')!r}, 'w'), flush=True); time.sleep(600)"
    status, found, out = with_child(trouble, "--time-limit", "3", at="ready")
    assert status == 1 and "time limit of 3 s is up" in out
    assert list(found.values()) == [FAILED, *[SKIPPED] * (len(doctor.CHECKS) - 1)]
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_the_output_names_no_user_folder_or_machine(with_child, monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada Byron")
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr("platform.node", lambda: "engine7")
    message = "/home/Ada Byron/env/libnccl.so and /data/secret/x.py of torchinductor_ada on engine7:12"
    _, _, out = with_child(f"raise OSError({message!r})", "--verbose")
    assert ".../libnccl.so and .../x.py of torchinductor_<user> on <host>:12" in out and "Traceback" in out
    assert not any(word in out for word in ("Byron", "/home", "secret", "_ada", "engine7"))
