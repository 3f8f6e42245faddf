"""Take a cross entropy over a large vocabulary a few rows at a time."""

import torch.nn.functional as F

from fxdp.passes.meta import Meta
from fxdp.passes.program import Program
from fxdp.reporting import Row
from fxdp.runtime.ops.losses import cross_entropy_in_pieces


def cut_large_losses(program: Program) -> list[Row]:
    """Cut it into pieces, unless Inductor fuses it. The analysis comes first: it would take the cut for mixing."""
    for node in () if program.inductor else program.graph.find_nodes(op="call_function", target=F.cross_entropy):
        if Meta(node).loss_terms:
            node.target = cross_entropy_in_pieces
    return []
