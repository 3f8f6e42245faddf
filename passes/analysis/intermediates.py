"""Which of a pipeline's results can be handed to the user while the later work goes on with their shards.

Such results are linked into the history in a row, before all final results. So a backward from any final result
reaches them, and everything that they were made from. That is right only if one device's backward does too.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Collection

from torch import fx

from fxdp.passes.analysis.facts import Trace
from fxdp.passes.program import Program


def find_intermediates(program: Program, traces: dict[fx.Node, Trace], reused: Collection[fx.Node]) -> set[fx.Node]:
    """Those among the ``reused`` results that qualify. All shards have to meet at the others."""
    written = set[int]().union(*(trace.written for trace in traces.values()))
    followed = [node for node in program.graph.nodes if any(value.requires_grad for value in traces[node].results)]
    given = [node for node in followed if node.op == "placeholder" and node not in program.state]
    bits = {node: 1 << number for number, node in enumerate([*given, *reused])}
    behind = defaultdict[fx.Node, int](int)
    for node in followed:
        behind[node] = functools.reduce(operator.or_, (behind[own] for own in node.all_input_nodes), bits.get(node, 0))
    results = set(program.graph.output_node().all_input_nodes).intersection(followed)
    behind_all = functools.reduce(operator.and_, (behind[node] for node in results.difference(reused)), -1)
    arguments = (1 << len(given)) - 1
    return {
        node
        for node in reused
        if behind_all & bits[node]
        and behind[node] & arguments == arguments
        and traces[node].result.storage not in written
    }
