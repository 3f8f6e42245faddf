"""How much a program computes, at whatever sizes it is called with."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from fxdp.passes.analysis import Analysis
from fxdp.passes.analysis.facts import Op, symbols_in
from fxdp.passes.analysis.placement import Where

_MOST_MIXING = 0.05  # of the multiply-adds
LITTLE_SPREAD = 0.75


class Work(NamedTuple):
    """Multiply-adds: all of them, and those that run per device.

    Attributes:
        uncounted: The names of the code on the first device whose multiply-adds are not known.
        grouped: How many of those that run per device belong to grouped convolutions, which are slow.
    """

    total: int = 0
    spread: int = 0
    uncounted: frozenset[str] = frozenset()
    grouped: int = 0

    @classmethod
    def unknown(cls, name: str) -> "Work":
        return cls(uncounted=frozenset([name]))

    def __add__(self, other: Any) -> "Work":
        total, spread, grouped = self.total + other.total, self.spread + other.spread, self.grouped + other.grouped
        return Work(total, spread, self.uncounted | other.uncounted, grouped)

    @property
    def share(self) -> float:
        return self.spread / self.total if self.total else 1.0


class Workload:
    """Counts a program's work from the sizes of its inputs.

    Attributes:
        operations: How many operators each replica launches.
        uncounted: See `Analysis.uncounted`.
        is_poorly_split: Whether another axis than the chosen one may be the batch's.
        follows_data: Whether little is spread, and some of the rest has a size that depends on a tensor's values.
        shrinkage: By what share its results are smaller than the batch that it is given, in the call that was traced.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._products: Counter[tuple[bool, bool, tuple]] = Counter()
        self.operations, self.uncounted = 0, analysis.uncounted
        mixing, mixes_midway = 0, False
        for node, trace in analysis.traces.items():
            is_spread = analysis.where(node) is Where.SPREAD
            self._products.update((is_spread, _is_grouped(op), own) for op in trace.ops if (own := op.factors(True)))
            self.operations += is_spread * sum(not op.op.is_view for op in trace.ops)
            mixing += trace.multiply_adds * analysis.placements[node].mixes
            mixes_midway |= bool(mixing and is_spread and trace.multiply_adds)
        mixes_much = mixing > _MOST_MIXING * analysis.multiply_adds
        self.is_poorly_split = mixes_midway or mixes_much or analysis.spread_share < LITTLE_SPREAD
        unspread = symbols_in([factors for is_spread, _, factors in self._products if not is_spread])
        self.follows_data = analysis.spread_share < LITTLE_SPREAD and not unspread <= analysis.symbols.keys()
        batch = [
            node for node in analysis.traces if node.op == "placeholder" and any(analysis.placements[node].layouts)
        ]
        results = [node for node in analysis.traces if any(user.op == "output" for user in node.users)]
        self.shrinkage = max(0.0, 1 - _example_bytes(analysis, results) / max(_example_bytes(analysis, batch), 1))

    def at(self, symbols: Mapping[Any, int]) -> Work:
        """The work at these values of the symbols. A size that depends on the data counts as one."""
        sizes: dict[Any, int] = {}
        for size in {size for *_, factors in self._products for size in factors}:
            is_number = isinstance(size, int)
            sizes[size] = size if is_number else int(size.xreplace({s: symbols.get(s, 1) for s in size.free_symbols}))
        work = Work(uncounted=frozenset(self.uncounted))
        for (is_spread, is_grouped, factors), count in self._products.items():
            amount = count * math.prod(sizes[size] for size in factors)
            work += Work(amount, amount * is_spread, grouped=amount * is_spread * is_grouped)
        return work


def _is_grouped(op: Op) -> bool:
    return op.name == "convolution" and op.args["groups"] != 1


def _example_bytes(analysis: Analysis, nodes: Sequence[fx.Node]) -> int:
    values = (value for node in nodes for value in analysis.traces[node].results)
    return sum(math.prod(value.example_shape) * value.dtype.itemsize for value in values)
