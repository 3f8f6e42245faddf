"""Under ``compile=True``, keep images in the layout in which GPUs convolve them in half precision.

Inductor does that within a chunk, but would transpose them back at the end of each. A tensor keeps the new layout only
if all its uses are blind to layouts, so the user and each view get the strides that one device gives. So do the
gradients of arguments, of results and of code that has a backward of its own.
"""

import torch
from torch import fx

from fxdp.passes.analysis.facts import DeclaredOp, Value
from fxdp.passes.analysis.placement import Where
from fxdp.passes.meta import Meta
from fxdp.passes.program import Program
from fxdp.reporting import Row
from fxdp.runtime.modes import apply_function
from fxdp.runtime.ops.batchnorm_steps import moments, normalize

_PLAIN = (0, 1, 2, 3)  # the order of a contiguous image's axes


def choose_channels_last(program: Program) -> list[Row]:
    """Mark the convolutions that get their input as channels last, and the nodes whose result is laid out again."""
    analysis, moved = program.analysis, set[fx.Node]()
    for node in program.graph.nodes if program.inductor else ():
        value = analysis.traces[node].result
        if not _is_plain_image(program, node) or value.storage in analysis.traces[node].read:
            continue
        is_convolution = (
            node.target is torch.conv2d and value.dtype in (torch.float16, torch.bfloat16) and len(node.args) > 1
        )
        if not is_convolution and moved.isdisjoint(node.all_input_nodes):
            continue
        if analysis.is_split(node) and all(_is_blind(program, user, value) for user in node.users):
            moved.add(node)
            Meta(node).takes_channels_last = is_convolution
        else:
            Meta(node).restores_layout = not moved.isdisjoint(node.all_input_nodes)
    if moved:
        _restore_gradients(program, moved)
    return []


def _restore_gradients(program: Program, moved: set[fx.Node]) -> None:
    """Mark where a gradient in the new layout would flow on to code that may depend on its strides."""
    exposed, results = set[fx.Node](), set(program.results)
    for node in program.graph.nodes:
        trace, others = program.analysis.traces[node], [own for own in node.all_input_nodes if own not in moved]
        if node in moved or len(others) < len(node.all_input_nodes):
            Meta(node).contiguous_gradients = [
                source
                for source, value in trace.inputs.items()
                if source in exposed and value.order == _PLAIN and value.storage not in trace.written
            ]
        is_argument = node.op == "placeholder" and node not in program.held_in_place
        has_own_backward = node.target is apply_function or any("::" in op.name for op in trace.ops)
        sees_gradient = is_argument or has_own_backward or node in results or not exposed.isdisjoint(others)
        if sees_gradient and node not in moved and trace.requires_grad:
            exposed.add(node)
            exposed.update(own for own in others if own in trace.inputs and trace.inputs[own].storage in trace.written)


def _is_plain_image(program: Program, node: fx.Node) -> bool:
    value = program.analysis.traces[node].result
    is_spread = program.analysis.where(node) is Where.SPREAD and not program.analysis.is_collective(node)
    return is_spread and isinstance(value, Value) and value.order == _PLAIN


def _is_blind(program: Program, user: fx.Node, image: Value) -> bool:
    """Whether ``user`` works with ``image`` in any layout, and makes nothing whose own layout could not be restored."""
    trace = program.analysis.traces[user]
    if user.target is moments:
        return program.analysis.where(user) is Where.REDUCED
    if user.target is apply_function or not (trace.ops and _is_plain_image(program, user)) or trace.reshaped:
        return False
    if trace.result.storage in trace.read and not trace.written:
        return False
    readers = [op for op in trace.ops if any(operand.storage == image.storage for _, operand in op.operands)]
    is_known = all(not (isinstance(op, DeclaredOp) or op.op.is_view or "::" in op.name) for op in readers)
    return user.target is normalize or is_known
