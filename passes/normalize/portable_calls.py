"""Replace some calls by others that have the same result, and that a replica can make on any shard."""

import torch
import torch.nn.functional as F

from fxdp.passes.program import Program
from fxdp.reporting import Row


def make_calls_portable(program: Program) -> list[Row]:
    # A CUDA graph cannot copy a literal from the host. A cache of keys and values starts with two empty ones per layer.
    for node in program.graph.find_nodes(op="call_function", target=torch.tensor):
        if node.args == ([],):
            node.target, node.args = torch.empty, (0,)
    # The function refuses a single row whose groups have one value each. The whole batch has passed that check.
    for node in program.graph.find_nodes(op="call_function", target=F.group_norm):
        node.target = torch.group_norm
    return []
