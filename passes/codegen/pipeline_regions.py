"""Which stages of a pipeline can be replayed, each as one region."""

import itertools
from collections.abc import Sequence

from torch import nn

from fxdp.passes.codegen.merging import mergeable
from fxdp.passes.codegen.parts import PartPlan, parts_of
from fxdp.passes.codegen.regions import SharedMemory
from fxdp.passes.codegen.replay_key import Obstacle, ReplayKey
from fxdp.passes.meta import Meta
from fxdp.passes.program import Program, location
from fxdp.runtime.pipeline.part import transfer


def find_pipeline_regions(program: Program) -> tuple[list[int], ReplayKey]:
    """The numbers of those stages, and what their CUDA graphs bake in. A stage on a single device is left out."""
    stages = [list(parts) for _, parts in itertools.groupby(parts_of(program), lambda part: part.stage)]
    stages = [parts for parts in stages if len({part.device for part in parts} - {None}) > 1]
    can_merge = mergeable(program, [[node for part in parts for node in part.nodes] for parts in stages])
    numbers, key, memory = list[int](), ReplayKey(), SharedMemory(program)
    for parts, is_mergeable in zip(stages, can_merge, strict=True):
        obstacle = next(filter(None, (_obstacle(program, part) or key.add(program, part) for part in parts)), None)
        if not (obstacle or (is_mergeable and memory.can_be_copied(list(parts)))):
            obstacle = location(parts[0].nodes[0]), "results that share memory, or depend on different inputs"
        key.obstacle = key.obstacle or obstacle
        numbers += [] if obstacle else [parts[0].stage]
    return numbers, key


def _obstacle(program: Program, part: PartPlan) -> Obstacle | None:
    traces = program.analysis.traces
    for feed in part.feeds:
        if isinstance(program.examples.get(feed.node), nn.Parameter):  # a replay would copy it
            return location(part.nodes[0]), "a weight that is not a plain tensor"
    for node in part.nodes:
        devices = _devices([*traces[node].inputs.values(), *traces[node].results])
        if len(devices) > 1 and (node.target is not transfer or Meta(node).block):
            return location(node), "a copy between devices within an operator or a checkpointed block"
        if traces[node].draws and devices != {part.device}:
            return location(node), "random numbers on another device than the work around them"
    return None


def _devices(values: Sequence) -> set:
    return {value.device for value in values if value.device.type != "cpu"}
