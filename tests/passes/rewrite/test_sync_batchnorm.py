import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fxdp.passes.rewrite.sync_batchnorm import sync_batchnorm
from tests.support.programs import CPU, NORM, after, marked, normed


@pytest.mark.parametrize("asked, count, expected", [(True, 2, ["batch_norm"]), (False, 2, []), (True, 1, [])])
def test_a_layer_is_a_collective_if_asked_and_on_several_devices(asked, count, expected):
    program, _ = after(sync_batchnorm, normed, members=NORM, sync_batchnorm=asked, devices=(CPU,) * count)
    assert marked(program.graph, "collective") == expected


def test_a_checkpointed_block_with_a_collective_becomes_joint():
    def forward(self, x):
        x = checkpoint(torch.sin, self.a(x), use_reentrant=False)
        return checkpoint(lambda h: F.batch_norm(h, None, None, training=True).tanh(), x, use_reentrant=False)

    program, _ = after(sync_batchnorm, forward, sync_batchnorm=True)
    assert marked(program.graph, "joint_block") == ["batch_norm", "tanh"]
    assert marked(program.graph, "block") == ["sin"]
