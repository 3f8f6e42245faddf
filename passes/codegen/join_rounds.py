"""Turning the marked nodes of an emitted program into one call each: checkpointed blocks, then regions."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx, nn

from fxdp.passes.meta import Meta, marked
from fxdp.passes.outlining import outline
from fxdp.runtime.cuda_graphs.region import Region
from fxdp.runtime.launch.stage import Broadcast, JointBlock
from fxdp.runtime.launch.step import Stage
from fxdp.runtime.modes import Checkpointed


def join_rounds(root: nn.Module, graph: fx.Graph, leading: Sequence[fx.Node], written: set[int]) -> None:
    """Outline each joint block, then each region.

    ``leading`` holds the step, the split and the state. ``written`` lists the positions in it that change.
    """
    for block, nodes in marked(graph, lambda meta: meta.joint_block).items():
        region, draws = Meta(nodes[0]).region, any(Meta(node).draws for node in nodes)
        call = outline(
            root, f"checkpointed_{block.number}", nodes, leading, functools.partial(_checkpointed, len(leading), draws)
        )
        for node in (call, *call.users):
            Meta(node).region, Meta(node).draws = region, draws
    for number, nodes in marked(graph, lambda meta: meta.region).items():
        draws = any(Meta(node).draws for node in nodes)
        outline(root, f"region_{number}", nodes, leading, functools.partial(_region, number, draws, written))


def _checkpointed(leading: int, draws: bool, body: fx.GraphModule, outputs: list[fx.Node]) -> nn.Module:
    return Checkpointed(JointBlock(body), leading, draws, stops_early=True)


def _region(number: int, draws: bool, written: set[int], body: fx.GraphModule, outputs: list[fx.Node]) -> Region:
    stages = [part.stage for part in body.modules() if isinstance(part, Broadcast)]
    casts: dict[int, Any] = {}
    for stage in stages:
        for position, dtype in zip(stage.weights, stage.casts, strict=True):
            casts[position] = None if position in casts else dtype
    read = dict.fromkeys([*_state_read_by(body), *(position for stage in stages for position in stage.owned)])
    owned, local = (tuple(position for position in read if (position in written) == flag) for flag in (True, False))
    compiled = any(stage.compiled for stage in stages)
    stage = Stage(number, tuple(casts), owned, (), draws, compiled, tuple(casts.values()), is_region=True, local=local)
    is_gathered = (all(user.target in ("gather", "gather_partials") for user in node.users) for node in outputs)
    return Region(body, stage, tuple(map(operator.not_, is_gathered)))


def _state_read_by(body: Any) -> Iterator[int]:
    """The positions in the state that ``body`` reads, also within its checkpointed blocks."""
    for graph in (body.graph, *(part.body.graph for part in body.modules() if isinstance(part, JointBlock))):
        state = graph.find_nodes(op="placeholder")[2]
        yield from (user.args[1] for user in state.users if user.target is operator.getitem)
