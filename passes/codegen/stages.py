"""Order the nodes into rounds: work on the first device, then a stage on every replica, and so on."""

from collections import defaultdict
from dataclasses import dataclass, field

from torch import fx

from fxdp.passes.analysis.facts import Trace, Value
from fxdp.passes.analysis.placement import Where
from fxdp.passes.meta import Meta
from fxdp.passes.program import Program
from fxdp.reporting import Row

_ON_REPLICAS = (Where.SPREAD, Where.REDUCED, Where.FIRST)
# A pipeline's stage ends before an operator that needs the host only if at most this share of the work follows it.
# That work overlaps with none before it, which soon costs more than a CUDA graph for the earlier work gains.
_MOST_AFTER_HOST = 0.1


@dataclass(frozen=True)
class Feed:
    """One input of a stage, and how it gets to the replicas.

    Attributes:
        how: ``carried`` from an earlier stage, ``as_is``, or the method of `Split` that moves it.
        version: How many in-place writes the value has had.
    """

    node: fx.Node
    how: str
    version: int = 0


@dataclass(eq=False)
class StagePlan:
    """The nodes of one stage, and what it takes and gives.

    Attributes:
        weights: The weights that it reads. `StageBody` sets these, and ``owned`` and ``feeds`` too.
        owned: The buffers that only the first replica touches.
        results: The nodes whose values are used after it.
        compiled: `mark_chunks` has given some of its nodes to Inductor.
    """

    nodes: list[fx.Node]
    weights: list[fx.Node] = field(default_factory=list)
    owned: list[fx.Node] = field(default_factory=list)
    feeds: list[Feed] = field(default_factory=list)
    results: list[fx.Node] = field(default_factory=list)
    compiled: bool = False

    @property
    def is_criterion(self) -> bool:
        return all(Meta(node).criterion for node in self.nodes)


Unit = StagePlan | fx.Node  # what the program does in one step


def nodes_of(unit: Unit) -> list[fx.Node]:
    return unit.nodes if isinstance(unit, StagePlan) else [unit]


@dataclass
class Schedule:
    """The order in which a program's nodes run.

    Attributes:
        rounds: In order, a stage or the nodes that run once. Shared nodes are in neither.
        versions: For a user and one of its inputs, how many in-place writes the input has had by then.
    """

    rounds: list[StagePlan | list[fx.Node]]
    versions: dict[tuple[fx.Node, fx.Node], int]

    @property
    def stages(self) -> list[StagePlan]:
        return [round_ for round_ in self.rounds if isinstance(round_, StagePlan)]

    @property
    def units(self) -> list[Unit]:
        return [unit for round_ in self.rounds for unit in ([round_] if isinstance(round_, StagePlan) else round_)]


def schedule_stages(program: Program) -> list[Row]:
    """Run each node as early as it can, which gives the fewest stages. Even levels run once, odd ones are stages."""
    analysis = program.analysis
    ready: dict[fx.Node, int] = defaultdict(int)
    last_write: dict[int, int] = defaultdict(int)
    last_access: dict[int, int] = defaultdict(int)
    writes: dict[int, int] = defaultdict(int)
    levels: dict[int, list[fx.Node]] = defaultdict(list)
    versions = {}
    last_draw = latest_stage = first_with_host = last_message = barrier = 0
    block, ends_before_host = None, not program.is_pipeline or _share_after_host(program) <= _MOST_AFTER_HOST
    for node in program.graph.nodes:
        where, trace = analysis.where(node), analysis.traces[node]
        if node.op == "placeholder" or where is Where.SHARED or _is_unused(node, trace):
            continue
        on_replicas = where in _ON_REPLICAS and not analysis.is_collective(node)
        if block != (block := Meta(node).joint_block):  # it gets rounds of its own
            barrier = max(levels, default=-1) + 1
        bounds = [barrier, *(ready[source] for source in node.all_input_nodes)]
        bounds += [last_write[storage] for storage in trace.read] + [last_access[storage] for storage in trace.written]
        if node.op == "output" or Meta(node).assertion:
            bounds += levels
        elif where is Where.FIRST:
            bounds.append(latest_stage)  # beside its layer, in case that is checkpointed
        elif on_replicas and ends_before_host and trace.needs_host:
            first_with_host = first_with_host or latest_stage + 1  # what comes before can still be a CUDA graph
            bounds.append(first_with_host)
        elif Meta(node).across_processes:  # every process must send its messages in the same order
            bounds.append(last_message)
        elif not on_replicas and trace.draws:
            bounds.append(last_draw)
        level = max(bounds) + (max(bounds) % 2 != on_replicas)

        levels[level].append(node)
        barrier = level if Meta(node).assertion else barrier
        last_message = level if Meta(node).across_processes else last_message
        ready[node] = level + (where is Where.REDUCED or node in analysis.gathered)
        for source, value in trace.inputs.items():
            versions[node, source] = writes[value.storage]
            last_access[value.storage] = max(last_access[value.storage], level)
        for storage in trace.written:
            last_write[storage] = level
            writes[storage] += 1
        if on_replicas:
            latest_stage = level
        elif trace.draws:
            last_draw = level
    rounds = [StagePlan(nodes) if level % 2 else nodes for level, nodes in sorted(levels.items())]
    program.schedule = Schedule(rounds, versions)
    for stage in program.schedule.stages:
        stage.results = results_of(program, stage)
    return []


def _share_after_host(program: Program) -> float:
    """The share of the multiply-adds that depend on a per-sample operator which needs the host."""
    analysis, after = program.analysis, set[fx.Node]()
    for node in program.graph.nodes:
        needs_host = analysis.where(node) in _ON_REPLICAS and analysis.traces[node].needs_host
        if needs_host or not after.isdisjoint(node.all_input_nodes):
            after.add(node)
    return sum(analysis.traces[node].multiply_adds for node in after) / (analysis.multiply_adds or 1)


def _is_unused(node: fx.Node, trace: Trace) -> bool:
    """Whether the node makes a constant, or a copy on another device, that nothing reads.

    A ``device_map`` copies a layer's input even if the layer reads only its type, and each copy makes two devices wait.
    """
    has_effect = trace.draws or trace.needs_host
    return bool(trace.results) and not (node.users or has_effect) and (not trace.inputs or trace.is_transfer)


def results_of(program: Program, stage: StagePlan) -> list[fx.Node]:
    """The nodes of ``stage`` whose values are used after it."""
    analysis, inside = program.analysis, set(stage.nodes)
    return [
        node
        for node in stage.nodes
        if analysis.where(node) is Where.REDUCED
        or (isinstance(analysis.traces[node].result, Value) and not inside.issuperset(node.users))
    ]
