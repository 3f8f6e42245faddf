"""Turn ``torch.tensor([])`` into ``torch.empty(0)``, which copies nothing from the host.

Each replica can then make it for itself, within a CUDA graph. A cache of keys and values starts with two per layer.
"""

import torch

from fxdp.passes.program import Program
from fxdp.reporting import Row


def replace_empty_literals(program: Program) -> list[Row]:
    for node in program.graph.find_nodes(op="call_function", target=torch.tensor):
        if node.args == ([],):
            node.target, node.args = torch.empty, (0,)
    return []
