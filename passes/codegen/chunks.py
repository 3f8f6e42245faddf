"""Cutting the stages into the chunks that Inductor compiles.

A chunk is usually one layer. Like layers then share a compilation, each layer waits only for its own weights, and its
gradients can leave while backward goes on. What cannot be compiled stays between the chunks, as plain operators.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from fxdp import _torch
from fxdp.passes.analysis.facts import DeclaredOp, Op, Value
from fxdp.passes.analysis.placement import Where
from fxdp.passes.analysis.tracing import is_projection
from fxdp.passes.codegen.merging import mergeable
from fxdp.passes.codegen.stage_body import StageBody
from fxdp.passes.codegen.stages import StagePlan
from fxdp.passes.meta import Block, Meta
from fxdp.passes.program import Program
from fxdp.reporting import Row
from fxdp.runtime.launch.chunk import ChunkSite, CodeCache
from fxdp.runtime.modes import as_leaf
from fxdp.runtime.ops.grouped import grouped_product
from fxdp.runtime.ops.recurrent import run_layer

NAME = "compile"

# On fake tensors these run a stand-in for the analysis, which Inductor would take for the operator itself.
_WITH_STAND_INS = (grouped_product, run_layer)

ModuleCall = tuple[str, Any]  # Dynamo's key for one call of a module, and the module's class


def mark_chunks(program: Program, stages: Sequence[tuple[StagePlan, StageBody, Any]]) -> list[Row]:
    """Give each chunk's nodes their `ChunkSite`. Each stage comes with its body and the device that it is traced on."""
    if not program.inductor:
        return []
    layers, last_writers = _find_layers(program), dict[int, fx.Node]()
    for node, trace in program.analysis.traces.items():
        last_writers |= dict.fromkeys(trace.written, node)
    chunks = [
        (plan, body, device, nodes)
        for plan, body, device in stages
        for nodes in _Cutter(program, body, device, layers, last_writers).cut()
    ]
    inside = [
        [node for node in map(body.sources.__getitem__, nodes) if program.analysis.where(node) is not Where.SHARED]
        for _, body, _, nodes in chunks
    ]
    cache, names = CodeCache(program.costs), Counter[str]()
    for plan, body, device, nodes in itertools.compress(chunks, mergeable(program, inside, keeps_apart=True)):
        sources = [body.sources[node] for node in nodes]
        layer = next(filter(None, map(layers.get, sources)), None)
        name = getattr(layer[1], "__name__", "a layer") if layer else "operators outside like layers"
        site, plan.compiled = ChunkSite(cache, name, device, is_checkpointed=Meta(nodes[0]).block is not None), True
        names[name] += 1
        for node, source in zip(nodes, sources, strict=True):
            Meta(node).site = site
            Meta(node).has_gradient = program.analysis.traces[source].requires_grad
    return [
        Row(NAME, "model", f"{count} x {name}", "compiled once for all that are alike") for name, count in names.items()
    ]


def _find_layers(program: Program) -> dict[fx.Node, ModuleCall | None]:
    """For each node, its layer: the outermost call of a module that has a twin, and several products in one stage."""
    stage_of = {node: plan for plan in program.schedule.stages for node in plan.nodes}
    stages: dict[ModuleCall, set[Any]] = defaultdict(set)
    stacks: dict[fx.Node, list[ModuleCall]] = {}
    products, stack = Counter[ModuleCall](), list[ModuleCall]()
    for node in program.graph.nodes:
        if node.meta.get("example_value") is not None or Meta(node).nn_module_stack:  # else it goes with the one before
            stack = [(key, kind) for key, (_, kind) in Meta(node).nn_module_stack.items()]
        stacks[node] = stack
        for call in stack if program.analysis.traces[node].multiply_adds and node in stage_of else ():
            products[call] += 1
            stages[call].add(stage_of[node])
    twins = Counter((kind, count) for (_, kind), count in products.items())
    layers = {
        call for call, count in products.items() if count > 1 and twins[call[1], count] > 1 and len(stages[call]) == 1
    }
    return {node: next(filter(layers.__contains__, stack), None) for node, stack in stacks.items()}


class _Cutter:
    """Cuts one stage's body. It leaves more and more nodes out, until each chunk can run as a function of its own."""

    def __init__(
        self,
        program: Program,
        body: StageBody,
        device: torch.device | None,
        layers: dict[fx.Node, ModuleCall | None],
        last_writers: dict[int, fx.Node],
    ) -> None:
        self._analysis, self._sources, self._last_writers = program.analysis, body.sources, last_writers
        self._batch = program.batch
        self._traces = {node: program.analysis.traces[source] for node, source in body.sources.items()}
        self._owned = {program.analysis.traces[node].result.storage for node in program.analysis.owned}
        self._groups: dict[fx.Node, Hashable] = {}
        self._left_out = {node for node in body.sources if not self._is_compilable(node, device)}
        for node, source in reversed(body.sources.items()):
            if self._analysis.where(source) is not Where.SHARED:
                self._groups[node] = Meta(node).block or layers[source]
            else:  # what several layers share would set the first apart from its twins
                groups = {user if user in self._left_out else self._groups.get(user, user) for user in node.users}
                group = self._groups[node] = next(iter(groups), None)
                self._left_out.update([node] if len(groups) != 1 or isinstance(group, fx.Node) else [])
        self._nodes = [node for node in body.graph.nodes if node in body.sources]

    def cut(self) -> list[list[fx.Node]]:
        while True:
            chunks = self._runs()
            if not (misfits := {node for chunk in chunks for node in self._misfits(chunk)} | self._cut_blocks(chunks)):
                return list(filter(self._is_worth_compiling, chunks))
            self._left_out |= misfits

    def _is_worth_compiling(self, chunk: Sequence[fx.Node]) -> bool:
        has_results = not set(chunk).issuperset(user for node in chunk for user in node.users)
        return has_results and any(_can_be_fused(op) for node in chunk for op in self._traces[node].ops)

    def _is_compilable(self, node: fx.Node, device: torch.device | None) -> bool:
        source, trace = self._sources[node], self._traces[node]
        # The backward of each chunk would recompute a checkpointed block that spans stages.
        if Meta(node).first_only or Meta(source).joint_block or source.target in (as_leaf, _torch.DATA_ATTRIBUTE):
            return False
        if source.target in _WITH_STAND_INS or Meta(source).across_processes:
            return False
        if any(map(self._is_varying_float, source.all_input_nodes)):  # each value would need a compilation
            return False
        is_traceable = all(
            op.call.is_traceable if isinstance(op, DeclaredOp) else not op.needs_host for op in trace.ops
        )
        is_local = all(value.device == device for value in (*trace.inputs.values(), *trace.results))
        return (
            is_traceable
            and is_local
            and not trace.reshaped
            and bool(trace.results or trace.written or node.op == "get_attr")
        )

    def _is_varying_float(self, source: fx.Node) -> bool:
        number = self._analysis.traces[source].result
        return isinstance(number, sympy.Expr) and not number.is_integer and bool(number.free_symbols - {self._batch})

    def _runs(self) -> list[list[fx.Node]]:
        """The longest runs of one group. A node that is left out ends a run, unless it can go before it."""
        runs: list[dict[fx.Node, None]] = [{}]
        touched, written, group = set[int](), set[int](), None
        for node in self._nodes:
            trace, used = self._traces[node], [source for source in node.all_input_nodes if source in runs[-1]]
            if node in self._left_out:
                ends = bool(used or trace.draws or trace.written & touched or trace.read & written)
            else:  # the user may ask for the gradient of an intermediate result
                ends = self._groups[node] != group or any(
                    self._sources[n] in self._analysis.intermediates for n in used
                )
            if ends:
                runs, touched, written = [*runs, {}], set(), set()
            if node not in self._left_out:
                runs[-1][node], group = None, self._groups[node]
                touched, written = touched | trace.read, written | trace.written
        return [list(run) for run in runs if run]

    def _misfits(self, chunk: Sequence[fx.Node]) -> set[fx.Node]:
        """The nodes that take a tuple or hand on anything but a tensor, or share memory with a write elsewhere."""
        inside, sources = set(chunk), {self._sources[node] for node in chunk}
        allocated = {s for node in chunk for s in self._traces[node].storages - self._traces[node].read}
        found = set()
        for node in chunk:
            source, trace = self._sources[node], self._traces[node]
            is_tensor = isinstance(trace.result, Value) or self._analysis.where(source) is Where.REDUCED
            # Compiled code would keep the tensors in a tuple as constants, which get no gradient.
            takes_tuple = is_projection(source, self._analysis.traces) and node.args[0] not in inside
            if takes_tuple or not (is_tensor or inside.issuperset(node.users)):
                found.add(node)
            for storage in (trace.storages & self._last_writers.keys()) - self._owned:
                last = self._last_writers[storage]
                if not (source > last or (last in sources and storage in allocated)):
                    found.add(node)
        return found

    def _cut_blocks(self, chunks: Sequence[Sequence[fx.Node]]) -> set[fx.Node]:
        """The nodes of each checkpointed block that is not one chunk. It then stays under torch's checkpoint."""
        members: dict[Block, list[fx.Node]] = defaultdict(list)
        for node in self._nodes:
            is_shared = self._analysis.where(self._sources[node]) is Where.SHARED
            if (block := Meta(node).block) and not (is_shared and node in self._left_out):
                members[block].append(node)
        whole = {frozenset(chunk) for chunk in chunks if not any(self._traces[n].written & self._owned for n in chunk)}
        return {node for nodes in members.values() if frozenset(nodes) not in whole for node in nodes} - self._left_out


def _can_be_fused(op: Op) -> bool:
    """Whether Inductor may gain from this operator. Products stay calls of the same libraries."""
    return isinstance(op, DeclaredOp) or not (
        op.op.is_view or op.multiply_adds or op.name in ("_to_copy", "_unsafe_view")
    )
