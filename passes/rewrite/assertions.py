"""Make an ``assert`` on a tensor raise on the host. Dynamo makes it a kernel, whose failure ends all use of CUDA."""

from fxdp import _torch
from fxdp.errors import CaptureError
from fxdp.passes.meta import Meta
from fxdp.passes.program import Program, location
from fxdp.reporting import Row
from fxdp.runtime.blame import require

NAME = "assertions"


def find_assertions(program: Program) -> list[Row]:
    """Mark the user's assertions, so that nothing is moved past one."""
    rows = []
    for node in program.graph.find_nodes(op="call_function", target=_torch.DEVICE_ASSERTION):
        if _torch.DEVICE_ASSERTION.__name__ in (node.stack_trace or "").rpartition('File "')[2]:
            continue  # the code asks for the kernel
        if program.per_shard:
            raise CaptureError(f"forward asserts something of a tensor ({location(node)})")
        Meta(node).assertion = True
        rows.append(Row(NAME, location(node), "assert on a tensor", "waits for the devices, between two stages"))
    return rows


def raise_on_the_host(program: Program) -> list[Row]:
    """Replace each marked assertion by a test on the host. The analysis comes first: it has no values to test."""
    for node in program.graph.nodes:
        if Meta(node).assertion:
            node.target, node.args = require, (*node.args, location(node))
    return []
