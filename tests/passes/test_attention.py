"""Attention keeps to kernels that are quick for what was traced, with the same result."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.backends import cuda
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp.runtime.history import nodes_behind
from fxdp.runtime.ops import attention
from tests.support.parity import assert_same, assert_trains_like_one_device, model_of


def attends(self, x):
    heads = self.a(x)[:, None]
    length = x.shape[1]
    mask = (torch.arange(length, device=x.device) >= 0)[:, None].expand(x.shape[0], 1, length, length)
    return self.b(F.scaled_dot_product_attention(heads, heads, heads, mask))


def test_a_broadcast_mask_is_written_out(monkeypatch):
    strides = set()

    class Spy:
        @staticmethod
        def scaled_dot_product_attention(query, key, value, mask):
            if type(query) is torch.Tensor:
                strides.add(mask.stride(-1))
            return F.scaled_dot_product_attention(query, key, value, mask)

    monkeypatch.setattr(attention, "F", Spy)
    assert_trains_like_one_device(model_of(attends), ["cpu", "cpu"], lambda rows: (torch.randn(rows, 5, 4),))
    assert strides == {1}


def test_a_length_that_varies_touches_no_switch_of_the_process(monkeypatch):
    monkeypatch.setattr(cuda, "enable_cudnn_sdp", lambda enabled: pytest.fail("other threads would see this"))
    net = assert_trains_like_one_device(
        model_of(attends), ["cpu", "cpu"], lambda rows: (torch.randn(6, rows, 4),), rows=(5, 7, 9)
    )
    assert any(row.pass_name == "attention" for row in fxdp.report(net).rows)


MASKS = {
    "padding": lambda: torch.arange(21).expand(2, 1, 1, 21) < 17,
    "square": lambda: torch.ones(21, 21).tril().bool(),
    "additive": lambda: torch.randn(2, 4, 21, 21),
    "broadcast": lambda: torch.ones(2, 1, 21, 1, dtype=torch.bool).expand(2, 1, 21, 21),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_means_the_same_as_a_bias(name):
    mask, heads = MASKS[name](), torch.randn(2, 4, 21, 8)
    bias = attention.as_bias(mask, heads, heads)
    assert bias.shape == (2, 4, 21, 21) and bias.stride(-1) == 1 and not any(step % 8 for step in bias.stride()[:-1])
    assert_same(*(F.scaled_dot_product_attention(heads, heads, heads, given) for given in (bias, mask)))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("name", [*MASKS, "none", "causal", "grouped"])
def test_cudnn_is_avoided_with_the_same_result(name, is_autocast):
    dtype = torch.float32 if is_autocast else torch.float16
    heads = (4, 2, 2) if name == "grouped" else (4, 4, 4)
    given = [torch.randn(2, count, 21, 64, device="cuda", dtype=dtype, requires_grad=True) for count in heads]
    mask = MASKS[name]().cuda() if name in MASKS else None
    if name == "additive":
        given.append(mask := mask.to(dtype).requires_grad_())
    found = []
    for function in (F.scaled_dot_product_attention, attention.attention_at_any_length):
        with torch.autocast("cuda", torch.float16, enabled=is_autocast):
            out = function(*given[:3], mask, is_causal=name == "causal", scale=0.1, enable_gqa=name == "grouped")
        kernels = [type(node).__name__ for node in nodes_behind([out])]
        found.append((out, torch.autograd.grad(out.square().sum(), given)))
    assert not any("Cudnn" in kernel for kernel in kernels), kernels
    assert_same(*found, tolerance=1e-2)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_checkpointed_attention_at_lengths_that_vary(graph_devices):
    def block(self, x):
        heads = self.wide(x).unflatten(-1, (2, 64)).transpose(1, 2).half()
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).float()

    build = model_of(lambda self, x: checkpoint(block, self, x, use_reentrant=False), wide=lambda _: nn.Linear(4, 128))
    options = {"rows": range(9, 20), "tolerance": 2e-2}
    assert_trains_like_one_device(build, graph_devices, lambda length: (torch.randn(6, length, 4),), **options)
