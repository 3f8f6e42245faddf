"""Deciding where each node runs."""

import enum
import math
import operator
from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from fxdp import _torch
from fxdp.errors import CaptureError
from fxdp.passes.analysis.facts import Batch, Layout, Trace, Value
from fxdp.passes.analysis.flow import ShardRule, follow, row_numbers
from fxdp.passes.analysis.intermediates import find_intermediates
from fxdp.passes.analysis.partials import Reduction, recognise
from fxdp.passes.analysis.tracing import is_projection, size
from fxdp.passes.meta import Meta
from fxdp.passes.program import Program, location
from fxdp.runtime.modes import apply_function, as_leaf
from fxdp.runtime.ops.batchnorm import training_arguments


class Where(enum.Enum):
    SHARED = enum.auto()  # independent of the batch and cheap: computed wherever it is needed
    SPREAD = enum.auto()  # per sample: on every replica, for its shard
    REDUCED = enum.auto()  # a partial result on every replica, combined on the first device
    FIRST = enum.auto()  # an update of a buffer, made by the first replica
    ONCE = enum.auto()  # on the first device, for the whole batch


@dataclass(frozen=True)
class Placement:
    """Where one node runs, and how its inputs and results are split.

    Attributes:
        layouts: Of its results. For a node that runs once, how they would be scattered.
        split_inputs: The inputs that it takes a shard of.
        row_indices: Those among them that it uses as an index into the batch.
        whole_sizes: Whether numbers that depend on the batch size are the whole batch's rather than the shard's.
        is_collective: It is spread, but as one call for all shards, between two stages.
        mixes: Whether it runs once because it has to.
    """

    where: Where
    layouts: tuple[Layout | None, ...] = ()
    split_inputs: dict[fx.Node, Layout] = field(default_factory=dict)
    row_indices: frozenset[fx.Node] = frozenset()
    whole_sizes: bool = False
    reduction: Reduction | None = None
    mixes: bool = False
    is_collective: bool = False


class Placer:
    """Places the nodes in order, and again while an in-place write ties together nodes in different places.

    Attributes:
        gathered: Spread nodes whose result is gathered at once, and is from then on a value of the first device.
        intermediates: In a pipeline, results that the user gets while the later work goes on with their shards.
        owned: Buffers that only the first replica touches.
        written: Storages that change in place.
        shard_statistics: BatchNorm nodes that use each shard's own statistics.
    """

    def __init__(self, program: Program, traces: dict[fx.Node, Trace], batch: Batch) -> None:
        self._program, self._traces, self._batch = program, traces, batch
        self._nodes = list(program.graph.nodes)
        self.written: set[int] = set().union(*(trace.written for trace in traces.values()))
        self._sharers: dict[int, list[fx.Node]] = defaultdict(list)  # nodes that return or write each storage
        for node in self._nodes:
            if isinstance(traces[node].result, Value) or traces[node].written:
                for storage in {value.storage for value in traces[node].results} | traces[node].written:
                    self._sharers[storage].append(node)
        self.placements: dict[fx.Node, Placement] = {}
        self.owned = self._find_owned()
        self.gathered = {node for node in program.results if self._escapes(node)}
        self.intermediates = find_intermediates(program, traces, self.gathered) if program.is_pipeline else set()
        self.gathered -= self.intermediates
        self.shard_statistics: set[fx.Node] = set()
        self._forced: set[fx.Node] = set()
        self._rules: dict[tuple, ShardRule | None] = {}
        self._saving_edited: set[fx.Node] = set()
        self._keep_aliases()
        self._keep_edited_memory()

    def run(self) -> None:
        while True:
            self.shard_statistics.clear()
            for node in self._nodes:
                self.placements[node] = self._place(node)
            if not self._resolve_conflicts():
                return

    def is_split(self, node: fx.Node) -> bool:
        return self.placements[node].where is Where.SPREAD and node not in self.gathered

    def is_on_host(self, value: Value) -> bool:
        """Whether ``value`` lies off the model's devices: on the CPU, or on an accelerator that the code has named."""
        return value.device not in self._program.weight_devices

    # --- One node ---

    def _place(self, node: fx.Node) -> Placement:
        trace = self._traces[node]
        if node.op == "placeholder":
            argument = self._program.arguments.get(node)
            is_batch = argument and argument.axis is not None and self._batch.axis(trace.result) == argument.axis
            return Placement(Where.ONCE, (Layout(argument.axis) if argument and is_batch else None,))  # type: ignore[arg-type]
        if node.target is size or (node.op == "get_attr" and trace.result is None):
            return Placement(Where.SHARED)
        if is_projection(node, self._traces):
            return self._project(node)
        if Meta(node).assertion:
            return Placement(Where.ONCE)
        if self._updates_owned(node):
            return Placement(Where.FIRST, whole_sizes=True)
        if not self._involves_batch(node):
            return Placement(Where.SHARED if self._is_shareable(node) else Where.ONCE)
        stays = self._touches_host(trace)
        sources = [source for source, value in trace.inputs.items() if stays or self._may_scatter(value, trace)]
        given = {source: layout for source in sources if (layout := self._layout(source))}
        spread = self._spread(node, given) if node.op != "output" else None
        has_shards = any(self._arrives_split(source) for source in given if not self.is_on_host(trace.inputs[source]))
        # Cheap work on values that are whole anyway is not worth a scatter.
        is_worthwhile = has_shards or not given or trace.multiply_adds > 0 or node in self.shard_statistics
        if spread and is_worthwhile and not stays and node not in self._forced:
            return replace(spread, layouts=tuple(lay and replace(lay, counts_rows=False) for lay in spread.layouts))
        self.shard_statistics.discard(node)
        if spread is None and has_shards and not stays and node.op != "output" and node not in self._forced:
            may_be_empty = self._batch.is_selection([*trace.inputs.values()])
            if reduction := recognise(node, trace, next(iter(given.values())), may_be_empty):
                return Placement(Where.REDUCED, split_inputs=given, reduction=reduction)
        mixes = (spread is None or stays) and (has_shards or node in self._forced)
        layouts = spread.layouts if spread else tuple(self._guess_layout(value, node, given) for value in trace.results)
        return Placement(Where.ONCE, layouts, mixes=mixes and node.op != "output")

    def _project(self, node: fx.Node) -> Placement:
        source: fx.Node = node.args[0]  # type: ignore[assignment]
        parent, result = self.placements[source], self._traces[node].result
        keys = [value.key for value in self._traces[source].results]
        has_layout = parent.layouts and isinstance(result, Value)
        where = Where.ONCE if parent.where is Where.REDUCED else parent.where
        return Placement(where, (parent.layouts[keys.index(result.key)],) if has_layout else ())

    def _involves_batch(self, node: fx.Node) -> bool:
        results = [self._traces[source].result for source in node.all_input_nodes]
        return self._batch.affects([self._traces[node].result, *results])

    def _is_shareable(self, node: fx.Node) -> bool:
        trace = self._traces[node]
        values = [*trace.inputs.values(), *trace.results]
        return (
            node.op.startswith("call")
            and node.target is not apply_function  # its backward may not be linear, so it must see the whole gradient
            and node not in self.gathered
            and not Meta(node).collective
            and bool(trace.results)
            and not (trace.draws or trace.is_transfer or trace.needs_host)
            and all(op.is_outer_product for op in trace.ops if op.multiply_adds)
            and not any(value.storage in self.written or self.is_on_host(value) for value in values)
            and all(n.op == "placeholder" or self.placements[n].where is Where.SHARED for n in node.all_input_nodes)
        )

    def _touches_host(self, trace: Trace) -> bool:
        """Whether the node computes on the host, or only copies from there. It then runs once."""
        changed = (value for value in trace.inputs.values() if value.storage in trace.written)
        return self._is_upload(trace) or any(map(self.is_on_host, (*trace.results, *changed)))

    def _is_upload(self, trace: Trace) -> bool:
        """Whether the node only copies a batch from the host."""
        is_copy = bool(trace.ops) and all(op.name == "_to_copy" for op in trace.ops)
        return is_copy and any(self.is_on_host(value) and self._batch.affects(value) for value in trace.inputs.values())

    def _may_scatter(self, value: Value, trace: Trace) -> bool:
        """Whether ``value`` may be scattered. That takes it off the host, which is harmless only for an index."""
        uses = [name for op in trace.ops for name, operand in op.operands if operand.key == value.key]
        return not self.is_on_host(value) or set(uses) == {"indices"}

    def _layout(self, node: fx.Node) -> Layout | None:
        layouts, value = self.placements[node].layouts, self._traces[node].result
        if not layouts or layouts[0] is None:
            return None
        if self._batch.is_selection(value) and not self.is_split(node):
            return None  # where each shard's selection ends is not known
        if value.storage in self.written and not self.is_split(node):
            return replace(layouts[0], counts_rows=False) if not self._is_reshaped(value.storage) else None
        return layouts[0]

    def _is_reshaped(self, storage: int) -> bool:
        return any(self._traces[node].reshaped for node in self._sharers[storage])

    def _arrives_split(self, node: fx.Node) -> bool:
        # Row numbers must stay whole until they are used as an index, or each shard could not count them from zero.
        counts_rows = any(layout and layout.counts_rows for layout in self.placements[node].layouts)
        is_batch = self._is_upload(self._traces[node]) and not counts_rows
        is_given = node.op == "placeholder" or self._stays_in_shards(node) or is_batch
        return (is_given and self._traces[node].result.storage not in self.written) or self.is_split(node)

    def _stays_in_shards(self, node: fx.Node) -> bool:
        """Whether ``node`` is gathered into a lazy tensor, at the sizes that were traced."""
        if not (self._program.lazy_results and node in self.gathered and self.placements[node].where is Where.SPREAD):
            return False
        value = self._traces[node].result
        return math.prod(value.example_shape) * value.dtype.itemsize > self._program.costs.plain_bytes

    def _spread(self, node: fx.Node, given: dict[fx.Node, Layout]) -> Placement | None:
        trace = self._traces[node]
        if not (trace.results or trace.written):
            return None
        norm = training_arguments(node.target, node.args, node.kwargs)
        if norm and list(given) == [norm["input"]] and given[norm["input"]].dim != 1:
            if self._batch.is_selection(trace.result) or self._program.is_pipeline:
                return None
            if Meta(node).collective:
                return Placement(Where.SPREAD, (given[norm["input"]],), given, is_collective=True)
            if any(norm[name] not in (None, *self.owned) for name in ("running_mean", "running_var")):
                return None
            self.shard_statistics.add(node)
            return Placement(Where.SPREAD, (given[norm["input"]],), given)
        key = node, *given.items()
        if key not in self._rules:
            self._rules[key] = follow(trace, {trace.inputs[n].key: lay for n, lay in given.items()}, self._batch)
        rule = self._rules[key]
        if rule is None or (rule.numbers and node.target is apply_function):  # it would read a shard's size
            return None
        numbers = [
            n for n in node.all_input_nodes if n not in trace.inputs and self._batch.affects(self._traces[n].result)
        ]
        if not rule.numbers <= {self._traces[number].result for number in numbers}:
            return None  # it reads the batch size from a tensor's shape, which will be the shard's
        whole_sizes = bool(rule.numbers) or not self._all_are_sizes(node, numbers, rule)
        if rule.sizes if whole_sizes else any(number.target is not size for number in numbers):
            return None
        if any(source not in given and self._batch.affects(value) for source, value in trace.inputs.items()):
            return None
        indices = frozenset(source for source in given if trace.inputs[source].key in rule.row_indices)
        return Placement(Where.SPREAD, tuple(rule.layouts), given, indices, whole_sizes)

    def _all_are_sizes(self, node: fx.Node, numbers: list[fx.Node], rule: ShardRule) -> bool:
        """Whether all ``numbers`` were seen as sizes. Torch skips a slice whose bound lies past the axis's end."""
        if node.target not in (operator.getitem, operator.setitem):
            return {self._traces[number].result for number in numbers} <= rule.sizes
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        bounds = [(item.start, item.stop, item.step) if isinstance(item, slice) else (item,) for item in index]
        asked = sum(any(bound is number for bound in parts for number in numbers) for parts in bounds)
        cuts = [[op.args["start"], op.args["end"]] for op in self._traces[node].ops if op.name == "slice"]
        return sum(map(self._batch.affects, cuts)) >= asked

    def _guess_layout(self, value: Value, node: fx.Node, given: dict[fx.Node, Layout]) -> Layout | None:
        """A layout for a whole value. Any is correct, but that of the inputs most likely fits what follows."""
        axis, trace = self._batch.axis(value), self._traces[node]
        if axis is None:
            return None
        alike = [lay.outer for n, lay in given.items() if trace.inputs[n].shape[lay.dim] == value.shape[axis]]
        return row_numbers(trace, self._batch) or Layout(axis, alike[0] if alike else 1)

    # --- Memory that several nodes share ---

    def _find_owned(self) -> set[fx.Node]:
        """Buffers that the model only ever updates in ways that need no other replica."""

        def only_updates(user: fx.Node, buffer: fx.Node) -> bool:
            trace = self._traces[user]
            if norm := training_arguments(user.target, user.args, user.kwargs):
                return buffer in (norm["running_mean"], norm["running_var"]) and not Meta(user).collective
            is_counter = user.all_input_nodes == [buffer] and trace.written and not trace.reshaped and not trace.draws
            return user.op == "output" or (not user.users and bool(is_counter))

        owned = set()
        for node in self._program.state:
            value = self._traces[node].result
            aliases = [other for other in self._sharers[value.storage] if other not in node.users]
            is_buffer = not value.requires_grad and not self.is_on_host(value) and value.storage in self.written
            if is_buffer and aliases == [node] and all(only_updates(user, node) for user in node.users):
                owned.add(node)
        return owned

    def _updates_owned(self, node: fx.Node) -> bool:
        trace = self._traces[node]
        owned = {trace.inputs[source].storage for source in trace.inputs if source in self.owned}
        is_norm = training_arguments(node.target, node.args, node.kwargs) is not None
        return bool(trace.written) and trace.written <= owned and not is_norm

    def _escapes(self, node: fx.Node) -> bool:
        """Whether the user gets this tensor and may ask for the gradient of another result with respect to it."""
        value = self._traces[node].result
        if not isinstance(value, Value):
            return False
        writers = [other for other in self._sharers[value.storage] if value.storage in self._traces[other].written]
        return any(
            (not writers or user > writers[-1])
            and user.op != "output"
            and self._traces[user].inputs[node].requires_grad
            and (self._traces[user].written or self._traces[user].requires_grad)
            for user in node.users
        )

    def _keep_aliases(self) -> None:
        """Make a result that shares memory with an input or another result on the first device, where it can."""
        outputs = [node for node in self._program.results if self._traces[node].results]
        for node in outputs:
            if node.target is as_leaf:  # the user may ask for its ``grad``
                self._forced.add(node)
            storage = self._traces[node].results[0].storage
            root, *others = self._sharers.get(storage, [node])
            if root.op == "placeholder" or sum(other in outputs for other in (root, *others)) > 1:
                self._gather_at_birth(root, storage)
                while node is not root and (sources := self._aliased_inputs(self._maker(node), storage)):
                    self._forced.add(self._maker(node))
                    node = sources[0]

    def _aliased_inputs(self, node: fx.Node, storage: int) -> list[fx.Node]:
        return [source for source, value in self._traces[node].inputs.items() if value.storage == storage]

    def _keep_edited_memory(self) -> None:
        """Keep the earlier users of a tensor that ``.data`` edits from working on copies: backward reads it."""
        aliases = self._program.graph.find_nodes(op="call_function", target=_torch.DATA_ATTRIBUTE)
        edited = {self._traces[node].result.storage for node in aliases} & self.written
        later: set[int] = set()
        for node in reversed(self._nodes) if edited else ():
            trace = self._traces[node]
            is_input = any(self._sharers[storage][0].op == "placeholder" for storage in trace.storages & later)
            if trace.ops and trace.requires_grad and trace.storages & later:
                (self._forced if is_input else self._saving_edited).add(node)
            later |= trace.written & edited

    def _resolve_conflicts(self) -> bool:
        """Move the nodes that share written memory to one place, as a copy misses later writes. True if any moved."""
        before = len(self._forced), len(self.gathered), len(self.owned)
        for node in list(self.owned):
            if any(self.placements[user].where is Where.ONCE and user.op != "output" for user in node.users):
                self.owned.discard(node)
        owned = {self._traces[node].result.storage for node in self.owned}
        for storage in self.written - owned:
            root, *others = self._sharers[storage]
            if not all(self.is_split(node) for node in (root, *others)):
                self._gather_at_birth(root, storage)
                self._forced.update(self._maker(node) for node in others if not self._updates_whole(node, storage))
                self._forced.update(n for n in self._saving_edited if n is root or storage in self._traces[n].read)
        for node, trace in self._traces.items():
            # These address memory, so they need the very tensor that one device would have.
            if any(op.name.startswith("as_strided") and self._batch.affects(op.args["self"]) for op in trace.ops):
                sharers = [other for storage in trace.read for other in self._sharers[storage]]
                self._forced.update(map(self._maker, [node, *sharers]))
        return before != (len(self._forced), len(self.gathered), len(self.owned))

    def _updates_whole(self, node: fx.Node, storage: int) -> bool:
        """Whether ``node`` is a collective that updates ``storage``, which it does on the first device."""
        return self.placements[node].is_collective and self._traces[node].result.storage != storage

    def _maker(self, node: fx.Node) -> fx.Node:
        return node.args[0] if is_projection(node, self._traces) else node  # type: ignore[return-value]

    def _gather_at_birth(self, root: fx.Node, storage: int) -> None:
        maker = self._maker(root)
        if [value.storage for value in self._traces[maker].results].count(storage) == 1:
            self.gathered.add(root)
        else:
            self._forced.add(maker)

    def check_blocks(self) -> None:
        """Refuse a checkpointed block whose writes a recomputation could not repeat as one device does."""
        inputs = {self._traces[node].result.storage for node in self._program.state}
        for node, placement in self.placements.items():
            if block := Meta(node).joint_block:
                roots = (self._sharers[storage][0] for storage in self._traces[node].written - inputs)
                if any(Meta(root).joint_block != block for root in roots) and torch.is_grad_enabled():
                    raise CaptureError(f"a checkpointed block changes its input ({location(node)})")
            writes_state = not inputs.isdisjoint(self._traces[node].written)
            if Meta(node).block and placement.where is Where.ONCE and writes_state and torch.is_grad_enabled():
                raise CaptureError(f"a checkpointed block changes one of the model's tensors ({location(node)})")
