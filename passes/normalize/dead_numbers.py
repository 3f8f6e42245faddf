"""Drop the numbers that capture has replaced by their tensor. Reading one would wait for the device."""

from fxdp.passes.meta import Meta
from fxdp.passes.program import Program
from fxdp.reporting import Row


def drop_dead_numbers(program: Program) -> list[Row]:
    for node in reversed(program.graph.nodes):
        if Meta(node).replaced and not node.users:
            program.graph.erase_node(node)
    return []
