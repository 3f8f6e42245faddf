"""Finding the line of code that keeps the most work on the first device."""

from collections import Counter, defaultdict

from torch import fx

from fxdp.passes.analysis import Analysis
from fxdp.passes.analysis.placement import Where
from fxdp.passes.program import location

_LEAST_SHARE = 0.05  # of the multiply-adds


def find_bottleneck(analysis: Analysis) -> tuple[fx.Node, float] | None:
    """That line's heaviest operation, and the share of the multiply-adds that the line keeps, if it keeps much.

    An operation whose inputs have no batch axis left is charged to the one that mixed the samples before it.
    """
    causes: dict[fx.Node, fx.Node] = {}
    kept: dict[str, Counter[fx.Node]] = defaultdict(Counter)
    for node, placement in analysis.placements.items():
        if placement.where is Where.SPREAD:
            continue
        sources, work = node.all_input_nodes, analysis.traces[node].multiply_adds
        has_batch = any(layout for source in sources for layout in analysis.placements[source].layouts)
        if placement.mixes or (work and has_batch):
            causes[node] = node
        elif inherited := next((causes[source] for source in sources if source in causes), None):
            causes[node] = inherited
        if work:
            cause = causes.get(node, node)
            kept[location(cause)][cause] += work
    heaviest = max(kept.values(), key=Counter.total, default=None)
    if heaviest is None or heaviest.total() <= _LEAST_SHARE * analysis.multiply_adds:
        return None
    return heaviest.most_common(1)[0][0], heaviest.total() / analysis.multiply_adds
