import pytest
import torch
from torch import nn

from fxdp.passes.rewrite.large_losses import cut_large_losses
from tests.support.parity import layers
from tests.support.programs import after, marked


@pytest.mark.parametrize("inductor, name", [(False, "cross_entropy_in_pieces"), (True, "cross_entropy")])
def test_cross_entropy_is_cut_unless_inductor_fuses_it(inductor, name):
    labels = torch.randint(3, (6,))
    program, _ = after(cut_large_losses, layers, criterion=nn.CrossEntropyLoss(), target=labels, inductor=inductor)
    assert marked(program.graph, "loss_terms") == [name]
