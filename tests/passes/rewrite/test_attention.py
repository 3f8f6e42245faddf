import torch
import torch.nn.functional as F

from fxdp.passes.rewrite.attention import choose_attention
from tests.support.programs import after, calls


def test_plain_attention_is_left_alone():
    program, _ = after(choose_attention, lambda s, x: F.scaled_dot_product_attention(x, x, x), torch.randn(6, 3, 4))
    assert calls(program.graph.nodes) == ["scaled_dot_product_attention"]


def test_a_mask_takes_the_wrapper_that_lays_it_out():
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, attn_mask=torch.zeros(3, 3))

    program, _ = after(choose_attention, forward, torch.randn(6, 3, 4))
    assert calls(program.graph.nodes) == ["zeros", "attention"]


def test_a_length_that_varies_avoids_kernels_planned_per_length():
    program, rows = after(choose_attention, lambda s, x: F.scaled_dot_product_attention(x, x, x))
    assert calls(program.graph.nodes) == ["attention_at_any_length"]
    assert [row.found for row in rows] == ["a length that varies"]
