"""``flex_attention`` is spread, and its functions still see each row's number in the whole batch."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp.passes.rewrite import flex_attention as rewrite
from tests.support.costs import SPREAD_ALL, change_costs
from tests.support.parity import assert_trains_like_one_device, model_of

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "error::fxdp.FxdpWarning")

ROWS, LENGTH = 5, 16


def window_by_row(device):
    widths = torch.arange(ROWS, device=device)
    return create_block_mask(lambda b, h, at, to: (at - to).abs() <= widths[b], ROWS, None, LENGTH, LENGTH, device)


def by_row(self, q, bias):
    def score(score, b, h, at, to):
        return score + self.slopes[h] * (at - to) * b + bias[b, to]

    return flex_attention(q, -q, 2 * q, score, self.mask).transpose(1, 2).view(-1, LENGTH, 32)


def across_rows(self, q, bias):
    return flex_attention(q, q, q, lambda score, b, h, at, to: score + bias[b // 2, to])


def checkpointed(self, q, bias):
    return checkpoint(lambda q: flex_attention(q, q, q), q, use_reentrant=False)


def opened(self, q, bias):
    """Making a block mask ends the capture."""
    mask = create_block_mask(lambda b, h, at, to: (bias[b, to] > 0) | (at == to), ROWS, None, LENGTH, LENGTH, q.device)
    return flex_attention(q, q, q, block_mask=mask)


@pytest.mark.parametrize("attention", [by_row, checkpointed, opened, across_rows])
def test_flex_attention(graph_devices, monkeypatch, attention):
    def forward(self, x, bias):
        return attention(self, self.q(x).unflatten(2, (2, 16)).transpose(1, 2), bias)

    def attend(query, *args, original=rewrite.attend):
        seen.append(len(query))
        return original(query, *args)

    torch.compiler.reset()  # torch 2.11 raises when its own flex_attention is traced again for another kind of mask
    home, seen = graph_devices[0], []
    change_costs(monkeypatch.setattr, **SPREAD_ALL)
    monkeypatch.setattr(rewrite, "attend", attend)
    members = {"q": lambda _: nn.Linear(4, 32), "slopes": lambda _: nn.Parameter(torch.rand(2))}
    build = model_of(forward, mask=lambda _: window_by_row(home), **members)
    inputs = lambda rows: (torch.randn(rows, LENGTH, 4), torch.randn(rows, LENGTH))  # noqa: E731
    options = {"rows": (ROWS,), "tolerance": 1e-3, "capture": "auto" if attention is opened else "graph"}
    with torch.set_grad_enabled(home.type == "cuda"):  # torch has no backward for the CPU
        net = assert_trains_like_one_device(build, graph_devices, inputs, **options)
    assert (seen[:2], fxdp.report(net).spread) == ([3, 2], 1), str(fxdp.report(net))
    assert "compiler failed" not in fxdp.report(net).reason
