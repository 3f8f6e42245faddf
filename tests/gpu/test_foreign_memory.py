"""A kernel that uses another device's memory fails on the split card's contexts. The faults here are planted."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.foreign_memory import IS_CHECKED

pytestmark = pytest.mark.skipif(not IS_CHECKED, reason="needs a split card's contexts")

PLANTED = """
import torch

def kernel(x):
    return {kernel}

def test_own_memory():
    for device in (0, 1):
        kernel(torch.ones(64, 64, device=device))

def test_planted():
    memory = torch.ones(64, 64, device=0)
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("cuda", 1), memory.nbytes)
    disguised = torch.empty(0, device=1).set_(storage, 0, memory.shape)
    if {is_captured}:
        with torch.cuda.device(1), torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
            kernel(disguised)
        graph.replay()
    else:
        kernel(disguised)
"""


@pytest.mark.parametrize(
    ("kernel", "is_captured"),
    [("x + 1", True), ("x.sum(0)", False), ("x @ x", False)],
    ids=["in a CUDA graph", "in a large struct", "in cuBLAS"],
)
def test_a_planted_pointer_fails_its_test(tmp_path, kernel, is_captured):
    (tmp_path / "test_planted.py").write_text(PLANTED.format(kernel=kernel, is_captured=is_captured))
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.support.foreign_memory"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120).stdout
    assert "1 failed, 1 passed" in output, output
    assert "illegal memory access" in output and "on device 1, with a pointer to device 0" in output, output
