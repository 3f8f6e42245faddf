"""Matching a captured graph's inputs with the call that was traced."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fxdp import _torch
from fxdp.errors import CaptureError
from fxdp.passes.program import Argument, Program, user_line
from fxdp.runtime import tree
from fxdp.runtime.arguments import Call
from fxdp.runtime.references import ReferenceGraph


def program_for(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    call: Call,
    references: ReferenceGraph,
    devices: tuple[torch.device, ...],
) -> Program:
    """``batch`` stays ``None`` if the graph does not depend on the batch size, or is fixed to one."""
    passed: dict[int, Argument] = {}
    for slot in reversed(call.slots):
        for path, leaf in tree.leaves(slot.value, slot.path):
            if isinstance(leaf, Tensor):
                passed[id(leaf)] = Argument(tree.describe(path), slot.role if isinstance(slot.role, int) else None)
    examples = dict(zip((node for node in module.graph.nodes if node.op == "placeholder"), inputs, strict=True))
    arguments = {node: passed[id(value)] for node, value in examples.items() if id(value) in passed}
    program = Program(module, examples, arguments, references, devices)
    sizes = [node.meta["example_value"].shape[arg.axis] for node, arg in arguments.items() if arg.axis is not None]
    sizes += [node.meta["example_value"] for node in examples if _is_batch_size(node, call)]
    expressions = {size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes}
    if len(expressions) == 1 and isinstance(symbol := expressions.pop(), sympy.Symbol):
        program.batch = symbol
    return program


def _is_batch_size(node: fx.Node, call: Call) -> bool:
    """The size may be an input when its tensor is not."""
    return bool(call.axes) and _torch.source_name(node) == f"L['batch'][0][0].size()[{call.axes[0][1]}]"


class FixedBatchSize(CaptureError):
    """The trace holds for one batch size only, and so cannot run on a shard."""


def fixed_batch_size(program: Program, rows: int) -> FixedBatchSize:
    line = user_line(_torch.stack_that_fixed(_torch.fake_mode_of(program.graph), rows))
    return FixedBatchSize(
        f"the code ties the batch size to {rows}{f' ({line})' if line else ''}, as a loop over the rows does, a "
        "function that takes no symbolic size (in a loss, move it to criterion=), or an argument that is as long as "
        "the batch by chance and needs in_dims"
    )
