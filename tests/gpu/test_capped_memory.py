"""Several GPUs serve as one larger GPU."""

import subprocess
import sys

import pytest
import torch

from tests.support import ROOT


@pytest.mark.skipif(torch.cuda.device_count() < 4, reason="needs four GPUs")
def test_a_model_that_needs_three_times_the_cap_trains_through_trainer_and_resumes(tmp_path):
    pytest.importorskip("accelerate")
    command = [sys.executable, "-m", "tests.support.capped_training", str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
