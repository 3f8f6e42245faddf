"""Attention keeps to kernels that are quick for what was traced, with the same result."""

import pytest
import torch
import torch.nn.functional as F
from torch.backends import cuda

import fxdp
from fxdp.runtime import attention
from tests.parity import assert_trains_like_one_device, model_of


def attends(self, x):
    heads = self.a(x)[:, None]
    length = x.shape[1]
    mask = (torch.arange(length, device=x.device) >= 0)[:, None].expand(x.shape[0], 1, length, length)
    return self.b(F.scaled_dot_product_attention(heads, heads, heads, mask))


@pytest.fixture
def calls(monkeypatch):
    """For each real call from a program: the mask's last stride, and whether cuDNN was allowed."""
    seen = []

    class Spy:
        @staticmethod
        def scaled_dot_product_attention(query, key, value, mask):
            if type(query) is torch.Tensor:
                seen.append((mask.stride(-1), cuda.cudnn_sdp_enabled()))
            return F.scaled_dot_product_attention(query, key, value, mask)

    monkeypatch.setattr(attention, "F", Spy)
    return seen


def test_a_broadcast_mask_is_written_out(calls):
    assert_trains_like_one_device(model_of(attends), ["cpu", "cpu"], lambda rows: (torch.randn(rows, 5, 4),))
    assert set(calls) == {(1, True)}


def test_cudnn_is_avoided_once_the_length_varies(calls):
    net = assert_trains_like_one_device(
        model_of(attends), ["cpu", "cpu"], lambda rows: (torch.randn(6, rows, 4),), rows=(5, 7, 9)
    )
    assert [allowed for _, allowed in calls] == [True] * 2 + [False] * 4
    assert cuda.cudnn_sdp_enabled()
    assert any(row.pass_name == "attention" for row in fxdp.report(net).rows)
