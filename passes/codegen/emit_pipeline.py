"""Emit a pipeline's ``GraphModule``. Each stage is one call, which launches its parts for all shards in diagonals."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from fxdp.passes.analysis.intermediates import made_from
from fxdp.passes.codegen.casts import cast_types
from fxdp.passes.codegen.emit import Emitter
from fxdp.passes.codegen.parts import PartPlan, parts_of, results_of_stage
from fxdp.passes.codegen.rebuild import last_node, nodes_after
from fxdp.passes.codegen.regions import Regions
from fxdp.passes.codegen.stages import Feed, StagePlan
from fxdp.passes.outlining import outline
from fxdp.passes.program import Program
from fxdp.runtime.launch.step import Stage
from fxdp.runtime.pipeline.intermediates import hand_over
from fxdp.runtime.pipeline.part import Part, fetch
from fxdp.runtime.pipeline.stage import Findings, PipelineStage


def pipeline_for(program: Program, shards: int, findings: Mapping[int, Findings]) -> fx.GraphModule:
    """The program for this many shards. It takes the same arguments as one from `emit_for`.

    ``findings`` has an entry for each stage, by its number.
    """
    if (shards, None) not in program.emitted:
        program.emitted[shards, None] = _PipelineEmitter(program, shards, findings).emit(Regions())
    return program.emitted[shards, None]


class _PipelineEmitter(Emitter):
    class_name, split_name = "PipelineProgram", "batch_split"

    def __init__(self, program: Program, count: int, findings: Mapping[int, Findings]) -> None:
        super().__init__(program, count)
        self._findings, self._numbers = findings, {part: number for number, part in enumerate(parts_of(program))}

    def _emit_stage(self, plan: StagePlan, number: int) -> None:
        """Emit all parts of a stage when its first one comes."""
        assert isinstance(plan, PartPlan)
        parts = [part for part in self._numbers if part.stage == plan.stage]
        if plan is not parts[0]:
            return
        inner = {Feed(node, "carried") for part in parts for node in part.results}
        feeds = dict.fromkeys(feed for part in parts for feed in part.feeds if feed not in inner)
        sources = {feed: self._source(feed) for feed in feeds}
        results, last = results_of_stage(parts), last_node(self._graph)
        shards = self._launch(parts, {feed: self._shards_of(feed, *source) for feed, source in sources.items()})
        self._call(list, [shards[Feed(node, "carried")] for node in results])
        stage, findings = self._describe(parts), self._findings[plan.stage]
        leading, nodes = [self._step, self._split, self._state], list(nodes_after(last))
        name = f"stage_{plan.stage}"
        call = outline(
            self._root, name, nodes, leading, lambda body, _: PipelineStage(body, stage, findings), nodes[-1:]
        )
        self._hand_on(results, *call.users)

    def _source(self, feed: Feed) -> tuple[Any, dict[str, Any]]:
        """What a feed is taken from, and how it is cut. Other work may use these nodes too."""
        if feed.how == "carried":
            return self._shards[feed.node], {}
        return self._whole_value(feed.node), self._layout(feed.node) if feed.how.startswith("scatter") else {}

    def _shards_of(self, feed: Feed, source: Any, layout: dict[str, Any]) -> list[Any]:
        if feed.how in ("as_is", "replicate"):
            return [source] * self._count
        shards = source if feed.how == "carried" else self._transfer(feed.how, source, **layout)
        return [self._call(operator.getitem, shards, shard) for shard in range(self._count)]

    def _launch(self, parts: Sequence[PartPlan], shards: dict[Feed, list[Any]]) -> dict[Feed, list[Any]]:
        """Call each part for each shard, and add their results to ``shards``."""
        given = {part: self._add_part(part) for part in parts}
        launches = [(part, shard) for part in parts for shard in range(self._count)]
        # Within a tick the transfers come first, and the parts that are furthest along. A part that may make the host
        # wait comes last, when the other devices have their work.
        waits = {part: any(self._analysis.traces[node].needs_host for node in part.nodes) for part in parts}
        launches.sort(key=lambda job: (job[0].tick + job[1], not job[0].is_transfer, waits[job[0]], job[1]))
        for part, shard in launches:
            name, *held = given[part]
            call = self._graph.call_module(name, (self._split, shard, *held, *(shards[f][shard] for f in part.feeds)))
            for position, node in enumerate(part.results):
                result = self._call(operator.getitem, call, position, name=f"{node.name}_shard_{shard}")
                shards.setdefault(Feed(node, "carried"), []).append(result)
        return shards

    def _add_part(self, plan: PartPlan) -> tuple[str, Any, Any]:
        """Add the part's module to the program. Returns its name, and the nodes for its weights and its buffers."""
        name = f"{'transfer' if plan.is_transfer else 'part'}_{self._numbers[plan]}"
        first, others = self._program.bodies[self._numbers[plan]]
        draws = any(self._analysis.traces[node].draws for node in plan.nodes)
        self._root.add_module(name, Part(name, plan.device, first, others, draws, plan.is_transfer))
        weights = self._call(fetch, self._state, self._in_state(plan.weights), cast_types(self._program, plan))
        return name, weights, [self._call(operator.getitem, self._state, at) for at in self._in_state(plan.owned)]

    def _in_state(self, nodes: Sequence[fx.Node]) -> tuple[int, ...]:
        return tuple(self._positions[node] for node in dict.fromkeys(nodes))

    def _describe(self, parts: Sequence[PartPlan]) -> Stage | None:
        if self._count == 1:
            return None
        local = self._in_state([node for part in parts for node in part.weights])
        owned = self._in_state([node for part in parts for node in part.owned])
        draws = any(self._analysis.traces[node].draws for part in parts for node in part.nodes)
        return Stage(0, (), owned, (), draws, False, (), is_region=True, local=local, is_pipeline=True)

    def _hand_on(self, results: Sequence[fx.Node], found: fx.Node) -> None:
        """Make a stage's results available to the later work, and join those that the user gets from its middle."""
        inner = sorted(self._analysis.intermediates.intersection(results))
        given = [(results.index(node), self._gather_options(node)) for node in inner]
        behind = made_from(self._program.graph, self._analysis.traces, inner)
        pair = self._call(hand_over, self._split, found, given, [behind[node].bit_length() for node in results])
        wholes, shards = (self._call(operator.getitem, pair, position) for position in range(2))
        for position, node in enumerate(inner):
            self._whole[node, 0] = self._call(operator.getitem, wholes, position, name=node.name)
        for position, node in enumerate(results):
            self._shards[node] = self._call(operator.getitem, shards, position, name=f"{node.name}_shards")
