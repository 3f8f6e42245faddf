"""Regions: runs of stages, with the exchanges between them, that one CUDA graph across all devices can hold.

A CUDA graph for each stage and replica would cost the host more with every exchange.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from torch import fx

from fxdp.passes.analysis.facts import Value
from fxdp.passes.codegen.merging import mergeable
from fxdp.passes.codegen.replay_key import ReplayKey
from fxdp.passes.codegen.stages import StagePlan, Unit, nodes_of
from fxdp.passes.meta import Meta
from fxdp.passes.program import Program


@dataclass(eq=False)
class Regions:
    """The regions of one program.

    Attributes:
        numbers: For each stage or other node of a region, that region's number.
        key: What their CUDA graphs bake in.
        intermediates: The results that the user gets from the middle of a region.
    """

    numbers: dict[Unit, int] = field(default_factory=dict)
    key: ReplayKey = field(default_factory=ReplayKey)
    intermediates: set[fx.Node] = field(default_factory=set)


def find_regions(program: Program, ends_at_results: bool = False) -> Regions:
    """A program's regions. It has none if it has few exchanges, or sends messages to other processes.

    With ``ends_at_results``, the gradient of each result that is used further passes through the user's tensor.
    """
    regions, units = Regions(), program.schedule.units
    is_worthwhile = len(program.schedule.stages) >= program.costs.stages_per_region or any(
        map(program.analysis.is_collective, units)
    )
    if not is_worthwhile or any(Meta(node).across_processes for node in program.graph.nodes):
        return regions
    memory = SharedMemory(program)
    gathered = program.analysis.gathered
    inner = set() if ends_at_results else set(filter(memory.is_only_read, gathered))
    ends = {node for node in gathered - inner if not memory.is_private(node)}
    runs: list[list[Unit]] = []
    for longest in _capturable_runs(program, memory, units, ends):
        shorter = [longest] if memory.can_be_copied(longest) else _capturable_runs(program, memory, longest, gathered)
        runs += filter(memory.can_be_copied, shorter)
    can_merge = mergeable(program, [[node for unit in run for node in nodes_of(unit)] for run in runs])
    for number, run in enumerate(itertools.compress(runs, can_merge)):
        regions.numbers |= dict.fromkeys(run, number)
        for unit in run:
            regions.key.add(program, unit)
        regions.intermediates |= inner.intersection(node for unit in run[:-1] for node in nodes_of(unit))
    return regions


def _capturable_runs(
    program: Program, memory: "SharedMemory", given: list[Unit], ends: set[fx.Node]
) -> list[list[Unit]]:
    """Cut the units into runs, at what needs the host and after the nodes in ``ends``."""
    runs: list[list[Unit]] = [[]]
    for _, group in itertools.groupby(given, lambda u: Meta(nodes_of(u)[0]).joint_block or id(u)):
        units = list(group)
        is_gathered = [not ends.isdisjoint(nodes_of(unit)) for unit in units]
        fits = all(ReplayKey().add(program, unit) is None and not memory.is_users(unit) for unit in units)
        if fits and not any(is_gathered[:-1]):
            runs[-1] += units
        if not fits or any(is_gathered):
            runs.append([])
    return list(filter(None, (_trimmed(program, memory, run) for run in runs)))


def _trimmed(program: Program, memory: "SharedMemory", run: list[Unit]) -> list[Unit]:
    """``run`` without the first device's work before and after all parallel work, which needs no CUDA graph."""

    def is_parallel(unit: Unit) -> bool:
        return isinstance(unit, StagePlan) or program.analysis.is_collective(unit) or bool(Meta(unit).joint_block)

    if not (parallel := [index for index, unit in enumerate(run) if is_parallel(unit)]):
        return []
    first = next((index for index, unit in enumerate(run[: parallel[0]]) if memory.touches_buffer(unit)), parallel[0])
    trimmed = run[first : parallel[-1] + 1]
    return trimmed if memory.can_be_copied(trimmed) else run  # the rest may make a tensor that it writes to


class SharedMemory:
    """Tells whether a region would part two aliases, as it copies its inputs and its results."""

    def __init__(self, program: Program) -> None:
        self._analysis, self._traces = program.analysis, program.analysis.traces
        self._outputs = set(program.results)
        self._holders: dict[int, list[fx.Node]] = defaultdict(list)
        self._writers: dict[int, set[fx.Node]] = defaultdict(set)
        for node in program.graph.nodes:
            trace = self._traces[node]
            if isinstance(trace.result, Value) and (node.users or not trace.written):
                self._holders[trace.result.storage].append(node)
            for storage in trace.written:
                self._writers[storage].add(node)
        state = (self._traces[node].result for node in program.state)
        self._updated = {value.storage for value in state if value.storage in self._writers and not value.requires_grad}

    def is_users(self, unit: Unit) -> bool:
        """Whether the user gets this very tensor of the first device, and it has other uses or aliases."""
        if isinstance(unit, StagePlan) or unit not in self._outputs or self._analysis.is_collective(unit):
            return False
        return len(unit.users) > 1 or any(len(self._holders[v.storage]) > 1 for v in self._traces[unit].results)

    def is_only_read(self, node: fx.Node) -> bool:
        """Whether the user gets this tensor and no alias of it, and nothing changes it."""
        storage = self._traces[node].result.storage
        is_alone = self._outputs.intersection(self._holders[storage]) == {node}
        return is_alone and not self._writers.get(storage) and not Meta(node).joint_block

    def is_private(self, node: fx.Node) -> bool:
        """Whether the user gets neither this tensor nor an alias of it."""
        return self._outputs.isdisjoint(self._holders[self._traces[node].result.storage]) and not Meta(node).joint_block

    def touches_buffer(self, unit: Unit) -> bool:
        return any(not self._updated.isdisjoint(self._traces[node].read) for node in nodes_of(unit))

    def can_be_copied(self, run: list[Unit]) -> bool:
        inside = {node for unit in run for node in nodes_of(unit)}
        for storage, writers in self._writers.items():
            root, *aliases = self._holders[storage] or writers
            if storage in self._updated:  # these are used in place
                if any((node in inside) != (user in inside) for node in aliases for user in node.users):
                    return False
            elif root not in inside:
                if not writers.isdisjoint(inside):
                    return False
            elif not writers <= inside and root not in self._analysis.gathered.intersection(nodes_of(run[-1])):
                return False
        return True
