"""Emit a pipeline's ``GraphModule``: scatter, each stage's parts for all shards in diagonals, gather."""

import functools
import operator
from typing import Any

from torch import fx

from fxdp.passes.codegen.emit import Emitter
from fxdp.passes.codegen.parts import PartPlan, parts_of
from fxdp.passes.codegen.regions import Regions
from fxdp.passes.codegen.stages import Feed, StagePlan
from fxdp.passes.program import Program
from fxdp.runtime.pipeline.intermediates import HandOver
from fxdp.runtime.pipeline.part import Part


def pipeline_for(program: Program, shards: int) -> fx.GraphModule:
    """The program for this many shards. It takes the same arguments as one from `emit_for`."""
    if (shards, None) not in program.emitted:
        program.emitted[shards, None] = _PipelineEmitter(program, shards).emit(Regions())
    return program.emitted[shards, None]


class _PipelineEmitter(Emitter):
    class_name = "PipelineProgram"

    @functools.cached_property
    def _parts(self) -> list[PartPlan]:
        return parts_of(self._program)

    def _emit_stage(self, plan: StagePlan, number: int) -> None:
        """Emit all parts of a stage when its first one comes."""
        stage = self._parts[number].stage
        if number and self._parts[number - 1].stage == stage:
            return
        parts = {part: self._add_part(part, n) for n, part in enumerate(self._parts) if part.stage == stage}
        results: dict[fx.Node, list[fx.Node]] = {node: [] for part in parts for node in part.results}
        inner = {Feed(node, "carried"): shards for node, shards in results.items()}
        feeds = {part: [inner[feed] if feed in inner else self._feed(feed) for feed in part.feeds] for part in parts}
        launches = [(part, shard) for part in parts for shard in range(self._count)]
        # Within a tick the transfers come first, and the parts that are furthest along.
        for part, shard in sorted(launches, key=lambda job: (job[0].tick + job[1], not job[0].is_transfer, job[1])):
            inputs = (feed[shard] for feed in feeds[part])
            call = self._graph.call_module(parts[part], (self._split, shard, self._state, *inputs))
            for position, node in enumerate(part.results):
                results[node].append(self._call(operator.getitem, call, position, name=f"{node.name}_shard_{shard}"))
        inside = {node for part in parts for node in part.nodes}
        self._hand_on({node: shards for node, shards in results.items() if not inside.issuperset(node.users)}, stage)

    def _hand_on(self, results: dict[fx.Node, Any], stage: int) -> None:
        """Make a stage's results available to the later work, and join those that the user gets from its middle."""
        self._shards.update(results)
        inner = sorted(self._analysis.intermediates.intersection(results))
        if self._count == 1:  # the later work reads the very tensor that the user gets
            self._whole.update({(node, 0): results[node][0] for node in inner})
        elif inner:
            given = [(results[node], self._gather_options(node)) for node in inner]
            pair = self._call_module(f"hand_over_{stage}", HandOver(), self._split, given, list(results.values()))
            wholes, shards = (self._call(operator.getitem, pair, position) for position in range(2))
            self._whole.update(
                {(n, 0): self._call(operator.getitem, wholes, i, name=n.name) for i, n in enumerate(inner)}
            )
            self._shards.update({node: self._call(operator.getitem, shards, i) for i, node in enumerate(results)})

    def _add_part(self, plan: PartPlan, number: int) -> str:
        """Add the part's module to the program, and return its name."""
        name = f"{'transfer' if plan.is_transfer else 'part'}_{number}"
        (first, _), (others, _) = self._program.bodies[number]
        weights, owned = ([self._positions[node] for node in nodes] for nodes in (plan.weights, plan.owned))
        self._root.add_module(name, Part(name, plan.device, first, others, weights, owned))
        return name
