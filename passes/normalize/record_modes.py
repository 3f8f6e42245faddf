"""Replace the switch nodes of ``no_grad``, ``inference_mode`` and ``autocast`` by a mode on each node."""

from typing import Any

import torch
from torch import fx

from fxdp import _torch
from fxdp.errors import CaptureError
from fxdp.passes.meta import Meta
from fxdp.passes.program import Program, location, needs_grad
from fxdp.reporting import Row
from fxdp.runtime.modes import InMode, Mode


def record_modes(program: Program) -> list[Row]:
    """Mark each node with its mode and erase the switches, so that nodes can be reordered and sent elsewhere."""
    callers_grad = torch.is_grad_enabled()
    mode = Mode()
    outer: dict[fx.Node, Mode] = {}
    switches = []
    node: Any
    for node in program.graph.nodes:
        if node.target is _torch.SET_GRAD_ENABLED:
            mode = mode._replace(grad=None if node.args[0] == callers_grad else False)
        elif node.target is _torch.ENTER_AUTOCAST:
            outer[node], mode = mode, mode._replace(autocasts=(*mode.autocasts, tuple(node.args[:3])))
        elif node.target is _torch.ENTER_INFERENCE_MODE:
            outer[node], mode = mode, mode._replace(inference=node.args[0])
        elif node.target in (_torch.EXIT_AUTOCAST, _torch.EXIT_INFERENCE_MODE):
            mode = outer[node.args[0]]._replace(grad=mode.grad)
        elif node.target is not _torch.USAGE_LOG:
            if mode != Mode() and node.op.startswith("call"):
                # Turning them on changes nothing where no tensor needs one, as in the properties of a distribution.
                if mode.grad is not None and not callers_grad and any(map(needs_grad, (node, *node.all_input_nodes))):
                    raise CaptureError(f"the model turns gradients on while the caller has them off ({location(node)})")
                Meta(node).mode = mode
            continue
        switches.append(node)
    if mode != Mode():
        raise CaptureError("the model leaves gradient mode or autocast changed")
    for node in reversed(switches):
        program.graph.erase_node(node)
    return []


def apply_modes(graph: fx.Graph, kinds: dict[str, str]) -> None:
    """Make each node enter its recorded mode. ``kinds`` renames the device types of autocast."""
    for node in graph.nodes:
        if mode := Meta(node).mode:
            Meta(node).mode = None
            autocasts = tuple((kinds.get(kind, kind), dtype, is_on) for kind, dtype, is_on in mode.autocasts)
            node.op, node.target = "call_function", InMode(node.target, mode._replace(autocasts=autocasts))
