"""Which nodes treat samples independently, judged by the ATen operators that they run.

``tracing`` records each node's operators, ``rules`` and ``flow`` follow the batch axis through them, ``partials``
recognises reductions, and ``placement`` decides where each node runs.
"""

import math
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxdp.passes.analysis.facts import Batch, Trace, UnknownOp
from fxdp.passes.analysis.per_shard import ShardPlacer
from fxdp.passes.analysis.placement import Placement, Placer, Where
from fxdp.passes.analysis.selections import find_selections
from fxdp.passes.analysis.tracing import FakeRun
from fxdp.passes.program import Program


@dataclass(frozen=True)
class Analysis:
    """The findings of `FakeRun` and `Placer`, whose attributes of the same names these are."""

    batch: Batch
    traces: dict[fx.Node, Trace]
    symbols: dict[Any, fx.Node]
    placements: dict[fx.Node, Placement]
    gathered: set[fx.Node]
    intermediates: set[fx.Node]
    owned: set[fx.Node]
    written: set[int]
    shard_statistics: set[fx.Node]

    @classmethod
    def of(cls, program: Program) -> "Analysis":
        fake_run = FakeRun(program)
        fake_run.run()
        known = frozenset(fake_run.symbols)
        batch = Batch(program.batch, known, find_selections(program.graph, fake_run.traces, known))
        placer = (ShardPlacer if program.per_shard else Placer)(program, fake_run.traces, batch)
        placer.run()
        placer.check_blocks()
        gathered = {node for node in placer.gathered if placer.placements[node].where is Where.SPREAD}
        intermediates = set(filter(placer.is_split, placer.intermediates))
        found = placer.placements, gathered, intermediates, placer.owned, placer.written, placer.shard_statistics
        return cls(batch, fake_run.traces, fake_run.symbols, *found)

    def where(self, node: fx.Node) -> Where:
        return self.placements[node].where

    def is_collective(self, node: Any) -> bool:
        return isinstance(node, fx.Node) and self.placements[node].is_collective

    def is_split(self, node: fx.Node) -> bool:
        """Whether the users of ``node`` find its value in shards."""
        return self.where(node) is Where.SPREAD and node not in self.gathered

    @property
    def spread_share(self) -> float:
        """The share of the multiply-adds that runs per device."""
        total = sum(trace.multiply_adds for trace in self.traces.values())
        spread = sum(trace.multiply_adds for node, trace in self.traces.items() if self.where(node) is Where.SPREAD)
        return spread / total if total else 1.0

    @property
    def uncounted(self) -> tuple[str, ...]:
        """The operators that are not spread, and whose multiply-adds are not known."""
        kept = (trace for node, trace in self.traces.items() if self.where(node) is not Where.SPREAD)
        return tuple(sorted({op.name for trace in kept for op in trace.ops if isinstance(op, UnknownOp)}))

    @property
    def least_rows(self) -> int:
        """The fewest rows that a shard may have. BatchNorm refuses one with a single value per channel."""
        shapes = (self.traces[node].result.shape for node in self.shard_statistics)
        return 2 if any(math.prod((shape[0], *shape[2:])) == self.batch.symbol for shape in shapes) else 1
