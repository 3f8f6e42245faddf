"""Builds of torch that lack NVRTC or cuDNN, imitated on an NVIDIA card."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxdp
from fxdp import _torch
from fxdp.runtime.ops.grouped import grouped_product
from fxdp.runtime.weights import fingerprint
from tests.support.cards import TWO
from tests.support.parity import assert_same, assert_trains_like_one_device, model_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_edits_are_seen_where_the_kernel_does_not_compile(monkeypatch):
    monkeypatch.setattr(fingerprint, "_KERNEL", fingerprint._KERNEL.replace("return total", "return undeclared"))
    monkeypatch.setattr(fingerprint, "_kernel", functools.cache(fingerprint._kernel.__wrapped__))
    weights, take = [torch.randn(100, device="cuda"), torch.randn(3, 5, device="cuda").T], fingerprint.Fingerprinter()
    with pytest.warns(fxdp.FxdpWarning, match="compares them with torch's operators") as caught:
        first, same = take(weights), take(weights)
        weights[1][4, 2] += 1
        assert torch.equal(first, same) and not torch.equal(first, take(weights))
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:RNN module weights are not part of single contiguous chunk")
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_are_not_packed_for_cudnn_on_rocm(monkeypatch, layer):
    monkeypatch.setattr(_torch, "has_cudnn_packing", lambda: False)
    monkeypatch.setattr(_torch, "packed_for_cudnn", lambda *args: pytest.fail("ROCm has no cuDNN"))
    build = model_of(lambda self, x: self.rnn(x)[0], rnn=lambda _: layer(4, 4, batch_first=True))
    devices = [torch.device("cuda", index) for index in TWO]
    net = assert_trains_like_one_device(build, devices, lambda rows: (torch.randn(rows, 3, 4),), tolerance=1e-2)
    assert fxdp.report(net).spread > 0.5


def test_a_grouped_product_does_without_grouped_mm_on_rocm(monkeypatch):
    x, matrices = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in [(24, 16), (3, 16, 16)])
    groups = torch.arange(24, device="cuda") // 8
    expected = (x[:, None] @ matrices[groups])[:, 0]
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(F, "grouped_mm", lambda *args, **kwargs: pytest.fail("it reads the offsets on the host"))
    assert_same(grouped_product(x, matrices, groups), expected, tolerance=0.02)
