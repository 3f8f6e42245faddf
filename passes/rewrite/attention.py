"""Attention: keep to the fused kernels, and to those that need no plan where the length varies."""

from typing import Any

import torch
import torch.nn.functional as F

from fxdp.passes.program import Program, location
from fxdp.reporting import Row
from fxdp.runtime.ops.attention import attention, attention_at_any_length

NAME = "attention"


def choose_attention(program: Program) -> list[Row]:
    rows = []
    for node in program.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given: dict[str, Any] = dict(zip(("query", "key", "value", "attn_mask"), node.args, strict=False)) | node.kwargs
        lengths = [given[name].meta["example_value"].shape[-2] for name in ("query", "key")]
        varies = any(isinstance(length, torch.SymInt) and length.node.expr.free_symbols for length in lengths)
        has_mask = given.get("attn_mask") is not None
        # Only cuDNN has a fused kernel for grouped queries with a mask.
        if varies and not (has_mask and given.get("enable_gqa")):
            node.target = attention_at_any_length
            rows.append(Row(NAME, location(node), "a length that varies", "uses no kernel that is planned per length"))
        elif has_mask:
            node.target = attention
    return rows
