"""Cut each stage of a pipeline into *parts*: runs of nodes that keep one device busy, and the transfers before each.

Part ``p`` of shard ``s`` is launched at tick ``p + s``, so the devices work on different shards at the same time. A
copy between two GPUs makes each of them wait for the other, so all transfers of a tick are launched before its work.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxdp.passes.analysis.facts import Trace
from fxdp.passes.analysis.tracing import is_projection
from fxdp.passes.codegen.chunks import mark_chunks
from fxdp.passes.codegen.pin_devices import pin
from fxdp.passes.codegen.stage_body import StageBody
from fxdp.passes.codegen.stages import StagePlan, results_of
from fxdp.passes.meta import Meta
from fxdp.passes.program import Program
from fxdp.reporting import Row
from fxdp.runtime.pipeline import products
from fxdp.runtime.pipeline.part import transfer

_SUMMING: dict[Any, Any] = {torch.nn.functional.linear: products.linear, torch.addmm: products.addmm}


@dataclass(eq=False)
class PartPlan(StagePlan):
    """The nodes of one part.

    Attributes:
        stage: The number of the stage that it was cut from.
        tick: When the first shard reaches it.
        device: Where it does its work, or where the part after a transfer does.
    """

    stage: int = 0
    tick: int = 0
    device: torch.device | None = None
    is_transfer: bool = False


def parts_of(program: Program) -> list[PartPlan]:
    return [part for part in program.schedule.stages if isinstance(part, PartPlan)]


def results_of_stage(parts: Sequence[PartPlan]) -> list[fx.Node]:
    """The nodes of one stage's parts whose values are used after it."""
    inside = {node for part in parts for node in part.nodes}
    return [node for part in parts for node in part.results if not inside.issuperset(node.users)]


def cut_into_parts(program: Program) -> list[Row]:
    """Replace each stage of the schedule by its parts."""
    for node, trace in program.analysis.traces.items():
        if trace.is_transfer and len(trace.inputs) == 1 and trace.ops[0].args.get("memory_format") is None:
            node.op, node.target = "call_function", transfer
            node.args, node.kwargs = (*trace.inputs, trace.result.device, trace.result.dtype), {}
    rounds = program.schedule.rounds
    cut = [_Cutter(program, n).cut(own) if isinstance(own, StagePlan) else [own] for n, own in enumerate(rounds)]
    rounds[:] = [own for parts in cut for own in parts]
    for part in program.schedule.stages:
        part.results = results_of(program, part)
    return []


def build_parts(program: Program) -> list[Row]:
    """Give each part two bodies: the first shard's, which also updates the buffers, and that of the others."""
    bodies = {plan: StageBody(program, plan) for plan in parts_of(program)}
    work = [(plan, body, plan.device) for plan, body in bodies.items() if plan.device and not plan.is_transfer]
    rows, home = mark_chunks(program, work), program.devices[0]
    for plan, body in bodies.items():
        graph = body.graph
        if plan.is_transfer:
            _merge_repeats(graph)
        elif not plan.compiled:
            _sum_in_products(graph)
        first = pin(program.module, graph, home, home, is_first=True)
        others = pin(program.module, graph, home, home, is_first=False) if plan.owned else first
        program.bodies.append([first, others])
    return rows


def _merge_repeats(graph: fx.Graph) -> None:
    """Send a tensor once, although each layer asks for it, as for an attention mask."""
    seen: dict[tuple, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=transfer):
        if (earlier := seen.setdefault((node.args, Meta(node).mode), node)) is not node:
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)


def _sum_in_products(graph: fx.Graph) -> None:
    """Let the matrix products add up their weights' gradients.

    A checkpoint is left alone, since its second run would no longer stop short of the block's last product.
    """
    for node in graph.nodes:
        if node.op == "call_function" and not (node.kwargs or Meta(node).block):
            node.target = _SUMMING.get(node.target, node.target)


class _Cutter:
    """Goes through one stage in order, and begins a part wherever the work moves on to another device."""

    def __init__(self, program: Program, stage: int) -> None:
        self._traces, self._written, self._stage = program.analysis.traces, program.analysis.written, stage
        self._tick = 0
        self._places: dict[fx.Node, tuple[int, bool]] = {}  # the tick, and whether it is in the work or before it
        self._devices: dict[int, torch.device] = {}
        self._after_work: set[fx.Node] = set()  # the nodes of this tick that must wait for its multiply-adds

    def cut(self, stage: StagePlan) -> list[PartPlan]:
        for node in stage.nodes:
            self._place(node, self._traces[node])
        parts: dict[tuple[int, bool], list[fx.Node]] = defaultdict(list)
        for node in stage.nodes:
            if is_projection(node, self._traces):
                self._places[node] = self._places[node.all_input_nodes[0]]
            parts[self._places[node]].append(node)
            if not self._places[node][1]:
                Meta(node).block = None  # or a checkpoint would repeat a transfer in the middle of the part's backward
                node.kwargs = {"is_amid_work": False} if node.target is transfer else node.kwargs
        return [
            PartPlan(nodes, stage=self._stage, tick=tick, device=self._devices.get(tick), is_transfer=not is_work)
            for (tick, is_work), nodes in sorted(parts.items())
        ]

    def _place(self, node: fx.Node, trace: Trace) -> None:
        if is_projection(node, self._traces):
            self._places[node] = self._places[maker := node.all_input_nodes[0]]
            self._after_work.update([node] * (maker in self._after_work))
            return
        is_work = bool(trace.multiply_adds and trace.results)
        is_elsewhere = any(value.device != self._devices.get(self._tick, value.device) for value in trace.results)
        follows_work = not self._after_work.isdisjoint(node.all_input_nodes)
        if (trace.is_transfer and follows_work) or (is_work and is_elsewhere):
            self._tick, self._after_work, follows_work = self._tick + 1, set(), False
        if is_work:
            self._devices[self._tick] = trace.results[0].device
        if is_work or follows_work:
            self._after_work.add(node)
        self._places[node] = self._tick, True
        # A transfer goes first, and with it the cheap work that leads up to it, such as shifting the labels.
        if trace.is_transfer and all(map(self._can_move, leading := self._within_this_work(node))):
            self._places.update(dict.fromkeys(leading, (self._tick, False)))

    def _within_this_work(self, last: fx.Node) -> set[fx.Node]:
        """``last``, and the nodes of this tick's work that it depends on."""
        found, pending = set[fx.Node](), [last]
        while pending:
            if (node := pending.pop()) not in found and self._places.get(node) == (self._tick, True):
                found.add(node)
                pending += node.all_input_nodes
        return found

    def _can_move(self, node: fx.Node) -> bool:
        trace = self._traces[node]
        return not trace.draws and self._written.isdisjoint(trace.storages)
