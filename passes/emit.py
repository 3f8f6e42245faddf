"""Emit the data-parallel ``GraphModule``: scatter, replicas, criterion, gather."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from fxdp.passes.analysis.placement import Where
from fxdp.passes.analysis.tracing import size
from fxdp.passes.program import Program
from fxdp.passes.rebuild import Sizes, add_placeholder, copy_node
from fxdp.passes.record_modes import apply_modes
from fxdp.passes.stage_body import variable_name
from fxdp.passes.stages import Feed, StagePlan
from fxdp.reporting import Row
from fxdp.runtime.reductions import finish
from fxdp.runtime.stage import Broadcast, Replica, Stage

NAME = "emit"


def emit(program: Program) -> list[Row]:
    stages = len(program.schedule.stages)
    count = len(program.devices)
    done = f"a GraphModule with {count} replica{'s' * (count != 1)} of {stages} stage{'s' * (stages != 1)}"
    module = emit_for(program, len(program.devices))
    return [Row(NAME, "net.code", f"{len(module.graph.nodes)} steps on the first device", done)]


def emit_for(program: Program, count: int) -> fx.GraphModule:
    """The program for the first ``count`` devices. It takes a `Step`, the `program_inputs` and the state."""
    if count not in program.emitted:
        program.emitted[count] = _Emitter(program, count).emit()
    return program.emitted[count]


def program_inputs(program: Program) -> list[fx.Node]:
    """The caller's tensors and the numbers that vary between calls."""
    symbols = program.analysis.symbols.values()
    return [node for node in program.examples if node not in program.state and (node.users or node in symbols)]


class _Emitter:
    def __init__(self, program: Program, count: int) -> None:
        self._program, self._analysis, self._count = program, program.analysis, count
        self._graph, self._root = fx.Graph(), nn.Module()
        self._step = self._graph.placeholder("step")
        inputs = program_inputs(program)
        self._whole: dict[Any, fx.Node] = {n: add_placeholder(self._graph, variable_name(program, n)) for n in inputs}
        self._state = add_placeholder(self._graph, "state")
        self._split = self._call(getattr, self._step, "split", name="split")
        self._positions = {node: position for position, node in enumerate(program.state)}
        self._shards: dict[fx.Node, fx.Node] = {}
        self._fed: dict[Feed, list[fx.Node]] = {}
        self._sizes = Sizes(self._graph, lambda symbol: self._whole[self._analysis.symbols[symbol]])

    def emit(self) -> fx.GraphModule:
        number = 0
        for round_ in self._program.schedule.rounds:
            if isinstance(round_, StagePlan):
                self._emit_stage(round_, number)
                number += 1
                continue
            for node in round_:
                lookup = functools.partial(self._whole_value, user=node)
                if node.op == "output" and self._program.per_shard:
                    self._graph.output(fx.map_arg(node.args[0], lambda n: self._transfer("keep", self._shards[n])))
                elif node.op == "output":
                    self._graph.output(fx.map_arg(node.args[0], lookup))
                else:
                    self._whole[node] = self._copy(node, lookup)
        apply_modes(self._graph, {})
        return fx.GraphModule(self._root, self._graph, "DataParallelProgram")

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
            self._frees_weights(plan),
            plan.compiled,
        )
        kind = "criterion" if plan.is_criterion else "replica"
        earlier = sum(other.is_criterion == plan.is_criterion for other in self._program.schedule.stages[:number])
        suffix = f"_stage_{earlier}" if earlier else ""
        name = f"broadcast{'_loss' * plan.is_criterion}{suffix}"
        launch = self._call_module(name, Broadcast(stage), self._step, self._state)
        results = []
        for index, body in enumerate(self._program.bodies[number][: self._count]):
            replica = Replica(index, self._program.devices[index], *body)
            inputs = (feed[index] for feed in feeds)
            results.append(self._call_module(f"{kind}_{index}{suffix}", replica, launch, *inputs))
        joined = self._graph.call_method("join", (launch, *results))
        for position, node in enumerate(plan.results):
            name = f"criterion_{node.name}" if node.meta.get("criterion") else f"{node.name}_shards"
            self._shards[node] = self._call(operator.getitem, joined, position, name=name)

    def _frees_weights(self, plan: StagePlan) -> bool:
        """A use of a weight that autograd does not follow may be saved or recomputed after the gradient is known."""
        traces = self._analysis.traces
        trainable = {traces[node].result.storage for node in plan.weights if traces[node].result.requires_grad}
        readers = (trace for trace in traces.values() if trace.results and not trainable.isdisjoint(trace.read))
        return all(value.requires_grad for trace in readers for value in trace.results)

    def _feed(self, feed: Feed) -> list[fx.Node]:
        """The value that each replica gets."""
        if feed.how == "as_is":
            return [self._whole_value(feed.node)] * self._count
        if feed not in self._fed:
            name = variable_name(self._program, feed.node)
            if feed.how == "carried":
                parts = self._shards[feed.node]
            elif feed.how == "replicate":
                parts = self._transfer("replicate", self._whole_value(feed.node))
            else:
                parts = self._transfer(feed.how, self._whole_value(feed.node), **self._layout(feed.node))
            self._fed[feed] = [
                self._call(operator.getitem, parts, i, name=f"{name}_shard_{i}") for i in range(self._count)
            ]
        return self._fed[feed]

    def _layout(self, node: fx.Node) -> dict[str, Any]:
        (layout,) = self._analysis.placements[node].layouts
        assert layout is not None
        return {"dim": layout.dim} | ({} if layout.outer == 1 else {"outer": self._sizes[layout.outer]})

    def _whole_value(self, node: fx.Node, user: fx.Node | None = None) -> Any:
        if node.target is size:
            return self._sizes[self._analysis.traces[node].result]
        # The shards of a split value may be written again, and a later user then needs a later copy.
        key = (node, self._program.schedule.versions[user, node]) if user and self._analysis.is_split(node) else node
        if key not in self._whole:
            self._whole[key] = self._make_whole(node)
        return self._whole[key]

    def _make_whole(self, node: fx.Node) -> fx.Node:
        placement, trace = self._analysis.placements[node], self._analysis.traces[node]
        if node in self._positions:
            name = variable_name(self._program, node)
            return self._call(operator.getitem, self._state, self._positions[node], name=name)
        if placement.where is Where.SHARED:
            return self._copy(node, self._whole_value)
        if reduction := placement.reduction:
            partials = self._transfer("gather_partials", self._shards[node])
            combined = self._call(reduction.combine, partials, *reduction.combine_options)
            dtypes = tuple(value.dtype for value in trace.results)
            return self._call(finish, combined, reduction.dropped, dtypes, name=node.name)
        options, value = self._layout(node), trace.result
        if value.order != tuple(range(value.rank)):
            options["order"] = value.order
        if len({device.type for device in self._program.devices}) > 1:
            options["dtype"] = value.dtype  # autocast has other rules on each type of device
        return self._transfer("gather", self._shards[node], **options)
