"""An emitted program as a few boxes on each device, without its plumbing."""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import fx

from fxdp.forms.replica.launch import ThreadedReplica
from fxdp.runtime.launch.stage import Broadcast, Replica
from fxdp.runtime.ops.batchnorm import batch_norm_over_shards
from fxdp.runtime.pipeline.intermediates import hand_over
from fxdp.runtime.pipeline.part import Part
from fxdp.runtime.pipeline.stage import PipelineStage

Kind = Literal["value", "transfer", "work"]

_MOST_LISTED = 4
_TRANSFERS = {
    "scatter": "scatter",
    "scatter_row_numbers": "scatter",
    "replicate": "copy to each",
    "gather": "gather",
    "gather_partials": "gather partial results",
    "broadcast": "copy weights",
}


@dataclass(eq=False)
class Box:
    device: int  # its position among the replicas
    kind: Kind
    title: str
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Picture:
    """The boxes of a diagram, and the arrows between them."""

    devices: tuple[str, ...]
    boxes: list[Box]
    arrows: list[tuple[Box, Box]]


def draw(net: fx.GraphModule, devices: Sequence[str], hidden: Sequence[str] = ()) -> Picture:
    """Draw the program of ``net``. ``hidden`` names the tensors that travel with the weights."""
    drawing = _Drawing(net, hidden, devices)
    for node in net.graph.nodes:
        drawing.add(node)
    return drawing.finish(tuple(devices))


class _Drawing:
    """Turns nodes into boxes. Between two stages, the first device's transfers of a kind, or its work, share one."""

    def __init__(self, net: fx.GraphModule, hidden: Sequence[str], devices: Sequence[str]) -> None:
        self._devices, self._count = devices, len(devices)
        self._program: Any = net.graph.owning_module
        self._hidden, self._round = hidden, 0
        self._sources: dict[fx.Node, list[Box]] = {}
        self._shared: dict[tuple[int, str], Box] = {}
        self._operations: dict[Box, Counter[str]] = {}
        self._arrows: dict[tuple[Box, Box], None] = {}

    def add(self, node: fx.Node) -> None:
        sources = [box for source in node.all_input_nodes for box in self._sources[source]]
        args: Any = node.args
        if _is_join(node):
            self._round += 1
            self._sources[node] = [box for replica in args[1:] for box in self._sources[replica]]
        elif node.target is operator.getitem and args[0].target is operator.getitem and _is_join(args[0].args[0]):
            self._sources[node] = [sources[args[1]]]  # a shard that stays on its device for the next stage
        elif node.target is operator.getitem and args[0].target is batch_norm_over_shards:
            self._sources[node] = [sources[args[1]]]
        elif isinstance(part := self._part(node), Broadcast) and not part.stage.weights:
            self._sources[node] = []
        elif isinstance(part, PipelineStage):
            self._add_parts(node, part)
        elif replicas := self._replicas_within(node):
            self._add_spread(node, replicas, sources)
        elif box := self._box(node):
            if node.op == "call_method" and node.target in ("scatter", "broadcast") and args[0].name == "step":
                # In the replica form, these find their arguments by themselves.
                sources = [Box(0, "value", "inputs") if node.target == "scatter" else self._weights()]
            self._sources[node] = [box]
            self._arrows |= {(source, box): None for source in sources if source is not box}
        else:
            self._sources[node] = list(dict.fromkeys(sources))

    def _add_parts(self, node: fx.Node, stage: PipelineStage) -> None:
        """Draw a pipeline's parts in the order that a shard takes. Their weights lie with them."""
        sources = [box for own in node.all_input_nodes if own.name != "state" for box in self._sources[own]]
        for part in stage.modules():
            if isinstance(part, Part) and not part.name.startswith("transfer"):
                device = self._devices.index(str(part.device)) if str(part.device) in self._devices else 0
                box = Box(device, "work", f"{part.name}, shard by shard:")
                self._operations[box] = Counter(_operations(part.body))
                self._arrows |= {(source, box): None for source in sources}
                sources = [box]
        self._sources[node] = sources
        self._round += 1

    def _replicas_within(self, node: fx.Node) -> int:
        """How many devices an island, a collective or a joint block spans; zero for any other node."""
        part = self._part(node)
        if part is None or isinstance(part, Replica):
            return self._count * (node.target is batch_norm_over_shards)
        return len({inner.index for inner in part.modules() if isinstance(inner, Replica)})

    def _add_spread(self, node: fx.Node, count: int, sources: list[Box]) -> None:
        title = f"{node.target}:" if node.op == "call_module" else "batch_norm:"
        note = "one shard" if node.op == "call_module" else "one shard, with all shards' statistics"
        self._sources[node] = [Box(index, "work", title, [note]) for index in range(count)]
        self._arrows |= {(source, box): None for source in sources for box in self._sources[node]}
        self._round += 1

    def _part(self, node: fx.Node) -> Any:
        return self._program.get_submodule(node.target) if node.op == "call_module" else None

    def _weights(self) -> Box:
        return Box(0, "value", "weights and buffers", _shortened([f"+ {path}" for path in self._hidden]))

    def _box(self, node: fx.Node) -> Box | None:
        if node.op == "placeholder":
            if node.name == "state":
                return self._weights()
            return None if node.name in ("step", "batch_size") else Box(0, "value", node.name)
        if node.op == "output":
            return Box(0, "value", "result")
        if node.target in (operator.getitem, getattr, hand_over) or node.op == "get_attr":
            return None
        part = self._part(node)
        if isinstance(part, Broadcast):
            return Box(0, "transfer", "copy weights")
        if isinstance(part, Replica):
            box = Box(part.index, "work", f"{node.target}:")
            self._operations[box] = Counter(_operations(part.body))
            return box
        if isinstance(part, ThreadedReplica):
            return Box(part.index, "work", f"{node.target}:", ["your forward, on one shard"])
        if node.op == "call_method" and getattr(node.args[0], "name", None) in ("step", "split"):
            if node.target == "criterion":
                return Box(0, "work", "criterion:", ["on the shards, where it can be traced"])
            return self._shared_box("transfer", _TRANSFERS.get(str(node.target), str(node.target)))
        box = self._shared_box("work", "runs once:")
        self._operations.setdefault(box, Counter())[_name(node)] += 1
        return box

    def _shared_box(self, kind: Kind, title: str) -> Box:
        return self._shared.setdefault((self._round, title), Box(0, kind, title))

    def finish(self, devices: tuple[str, ...]) -> Picture:
        for box, counts in self._operations.items():
            box.notes = _shortened([f"{count} x {name}" if count > 1 else name for name, count in counts.most_common()])
        boxes = dict.fromkeys(box for arrow in self._arrows for box in arrow)
        return Picture(devices, list(boxes), list(self._arrows))


def _is_join(node: fx.Node) -> bool:
    return node.op == "call_method" and node.target == "join"


def _operations(module: Any) -> list[str]:
    """The names of a module's operations, also of those inside checkpointed blocks."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    calls = [node for graph in graphs for node in graph.nodes if node.op in ("call_function", "call_method")]
    return [_name(node) for node in calls if node.target not in (operator.getitem, getattr)]


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _shortened(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_LISTED
    return [*lines[:_MOST_LISTED], f"and {rest} more"] if rest > 1 else lines
