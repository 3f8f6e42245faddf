"""In a pipeline, bring the indices and the value of ``tensor[index] = value`` to the tensor's device.

Dynamo traces such an assignment without asking any ``TorchFunctionMode``, so nothing has moved its operands yet.
"""

import functools
import operator

from torch import Tensor, fx

from fxdp.devices.links import send
from fxdp.devices.redirect import spans_accelerators
from fxdp.passes.program import Program, add_call
from fxdp.reporting import Row


def move_indices(program: Program) -> list[Row]:
    for node in program.graph.find_nodes(op="call_function", target=operator.setitem):
        written, *operands = node.args
        if isinstance(written, fx.Node) and isinstance(tensor := written.meta.get("example_value"), Tensor):
            node.args = written, *fx.map_arg(operands, functools.partial(_beside, node, tensor))
    return []


def _beside(assignment: fx.Node, written: Tensor, operand: fx.Node) -> fx.Node:
    if not spans_accelerators([written, operand.meta.get("example_value")]):
        return operand
    return add_call(assignment, send, operand, written.device)
