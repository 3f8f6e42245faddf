"""What a CUDA graph of a part of a program bakes in, or why there can be none."""

import re
from dataclasses import dataclass, field

import torch
from torch import fx

from fxdp.passes.analysis.facts import symbols_in
from fxdp.passes.analysis.placement import Where
from fxdp.passes.codegen.merging import mergeable
from fxdp.passes.codegen.stages import StagePlan, Unit, nodes_of
from fxdp.passes.meta import Meta
from fxdp.passes.program import Program, location, needs_grad, operator_name
from fxdp.runtime.modes import as_leaf

Obstacle = tuple[str, str]  # where, and what

_PLANNED = re.compile("conv|cudnn|fft|linalg")


@dataclass
class ReplayKey:
    """The inputs that must be as they were at capture for a replay to be right.

    Attributes:
        numbers: Inputs whose value is baked in.
        addresses: Inputs whose address is baked in.
        stages: How many stages, from the first, can each be CUDA graphs of their own.
        obstacle: What rules out the rest.
    """

    numbers: set[fx.Node] = field(default_factory=set)
    addresses: set[fx.Node] = field(default_factory=set)
    stages: int = 0
    obstacle: Obstacle | None = None

    def add(self, program: Program, unit: Unit) -> Obstacle | None:
        """Take in what a CUDA graph of ``unit`` depends on, unless there can be none."""
        analysis, found = program.analysis, _Dependencies(program)
        if obstacle := _obstacle(program, unit):
            return obstacle
        if isinstance(unit, StagePlan):
            for feed in unit.feeds:
                (found.add_value if feed.how == "as_is" else found.add_sizes)(feed.node)
            sources = [*unit.weights, *unit.owned, *(feed.node for feed in unit.feeds)]
        else:
            sources = unit.all_input_nodes
            for node in sources if _is_assignment_on_device(program, unit) else (unit, *sources):
                is_on_device = analysis.traces[node].results and not _is_on_host(program, node)
                (found.add_sizes if is_on_device else found.add_value)(node)
        held = [node for node in _behind_shared(program, sources) if node in program.held_in_place]
        for node in held:
            found.add_sizes(node)
        if found.obstacle is None:
            self.numbers |= found.numbers
            self.addresses.update(held)
        return found.obstacle


def replay_key(program: Program) -> ReplayKey:
    """The key for a CUDA graph of each stage on each replica."""
    key = ReplayKey()
    if collectives := list(filter(program.analysis.is_collective, program.schedule.units)):
        key.obstacle = location(nodes_of(collectives[0])[0]), "an exchange of statistics"
    else:
        key.obstacle = _write_across_stages(program)
    stages = program.schedule.stages
    for stage, can_merge in zip(stages, mergeable(program, [stage.nodes for stage in stages]), strict=True):
        if not (key.obstacle or can_merge):
            key.obstacle = location(stage.nodes[0]), "results that depend on different inputs with gradients"
        key.obstacle = key.obstacle or key.add(program, stage)
        key.stages += key.obstacle is None
    return key


def plans_for_each_shape(program: Program) -> bool:
    """Whether a library may time or allocate something for each new shape, which it cannot do in a capture."""
    return any(_PLANNED.search(op.name) for trace in program.analysis.traces.values() for op in trace.ops)


class _Dependencies:
    """The inputs from which some sizes and host values follow."""

    def __init__(self, program: Program) -> None:
        self._analysis = program.analysis
        self.numbers = {node for symbol, node in self._analysis.symbols.items() if symbol == program.batch}
        self.obstacle: Obstacle | None = None

    def add_sizes(self, node: fx.Node) -> None:
        analysis = self._analysis
        for symbol in symbols_in(analysis.traces[node].result):
            if symbol in analysis.symbols:
                self.numbers.add(analysis.symbols[symbol])
            elif analysis.traces[node].results:
                self.obstacle = location(node), "a shape that depends on the data"

    def add_value(self, node: fx.Node) -> None:
        trace = self._analysis.traces[node]
        is_number = not trace.results or all(value.device.type == "cpu" and not value.rank for value in trace.results)
        if not is_number or trace.draws or self._analysis.is_changed(node):
            self.obstacle = location(node), "a number or an index that comes through the host"
        elif node.op == "placeholder":
            self.numbers.add(node)
        else:
            self.add_sizes(node)
            for source in node.all_input_nodes:
                self.add_value(source)


def _is_on_host(program: Program, node: fx.Node) -> bool:
    return any(value.device.type != program.devices[0].type for value in program.analysis.traces[node].results)


def _is_assignment_on_device(program: Program, node: fx.Node) -> bool:
    """Whether it is ``x[i] = y``, which has no result, with neither a mask nor a tensor on the host."""
    trace, kind = program.analysis.traces[node], program.devices[0].type
    is_plain = all(value.device.type == kind and value.dtype != torch.bool for value in trace.inputs.values())
    return trace.result is None and bool(trace.written) and is_plain


def _behind_shared(program: Program, nodes: list[fx.Node]) -> set[fx.Node]:
    """``nodes``, and whatever the shared ones among them are computed from."""
    shared = [node for node in nodes if program.analysis.where(node) is Where.SHARED]
    return set(nodes).union(*(_behind_shared(program, node.all_input_nodes) for node in shared))


def _write_across_stages(program: Program) -> Obstacle | None:
    traces = program.analysis.traces
    for stage in program.schedule.stages:
        carried = {traces[feed.node].result.storage for feed in stage.feeds if feed.how == "carried"}
        for node in stage.nodes:
            if not carried.isdisjoint(traces[node].written):
                return location(node), f"{operator_name(node)} changes the result of an earlier stage in place"
    return None


def _obstacle(program: Program, unit: Unit) -> Obstacle | None:
    is_stage = isinstance(unit, StagePlan)
    sources = [*unit.weights, *(feed.node for feed in unit.feeds)] if isinstance(unit, StagePlan) else []
    for node in nodes_of(unit):
        trace = program.analysis.traces[node]
        stays_out = not is_stage and (trace.draws or _is_on_host(program, node) or Meta(node).assertion)
        if stays_out or node.op == "output" or trace.needs_host:
            return location(node), f"{operator_name(node)} needs the host"
        if trace.draws and Meta(node).joint_block:
            return location(node), "random numbers beside BatchNorm in a checkpointed block"
        if node.target is as_leaf and not any(map(needs_grad, sources)):
            return location(node), "a result that needs a gradient although no input does"
    return None
