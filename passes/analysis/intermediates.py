"""Which of a pipeline's results can be handed to the user while the later work goes on with their shards.

Such results are linked into the history in a row, and each final result after the last one that it is made from. So a
backward from it reaches all earlier ones, and what they were made from. That is right only if one device's does too.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from torch import fx

from fxdp.passes.analysis.facts import Trace
from fxdp.passes.program import Program


def made_from(graph: fx.Graph, traces: Mapping[fx.Node, Trace], sources: Sequence[fx.Node]) -> Mapping[fx.Node, int]:
    """For each node, a number with a bit for each of the ``sources`` that a backward from it reaches."""
    bits = {node: 1 << number for number, node in enumerate(sources)}
    behind, written = defaultdict[fx.Node, int](int), defaultdict[int, int](int)
    nodes = [node for node in graph.nodes if node in traces]
    for node in nodes:
        trace = traces[node]
        if trace.written or trace.requires_grad:
            inputs = [*(behind[own] for own in node.all_input_nodes), *(written[storage] for storage in trace.read)]
            behind[node] = functools.reduce(operator.or_, inputs, bits.get(node, 0))
        for storage in trace.written:
            written[storage] |= behind[node]
    for node in nodes:
        behind[node] = functools.reduce(operator.or_, (written[v.storage] for v in traces[node].results), behind[node])
    return behind


def find_intermediates(program: Program, traces: dict[fx.Node, Trace], reused: Collection[fx.Node]) -> set[fx.Node]:
    """Those among the ``reused`` results that qualify. All shards have to meet at the others."""
    written = set[int]().union(*(trace.written for trace in traces.values()))
    followed = [node for node in program.graph.nodes if traces[node].requires_grad]
    given = [node for node in followed if node.op == "placeholder" and node not in program.state]
    candidates = sorted(reused)
    behind, arguments = made_from(program.graph, traces, [*given, *candidates]), (1 << len(given)) - 1
    finals = set(program.results).intersection(followed).difference(reused)
    numbered = dict(enumerate(candidates, len(given)))
    leads_to = {node: {own for own in finals if behind[own] >> number & 1} for number, node in numbered.items()}
    # Those on the longest way to a final result come first, so that a dead end does not keep them out of the row.
    main = max(sorted(finals), key=lambda final: behind[final].bit_count(), default=None)
    found = set[fx.Node]()
    for node in sorted(candidates, key=lambda node: main not in leads_to[node]):
        is_in_row = all(leads_to[max(node, own)] <= leads_to[min(node, own)] for own in found)
        if is_in_row and behind[node] & arguments == arguments and traces[node].result.storage not in written:
            found.add(node)
    return found
