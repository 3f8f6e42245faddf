"""The guide's Triton kernel is spread: on GPUs, or else in Triton's interpreter."""

import runpy

import pytest
import torch
from torch import nn

import fxdp
from tests.promises.test_docs import blocks
from tests.support import ROOT
from tests.support.parity import assert_trains_like_one_device, model_of


@pytest.mark.parametrize("is_declared", [True, False])
def test_the_kernel_in_the_guide(graph_devices, tmp_path, monkeypatch, is_declared):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
    (source,) = (block for block in blocks(ROOT / "docs/guide.md", "python") if "import triton" in block)
    (script := tmp_path / "kernel.py").write_text(source if is_declared else source.partition("fxdp.per_sample")[0])
    names, launches = runpy.run_path(str(script), {"torch": torch, "fxdp": fxdp}), []
    names["scale_rows"].add_pre_run_hook(lambda x, *args, **kwargs: launches.append((x.device, len(x))))
    scale = names["Scale"]
    build = model_of(
        lambda self, x: self.b(scale.apply(self.a(x), self.gain)), gain=lambda _: nn.Parameter(torch.rand(4))
    )
    if is_declared:
        assert_trains_like_one_device(build, graph_devices, rows=(7, 7, 7))
        assert launches[-2:] == list(zip(graph_devices, (4, 3), strict=True))
    else:
        with pytest.warns(fxdp.FxdpWarning, match="scale_rows.*per_sample"):
            net = assert_trains_like_one_device(build, graph_devices, rows=(7,), capture="auto")
        assert (fxdp.report(net).spread, fxdp.report(net).uncounted) == (None, ("scale_rows",))
