"""Replicas give attention a mask only where the plain model does."""

import pytest
import torch

from tests.forms.pipeline.support import llama
from tests.support.parity import assert_trains_like_one_device


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_merely_causal_mask_is_left_out_at_any_length(devices, is_packed):
    def inputs(rows):
        positions = {"position_ids": torch.arange(rows).remainder(3).repeat(rows, 1)} if is_packed else {}
        return {"input_ids": torch.randint(16, (rows, rows)), **positions}

    def build(device):
        return llama(num_hidden_layers=1, use_cache=False).to(device)

    program = assert_trains_like_one_device(build, devices, inputs, rows=(6, 7, 8))._dispatcher.program
    nodes = (node for part in program.modules() if isinstance(part, torch.fx.GraphModule) for node in part.graph.nodes)
    assert {node.kwargs.get("is_causal") for node in nodes} == {None, not is_packed}
