"""Which parts of a program may each become one autograd node, as a replayed or a compiled part does.

Backward from any output of such a node reaches all of its inputs. If one device's backward would not reach a tensor
that the user can see, autograd would call its hooks with ``None`` and free the saved tensors behind it.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from torch import fx

from fxdp.passes.analysis.placement import Where
from fxdp.passes.program import Program

Group = Collection[fx.Node]


def mergeable(program: Program, groups: Sequence[Group], keeps_apart: bool = False) -> list[bool]:
    """For each group of nodes, whether it can be merged together with the mergeable groups before it.

    With ``keeps_apart``, results that can each have a backward must not come to share a node either.
    """
    reach = _Reach(program, keeps_apart)
    if reach.is_unchanged_by(groups):
        return [True] * len(groups)
    merged: list[Group] = []
    for group in groups:
        merged += [group] if reach.is_unchanged_by([*merged, group]) else []
    return [any(group is own for own in merged) for group in groups]


def _numbered(nodes: Iterable[fx.Node]) -> dict[fx.Node, int]:
    return {node: 1 << number for number, node in enumerate(nodes)}


class _Reach:
    """Which of the tensors that the user can see a backward from each result reaches, as the bits of an integer."""

    def __init__(self, program: Program, keeps_apart: bool) -> None:
        self._traces = traces = program.analysis.traces
        self._nodes = [node for node in program.graph.nodes if traces[node].written or traces[node].requires_grad]
        self._results = [node for node in program.results if traces[node].requires_grad]
        weights = program.held_in_place.intersection(self._nodes)
        watched = {*self._results, *(node for node in self._nodes if node.op == "placeholder" and node not in weights)}
        # A merged node itself skips the hooks of weights. But it would free what their readers on the first device have
        # saved, which matters if final results that share no product can each have a backward.
        self._bits = _numbered(node for node in self._nodes if traces[node].multiply_adds)
        products = [
            own for node, own in zip(self._results, self._from_results([]), strict=True) if len(node.users) == 1
        ]
        if not all(first & second for first, second in itertools.combinations(products, 2)):
            watched |= {user for own in weights for user in own.users if program.analysis.where(user) is Where.ONCE}
            watched |= weights if keeps_apart else set()
        self._bits = _numbered(watched)
        self._exact = self._from_results([])

    def is_unchanged_by(self, groups: Sequence[Group]) -> bool:
        return self._from_results(groups) == self._exact

    def _from_results(self, groups: Sequence[Group]) -> list[int]:
        numbers = {node: number for number, group in enumerate(groups) for node in group}
        of_nodes, of_groups = defaultdict[fx.Node, int](int), defaultdict[int, int](int)
        while True:  # a group's later inputs also count for its earlier nodes
            known, of_writes = dict(of_groups), defaultdict[int, int](int)
            for node in self._nodes:
                trace, number, reach = self._traces[node], numbers.get(node), self._bits.get(node, 0)
                for source in node.all_input_nodes:
                    reach |= of_nodes[source]
                    if number is not None and numbers.get(source) != number:
                        of_groups[number] |= of_nodes[source]
                for storage in trace.read:
                    reach |= of_writes[storage]
                of_nodes[node] = reach = reach | (0 if number is None else of_groups[number])
                of_writes.update(dict.fromkeys(trace.written, reach))
            if of_groups == known:
                return [of_nodes[node] | of_writes[self._traces[node].result.storage] for node in self._results]
