"""A cross entropy over a large vocabulary is taken a few rows at a time."""

import torch.nn.functional as F

from fxdp.passes.program import Program
from fxdp.reporting import Row
from fxdp.runtime.ops.losses import cross_entropy_in_pieces


def cut_large_losses(program: Program) -> list[Row]:
    """After the analysis, which would take a cut along the batch for mixing. Inductor fuses the loss instead."""
    for node in () if program.inductor else program.graph.find_nodes(op="call_function", target=F.cross_entropy):
        if node.meta.get("loss_terms"):
            node.target = cross_entropy_in_pieces
    return []
