"""Keep the copies that one device makes of an argument or a result, although a shard might need none.

``x.contiguous()`` copies a strided ``x``, so on one device backward does not see a later edit to ``x``. A shard of
``x`` may be contiguous already, and backward would then read that shard, to which fxdp passes the edit on.
"""

from torch import fx

from fxdp.passes.analysis.facts import Trace
from fxdp.passes.meta import Meta
from fxdp.passes.program import Program, operator_name
from fxdp.reporting import Row


def keep_hidden_copies(program: Program) -> list[Row]:
    traces = program.analysis.traces

    def memory_of(nodes: list[fx.Node]) -> set[int]:
        return {value.storage for node in nodes for value in traces[node].results}

    given = memory_of([node for node in program.examples if node not in program.held_in_place])
    returned = memory_of(program.results)
    for node, trace in traces.items():
        if not any(op.name == "clone" for op in trace.ops) or operator_name(node) == "clone" or Meta(node).must_copy:
            continue
        copied = [source for source, value in trace.inputs.items() if _is_only_copied(trace, value.storage)]
        Meta(node).copied_inputs = [source for source in copied if trace.inputs[source].storage in given]
        is_only_a_copy = all(op.name in ("clone", "view", "_unsafe_view") for op in trace.ops)
        if is_only_a_copy and not Meta(node).copied_inputs and trace.requires_grad:
            Meta(node).must_copy = trace.results[0].storage in returned - trace.read
    return []


def _is_only_copied(trace: Trace, storage: int) -> bool:
    """Whether a node's operators do nothing with this memory but view it and copy it."""
    readers = [
        op for op in trace.ops if any(value.storage == storage for _, value in op.operands) and not op.op.is_view
    ]
    is_returned = any(value.storage == storage for value in trace.results)
    return {op.name for op in readers} == {"clone"} and not is_returned
