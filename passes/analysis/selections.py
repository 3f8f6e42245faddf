"""Selections by a boolean mask, as in ``logits[keep]``, whose length depends on the data but which stay in order."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import sympy
from torch import fx

from fxdp import _torch
from fxdp.passes.analysis.facts import Trace, Value, symbols_in
from fxdp.passes.meta import Meta


def find_selections(graph: fx.Graph, traces: dict[fx.Node, Trace], known: frozenset) -> frozenset:
    """The symbols that count what one mask selects. Torch's own checks on them are removed from the graph.

    Two masks may select equally many rows in all but not in each shard, so a symbol that stands for both is left out.
    """
    written = set().union(*(trace.written for trace in traces.values()))
    numbers = _number_values(traces, written)
    masks: dict[Any, set[int]] = defaultdict(set)
    for trace in traces.values():
        mask = trace.ops[-1].selecting_mask if trace.ops and isinstance(trace.result, Value) else None
        if mask and isinstance(length := trace.result.shape[0], sympy.Symbol):
            sources = [numbers[node] for node, value in trace.inputs.items() if value.key == mask.key]
            masks[length].add(sources[0] if sources and mask.storage not in written else id(trace))
    selections = frozenset(symbol for symbol, found in masks.items() if len(found) == 1) - known
    for node in reversed(graph.nodes):
        result = traces[node].result
        if node.target is _torch.RUNTIME_ASSERTION and isinstance(node.args[0], fx.Node):
            symbols = symbols_in(traces[node.args[0]].result)
            is_idle = bool(symbols & selections) and symbols <= selections | known
        else:
            is_idle = not node.users and isinstance(result, (sympy.Basic, bool)) and not traces[node].ops
        if is_idle and node.op != "placeholder":
            graph.erase_node(node)
            del traces[node]
    return selections


def _number_values(traces: dict[fx.Node, Trace], written: set[int]) -> dict[fx.Node, int]:
    """Equal numbers for nodes that compute the same value, such as two occurrences of ``target > 0``."""
    numbers: dict[fx.Node, int] = {}
    seen: dict[Hashable, int] = {}
    for node, trace in traces.items():
        is_pure = node.op.startswith("call") and not trace.draws and written.isdisjoint(trace.storages)
        arguments = repr(fx.map_arg((node.args, node.kwargs), lambda source: ("node", numbers.get(source, id(source)))))
        key = (node.target, arguments, Meta(node).mode) if is_pure else node
        numbers[node] = seen.setdefault(key, len(seen))
    return numbers
