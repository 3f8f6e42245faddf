"""Two processes under torchrun, with gloo on loopback and two replicas each, give the gradients of one device."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.distributed_worker import CASES


def test_ddp_around_the_net_and_the_example(tmp_path):
    # The processes meet in files, since a TCP store would listen on every interface.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'torchrun'}"]
    environment = os.environ | {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [*torchrun, "-m", "tests.support.distributed_worker", tmp_path]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 processes with 2 replicas each: agrees with one device" in done.stdout
    for rank in range(2):
        verdicts = json.loads((tmp_path / f"{rank}.json").read_text())
        assert verdicts.keys() > set(CASES)
        for case, verdict in verdicts.items():
            if verdict != "passed":
                pytest.fail(f"{case}, in process {rank}:\n{verdict}")
