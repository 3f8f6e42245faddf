"""Which nodes treat samples independently, judged by the ATen operators that they run.

``tracing`` records each node's operators, ``rules`` and ``flow`` follow the batch axis through them, ``partials``
recognises reductions, and ``placement`` decides where each node runs.
"""

import math
from typing import Any

from torch import fx

from fxdp.passes.analysis.facts import Batch, UnknownOp
from fxdp.passes.analysis.per_shard import ShardPlacer
from fxdp.passes.analysis.placement import Placer, Where
from fxdp.passes.analysis.selections import find_selections
from fxdp.passes.analysis.tracing import FakeRun
from fxdp.passes.program import Program


class Analysis:
    """The findings of `FakeRun` and `Placer` about one program, under the names that they have there."""

    def __init__(self, program: Program) -> None:
        fake_run = FakeRun(program)
        fake_run.run()
        self.traces, self.symbols, known = fake_run.traces, fake_run.symbols, frozenset(fake_run.symbols)
        self.batch = Batch(program.batch, known, find_selections(program.graph, self.traces, known))
        self.multiply_adds = sum(trace.multiply_adds for trace in self.traces.values())
        placer = (ShardPlacer if program.per_shard else Placer)(program, self.traces, self.batch)
        placer.run()
        placer.check_blocks()
        self.placements, self.owned, self.written = placer.placements, placer.owned, placer.written
        self.gathered = {node for node in placer.gathered if self.where(node) is Where.SPREAD}
        self.intermediates = set(filter(self.is_split, placer.intermediates))
        self.shard_statistics = placer.shard_statistics

    def where(self, node: fx.Node) -> Where:
        return self.placements[node].where

    def is_collective(self, node: Any) -> bool:
        return isinstance(node, fx.Node) and self.placements[node].is_collective

    def is_split(self, node: fx.Node) -> bool:
        """Whether the users of ``node`` find its value in shards."""
        return self.where(node) is Where.SPREAD and node not in self.gathered

    def is_changed(self, node: fx.Node) -> bool:
        """Whether the program writes in place to the memory of a result of ``node``."""
        return any(value.storage in self.written for value in self.traces[node].results)

    @property
    def spread_share(self) -> float:
        """The share of the multiply-adds that runs per device."""
        spread = sum(trace.multiply_adds for node, trace in self.traces.items() if self.where(node) is Where.SPREAD)
        return spread / self.multiply_adds if self.multiply_adds else 1.0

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
