"""What a CUDA graph of a program's stages bakes in, or why there can be none."""

from dataclasses import dataclass, field

from torch import fx

from fxdp import _torch
from fxdp.passes.analysis.facts import Value, symbols_in
from fxdp.passes.program import Program, location, needs_grad, operator_name
from fxdp.passes.stages import StagePlan
from fxdp.runtime.modes import as_leaf


@dataclass
class ReplayKey:
    """Attributes:
    numbers: Inputs whose value is baked in.
    addresses: Inputs whose address is baked in.
    stages: How many stages, from the first, can be graphs.
    obstacle: Where, and what, rules out the rest.
    """

    numbers: set[fx.Node] = field(default_factory=set)
    addresses: set[fx.Node] = field(default_factory=set)
    stages: int = 0
    obstacle: tuple[str, str] | None = None


def replay_key(program: Program) -> ReplayKey:
    analysis, key = program.analysis, ReplayKey()
    key.numbers.update(node for symbol, node in analysis.symbols.items() if symbol == program.batch)

    def depend_on_symbols(node: fx.Node) -> None:
        for symbol in symbols_in(analysis.traces[node].result):
            if symbol in analysis.symbols:
                key.numbers.add(analysis.symbols[symbol])
            elif isinstance(analysis.traces[node].result, Value):
                key.obstacle = location(node), "a shape that depends on the data"

    def depend_on_value(node: fx.Node) -> None:
        trace = analysis.traces[node]
        is_number = not isinstance(trace.result, Value) or (trace.result.device.type == "cpu" and not trace.result.rank)
        if not is_number or trace.draws or any(value.storage in analysis.written for value in trace.results):
            key.obstacle = location(node), "a number or an index that comes through the host"
        elif node.op == "placeholder":
            key.numbers.add(node)
        else:
            depend_on_symbols(node)
            for source in node.all_input_nodes:
                depend_on_value(source)

    absent = _torch.missing(_torch.Feature.CUDA_GRAPHS)
    key.obstacle = ("model", _torch.lack(absent)) if absent else _write_across_stages(program)
    for stage in program.schedule.stages:
        numbers = set(key.numbers)
        key.obstacle = key.obstacle or _obstacle(program, stage)
        for feed in stage.feeds if key.obstacle is None else ():
            (depend_on_value if feed.how == "as_is" else depend_on_symbols)(feed.node)
        for node in stage.weights:
            depend_on_symbols(node)
        if key.obstacle:
            key.numbers = numbers
            break
        key.addresses.update(stage.weights, stage.owned)
        key.stages += 1
    return key


def _write_across_stages(program: Program) -> tuple[str, str] | None:
    traces = program.analysis.traces
    for stage in program.schedule.stages:
        carried = {traces[feed.node].result.storage for feed in stage.feeds if feed.how == "carried"}
        for node in stage.nodes:
            if not carried.isdisjoint(traces[node].written):
                return location(node), f"{operator_name(node)} changes the result of an earlier stage in place"
    return None


def _obstacle(program: Program, stage: StagePlan) -> tuple[str, str] | None:
    sources = [*stage.weights, *(feed.node for feed in stage.feeds)]
    leaves = [node for node in stage.nodes if node.target is as_leaf]
    if leaves and not any(map(needs_grad, sources)):
        return location(leaves[0]), "a result that needs a gradient although no input does"
    for node in stage.nodes:
        trace = program.analysis.traces[node]
        if any(op.needs_host for op in trace.ops):
            return location(node), f"{operator_name(node)} needs the host"
        if trace.draws and "block" in node.meta and any(value.requires_grad for value in trace.results):
            return location(node), "random numbers in a checkpointed block"
    return None
