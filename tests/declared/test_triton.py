"""The guide's Triton kernel is spread: on GPUs, or else in Triton's interpreter."""

import runpy

import pytest
import torch
from torch import nn

import fxdp
from tests.promises.test_docs import blocks
from tests.support import ROOT
from tests.support.parity import assert_trains_like_one_device, model_of


def test_the_kernel_in_the_guide(graph_devices, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
    (source,) = (block for block in blocks(ROOT / "docs/guide.md", "python") if "import triton" in block)
    (script := tmp_path / "kernel.py").write_text(source)
    names, launches = runpy.run_path(str(script), {"torch": torch, "fxdp": fxdp}), []
    names["scale_rows"].add_pre_run_hook(lambda x, *args, **kwargs: launches.append((x.device, len(x))))
    scale = names["Scale"]
    build = model_of(
        lambda self, x: self.b(scale.apply(self.a(x), self.gain)), gain=lambda _: nn.Parameter(torch.rand(4))
    )
    assert_trains_like_one_device(build, graph_devices, rows=(7, 7, 7))
    assert launches[-2:] == list(zip(graph_devices, (4, 3), strict=True))
