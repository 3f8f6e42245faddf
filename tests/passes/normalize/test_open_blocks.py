import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fxdp.errors import CaptureError
from fxdp.passes.meta import Block, Meta
from fxdp.passes.normalize.open_blocks import close_blocks, open_blocks
from fxdp.runtime.modes import Checkpointed
from tests.support.programs import after, calls, marked, node_named


def checkpointed(self, x):
    return self.b(checkpoint(lambda h: self.a(h).tanh(), x, use_reentrant=False))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def test_a_checkpointed_block_is_inlined_and_marked():
    program, _ = after(open_blocks, checkpointed)
    assert calls(program.graph.nodes) == ["linear", "tanh", "linear"]
    assert marked(program.graph, "block") == ["linear", "tanh"]
    assert Meta(node_named(program.graph, "tanh")).block == Block(0, is_reentrant=False)


def test_closing_puts_the_marked_nodes_back_under_a_checkpoint():
    program, _ = after(open_blocks, checkpointed)
    close_blocks(program.module, program.graph)
    (block,) = (part for part in program.module.children() if isinstance(part, Checkpointed))
    assert calls(block.body.graph.nodes) == ["linear", "tanh"]
    assert "tanh" not in calls(program.graph.nodes)


def test_a_custom_function_becomes_a_plain_call():
    program, rows = after(open_blocks, lambda s, x: Double.apply(s.a(x)))
    assert "apply_function" in calls(program.graph.nodes)
    assert [row.found for row in rows] == ["custom autograd function"]


def test_a_reentrant_checkpoint_that_cuts_gradients_off_is_refused():
    with pytest.raises(CaptureError, match="whose inputs need no gradient"):
        after(open_blocks, lambda s, x: checkpoint(s.a, x, use_reentrant=True))
