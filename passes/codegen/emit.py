"""Emit the data-parallel ``GraphModule``: scatter, replicas, criterion, gather."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from fxdp.passes.analysis.placement import Where
from fxdp.passes.analysis.tracing import size
from fxdp.passes.codegen.casts import cast_types
from fxdp.passes.codegen.join_rounds import join_rounds
from fxdp.passes.codegen.rebuild import Sizes, add_placeholder, copy_node, last_node, nodes_after
from fxdp.passes.codegen.regions import Regions
from fxdp.passes.codegen.stage_body import variable_name
from fxdp.passes.codegen.stages import Feed, StagePlan, nodes_of
from fxdp.passes.meta import Meta, inherit
from fxdp.passes.normalize.record_modes import apply_modes
from fxdp.passes.program import Program
from fxdp.reporting import Row
from fxdp.runtime.launch.stage import Broadcast, Replica
from fxdp.runtime.launch.step import Stage
from fxdp.runtime.ops.batchnorm import batch_norm_over_shards, training_arguments
from fxdp.runtime.ops.reductions import finish

NAME = "emit"

_BATCH_NORM_ARGUMENTS = ("running_mean", "running_var", "weight", "bias", "momentum", "eps", "group")


def emit(program: Program) -> list[Row]:
    stages = len(program.schedule.stages)
    count = len(program.devices)
    done = f"a GraphModule with {count} replica{'s' * (count != 1)} of {stages} stage{'s' * (stages != 1)}"
    module = emit_for(program, len(program.devices))
    return [Row(NAME, "net.code", f"{len(module.graph.nodes)} steps on the first device", done)]


def emit_for(program: Program, count: int, regions: Regions | None = None) -> fx.GraphModule:
    """The program for the first ``count`` devices. It takes a `Step`, the `program_inputs` and the state.

    With ``regions``, the units of each become one call, which the step replays as a CUDA graph.
    """
    key = count, regions
    if key not in program.emitted:
        program.emitted[key] = Emitter(program, count).emit(regions or Regions())
    return program.emitted[key]


def program_inputs(program: Program) -> list[fx.Node]:
    """The caller's tensors and the numbers that vary between calls."""
    symbols = program.analysis.symbols.values()
    return [node for node in program.examples if node not in program.state and (node.users or node in symbols)]


class Emitter:
    """Writes a program for ``count`` shards."""

    class_name, split_name = "DataParallelProgram", "split"

    def __init__(self, program: Program, count: int) -> None:
        self._program, self._analysis, self._count = program, program.analysis, count
        self._graph, self._root = fx.Graph(), nn.Module()
        self._step = self._graph.placeholder("step")
        inputs = program_inputs(program)
        self._whole: dict[Any, fx.Node] = {n: add_placeholder(self._graph, variable_name(program, n)) for n in inputs}
        self._state = add_placeholder(self._graph, "state")
        self._split = self._call(getattr, self._step, self.split_name, name="split")
        self._positions = {node: position for position, node in enumerate(program.state)}
        self._shards: dict[fx.Node, fx.Node] = {}
        self._fed: dict[Feed, list[fx.Node]] = {}
        self._handed_over: dict[fx.Node, fx.Node] = {}  # the user's tensor, of each result from within a region
        self._outside: set[fx.Node] = set()  # nodes that go before the block or the region that needs them
        self._stage_counts: Counter[str] = Counter()
        self._sizes = Sizes(self._graph, lambda symbol: self._whole[self._analysis.symbols[symbol]])

    def emit(self, regions: Regions) -> fx.GraphModule:
        stages = {plan: number for number, plan in enumerate(self._program.schedule.stages)}
        units = self._program.schedule.units
        for unit, following in itertools.zip_longest(units, units[1:]):
            last = last_node(self._graph)
            if isinstance(unit, StagePlan):
                self._emit_stage(unit, stages[unit])
            else:
                self._emit_node(unit)
            for node in filter(regions.intermediates.__contains__, nodes_of(unit)):
                self._hand_over(node)
            block = Meta(nodes_of(unit)[0]).joint_block
            draws = any(self._analysis.traces[node].draws for node in nodes_of(unit))
            for meta in (Meta(node) for node in nodes_after(last) if node not in self._outside):
                meta.joint_block, meta.region, meta.draws = block, regions.numbers.get(unit), draws
            goes_on = unit in regions.numbers and regions.numbers[unit] == regions.numbers.get(following)
            for node in nodes_of(unit) if regions.numbers and not goes_on else ():
                if node in self._analysis.gathered and not block:  # the region has ended
                    self._whole_value(node)
        apply_modes(self._graph, {})
        written = {position for node, position in self._positions.items() if self._analysis.is_changed(node)}
        join_rounds(self._root, self._graph, [self._step, self._split, self._state], written)
        return fx.GraphModule(self._root, self._graph, self.class_name)

    def _emit_node(self, node: fx.Node) -> None:
        lookup = functools.partial(self._whole_value, user=node)
        if node.op == "output" and self._program.per_shard:
            self._graph.output(fx.map_arg(node.args[0], lambda n: self._transfer("keep", self._shards[n])))
        elif node.op == "output":
            self._graph.output(fx.map_arg(node.args[0], lambda n: self._handed_over.get(n) or lookup(n)))
        elif self._analysis.is_collective(node):
            self._emit_batch_norm(node, lookup)
        else:
            self._whole[node] = self._copy(node, lookup)

    def _hand_over(self, node: fx.Node) -> None:
        """Give the user a result without ending the region. All later work reads the shards."""
        options = self._gather_options(node) | ({"lazy": True} if self._program.lazy_results else {})
        pair = self._graph.call_method("hand_over", (self._step, self._shards[node]), options)
        self._shards[node] = self._call(operator.getitem, pair, 0, name=f"{node.name}_shards")
        self._handed_over[node] = self._call(operator.getitem, pair, 1, name=node.name)

    def _emit_batch_norm(self, node: fx.Node, lookup: Callable) -> None:
        given = training_arguments(node.target, node.args, node.kwargs) or {}
        x = given["input"]
        is_split = self._analysis.is_split(x) or x in self._handed_over
        shards = self._shards[x] if is_split else self._transfer("scatter", lookup(x), **self._layout(x))
        self._outside.update([shards] if self._is_given(x) or self._may_keep_shards(x) else [])
        others = [given.get(name) for name in _BATCH_NORM_ARGUMENTS]
        call = self._call(batch_norm_over_shards, self._split, shards, *fx.map_arg(others, lookup), name=node.name)
        inherit(call, node)
        self._shards[node] = call

    def _call(self, target: Callable, *args: Any, name: str | None = None, **kwargs: Any) -> fx.Node:
        return self._graph.create_node("call_function", target, args, kwargs, name)

    def _transfer(self, method: str, value: fx.Node, **options: Any) -> fx.Node:
        return self._graph.call_method(method, (self._split, value), options)

    def _call_module(self, name: str, module: nn.Module, *args: Any) -> fx.Node:
        self._root.add_module(name, module)
        return self._graph.call_module(name, args)

    def _copy(self, node: fx.Node, lookup: Callable) -> fx.Node:
        if node.op == "get_attr":
            setattr(self._root, str(node.target), getattr(self._program.module, str(node.target)))
        return copy_node(self._graph, node, lookup)

    def _emit_stage(self, plan: StagePlan, number: int) -> None:
        feeds = [self._feed(feed) for feed in plan.feeds]
        stage = Stage(
            number,
            tuple(self._positions[node] for node in plan.weights),
            tuple(self._positions[node] for node in plan.owned),
            tuple(feed.how == "carried" for feed in plan.feeds),
            any(self._analysis.traces[node].draws for node in plan.nodes),
            plan.compiled,
            cast_types(self._program, plan),
        )
        kind = "criterion" if plan.is_criterion else "replica"
        earlier = self._stage_counts[kind]
        self._stage_counts[kind] += 1
        suffix = f"_stage_{earlier}" if earlier else ""
        name = f"broadcast{'_loss' * plan.is_criterion}{suffix}"
        launch = self._call_module(name, Broadcast(stage), self._step, self._state)
        results = []
        for index, body in enumerate(self._program.bodies[number][: self._count]):
            replica = Replica(index, self._program.devices[index], body)
            inputs = (feed[index] for feed in feeds)
            results.append(self._call_module(f"{kind}_{index}{suffix}", replica, launch, *inputs))
        joined = self._graph.call_method("join", (launch, *results))
        for position, node in enumerate(plan.results):
            name = f"criterion_{node.name}" if Meta(node).criterion else f"{node.name}_shards"
            self._shards[node] = self._call(operator.getitem, joined, position, name=name)

    def _feed(self, feed: Feed) -> list[fx.Node]:
        """The value that each replica gets."""
        if feed.how == "as_is":
            return [self._whole_value(feed.node)] * self._count
        is_carried = feed.how == "carried" or (feed.how == "scatter" and feed.node in self._handed_over)
        if feed not in self._fed:
            name = variable_name(self._program, feed.node)
            if is_carried:
                parts = self._shards[feed.node]
            elif feed.how == "replicate":
                parts = self._transfer("replicate", self._whole_value(feed.node))
            else:
                parts = self._transfer(feed.how, self._whole_value(feed.node), **self._layout(feed.node))
            self._fed[feed] = [
                self._call(operator.getitem, parts, i, name=f"{name}_shard_{i}") for i in range(self._count)
            ]
            if self._is_given(feed.node) or self._may_keep_shards(feed.node):
                self._outside |= {parts, *self._fed[feed]}
        # A block or a region hands on whole lists of shards.
        return self._fed.pop(feed) if is_carried else self._fed[feed]

    def _is_given(self, node: fx.Node) -> bool:
        """Whether it is an argument that can go to the replicas at any time, straight from where it lies."""
        return node in self._program.arguments and not self._analysis.is_changed(node)

    def _may_keep_shards(self, node: fx.Node) -> bool:
        """Whether it is gathered for the user as soon as it is made, and its shards can serve the later stages."""
        is_unchanged = node in self._analysis.gathered and not self._analysis.is_changed(node)
        return self._program.lazy_results and is_unchanged and not (Meta(node).joint_block or node in self._handed_over)

    def _layout(self, node: fx.Node) -> dict[str, Any]:
        (layout,) = self._analysis.placements[node].layouts
        assert layout is not None
        return {"dim": layout.dim} | ({} if layout.outer == 1 else {"outer": self._sizes[layout.outer]})

    def _whole_value(self, node: fx.Node, user: fx.Node | None = None) -> Any:
        if node.target is size:
            return self._sizes[self._analysis.traces[node].result]
        if node in self._positions:  # anew for each use, as a region has a state of its own
            name = variable_name(self._program, node)
            value = self._call(operator.getitem, self._state, self._positions[node], name=name)
            self._outside.update([] if node in self._program.held_in_place else [value])
            return value
        # The shards of a split value may be written again, and a later user then needs a later copy.
        key = (node, self._program.schedule.versions[user, node]) if user and self._analysis.is_split(node) else node
        if key not in self._whole:
            self._whole[key] = self._make_whole(node, is_result=user is not None and user.op == "output")
        return self._whole[key]

    def _make_whole(self, node: fx.Node, is_result: bool) -> fx.Node:
        placement, trace = self._analysis.placements[node], self._analysis.traces[node]
        if placement.where is Where.SHARED:
            return self._copy(node, self._whole_value)
        if reduction := placement.reduction:
            partials = self._transfer("gather_partials", self._shards[node])
            combined = self._call(reduction.combine, partials, *reduction.combine_options)
            dtypes = tuple(value.dtype for value in trace.results)
            return self._call(finish, combined, reduction.dropped, dtypes, name=node.name)
        options = self._gather_options(node)
        if self._may_keep_shards(node):
            feeds = (feed for stage in self._program.schedule.stages for feed in stage.feeds)
            returns = any(feed.node is node and feed.how == "scatter" for feed in feeds)
            options |= {"lazy": True} | ({"returns": True} if returns else {})
        elif self._program.lazy_results and self._analysis.is_split(node) and any(u.op == "output" for u in node.users):
            options["lazy"] = True
        if self._analysis.is_split(node) and self._analysis.is_changed(node) and not is_result:
            options["is_final"] = False
        return self._transfer("gather", self._shards[node], **options)

    def _gather_options(self, node: fx.Node) -> dict[str, Any]:
        options, value = self._layout(node), self._analysis.traces[node].result
        if value.order != tuple(range(value.rank)):
            options["order"] = value.order
        if len({device.type for device in self._program.devices}) > 1:
            options["dtype"] = value.dtype  # autocast has other rules on each type of device
        return options
