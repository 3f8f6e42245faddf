"""Refuse a graph in which it matters that a tensor on another device is a copy, if the code was written for one."""

from fxdp.errors import CaptureError
from fxdp.passes.program import Program
from fxdp.reporting import Row

_REASON = "it writes to a tensor that it has also moved to another layer's device, and then uses the other of the two"


def refuse_writes_to_moved_values(program: Program) -> list[Row]:
    """On one device ``a.to(b.device)`` is ``a``, so a write to either shows in both."""
    traces = program.analysis.traces
    same: dict[int, set[int]] = {}  # for each storage, those that one device would not tell from it
    outdated: set[int] = set()
    for node in program.graph.nodes if program.is_placed else ():
        trace = traces[node]
        if any(value.storage in outdated for source in node.all_input_nodes for value in traces[source].results):
            raise CaptureError(_REASON)
        for storage in trace.written:
            outdated |= same.get(storage, set()) - {storage}
        if trace.is_transfer and (original := trace.ops[0].args["self"]).dtype == trace.result.dtype:  # noqa: SIM102
            if {original.device, trace.result.device} <= set(program.devices):
                group = same[trace.result.storage] = same.setdefault(original.storage, {original.storage})
                group.add(trace.result.storage)
    if any(value.storage in outdated for node in program.examples for value in traces[node].results):
        raise CaptureError(_REASON)
    return []
