"""Cutting one stage out of the analysed graph, as a graph that runs on a shard."""

import functools
import operator
from typing import Any

from torch import fx

from fxdp.passes.analysis.facts import Value
from fxdp.passes.analysis.placement import Where
from fxdp.passes.analysis.tracing import is_projection, size
from fxdp.passes.codegen.rebuild import Sizes, add_placeholder, copy_node, last_node, nodes_after
from fxdp.passes.codegen.stages import Feed, StagePlan
from fxdp.passes.meta import Meta
from fxdp.passes.program import Program, identifier


class StageBody:
    """Builds ``graph`` and completes ``plan`` with the inputs that the graph turns out to need.

    Attributes:
        sources: For each node of ``graph`` that works on tensors, the analysed node whose work it does.
        weights: For each analysed weight, the node that fetches it.
    """

    def __init__(self, program: Program, plan: StagePlan) -> None:
        self.graph = fx.Graph()
        self._program, self._analysis = program, program.analysis
        self._local: dict[fx.Node, fx.Node] = {}
        self.sources: dict[fx.Node, fx.Node] = {}
        self._numbers: set[fx.Node] = set()
        self.weights: dict[fx.Node, fx.Node] = {}
        self._owned: dict[fx.Node, fx.Node] = {}
        self._feeds: dict[Feed, fx.Node] = {}
        self._weight_list, self._rows = self.graph.placeholder("weights"), self.graph.placeholder("rows")
        self._whole_sizes = Sizes(self.graph, lambda symbol: self._feed(Feed(self._analysis.symbols[symbol], "as_is")))
        self._shard_sizes = Sizes(self.graph, lambda s: self._rows if s == program.batch else self._whole_sizes[s])
        for node in plan.nodes:
            self._add(node)
        self.graph.output(tuple(self._local[node] for node in plan.results))
        for placeholder in reversed([self._weight_list, *self._owned.values(), self._rows, *self._feeds.values()]):
            Meta(placeholder).block = None
            if placeholder is not (first := next(iter(self.graph.nodes))):
                first.prepend(placeholder)
        plan.weights, plan.owned, plan.feeds = list(self.weights), list(self._owned), list(self._feeds)

    def _add(self, node: fx.Node) -> None:
        placement, trace = self._analysis.placements[node], self._analysis.traces[node]
        last = last_node(self.graph)
        lookup = functools.partial(self._input, user=node)
        if reduction := placement.reduction:
            shard = lookup(*trace.inputs)
            if reduction.cast:
                shard = self.graph.call_method("to", (shard, reduction.cast))
            copy = self.graph.call_function(reduction.partial, (shard, reduction.dims, *reduction.partial_options))
            Meta(copy).mode = Meta(node).mode
        else:
            copy = copy_node(self.graph, node, lookup)
        self._local[node] = copy
        changed = [source for source, value in trace.inputs.items() if value.storage in trace.written]
        Meta(copy).writes = [self._origin(source) for source in changed if source not in self._analysis.owned]
        Meta(copy).first_only = placement.where is Where.FIRST
        Meta(copy).makes_tensor = not trace.inputs and isinstance(trace.result, Value)
        for added in nodes_after(last):
            Meta(added).block, Meta(added).draws = Meta(node).block, trace.draws
            if added.op != "placeholder" and not (Meta(added).before_block or added in self._numbers):
                self.sources.setdefault(added, node)

    def _origin(self, node: fx.Node) -> fx.Node | None:
        """The node of this stage that allocates the memory of ``node``."""
        traces = self._analysis.traces
        maker: Any = node.args[0] if is_projection(node, traces) else node
        for source, value in traces[maker].inputs.items():
            if value.storage == traces[node].result.storage:
                return self._origin(source)
        return self._local.get(node)

    def _input(self, node: fx.Node, user: fx.Node) -> Any:
        analysis, placement = self._analysis, self._analysis.placements[user]
        value = analysis.traces[node].result
        if node.target is size:
            last = last_node(self.graph)
            number = (self._whole_sizes if placement.whole_sizes else self._shard_sizes)[value]
            self._numbers.update(nodes_after(last))
            return number
        if analysis.where(node) is Where.SHARED:
            if node not in self._local:
                self._local[node] = copy_node(self.graph, node, functools.partial(self._input, user=node))
                self.sources[self._local[node]] = node
                Meta(self._local[node]).makes_tensor = isinstance(value, Value) and not analysis.traces[node].inputs
            return self._local[node]
        if analysis.is_split(node):
            return self._local.get(node) or self._feed(Feed(node, "carried"))
        if node in analysis.owned:
            buffer = self._placeholder(self._owned, node, node)
            Meta(buffer).buffer = True
            return buffer
        version = self._program.schedule.versions.get((user, node), 0)
        if node in placement.split_inputs:
            how = "scatter_row_numbers" if node in placement.row_indices else "scatter"
            return self._feed(Feed(node, how, version))
        if not isinstance(value, Value) or value.device.type != self._program.devices[0].type:
            return self._feed(Feed(node, "as_is"))
        if node in self._program.held_in_place and not analysis.is_changed(node):  # so it can travel in a bucket
            return self.weights.get(node) or self._fetch_weight(node)
        return self._feed(Feed(node, "replicate", version))

    def _fetch_weight(self, node: fx.Node) -> fx.Node:
        """Take a weight from the list just before its first use, so that a CUDA graph can wait for it there."""
        args, name = (self._weight_list, len(self.weights)), variable_name(self._program, node)
        self.weights[node] = self.graph.create_node("call_function", operator.getitem, args, name=name)
        Meta(self.weights[node]).before_block = True
        return self.weights[node]

    def _feed(self, feed: Feed) -> fx.Node:
        return self._placeholder(self._feeds, feed, feed.node)

    def _placeholder(self, table: dict, key: Any, node: fx.Node) -> fx.Node:
        if key not in table:
            table[key] = add_placeholder(self.graph, variable_name(self._program, node))
        return table[key]


def variable_name(program: Program, node: fx.Node) -> str:
    """The user's name for an input or a tensor of the model, else the name of the operation."""
    if argument := program.arguments.get(node):
        return identifier(argument.name)
    if node is program.analysis.symbols.get(program.batch):
        return "batch_size"
    return identifier(program.state.get(node, node.name))
