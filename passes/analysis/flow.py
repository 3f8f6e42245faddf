"""Following the batch axis through the ATen operators of one node."""

import enum
from dataclasses import dataclass, field
from typing import Any

from fxdp import _torch
from fxdp.passes.analysis.facts import Batch, DeclaredOp, Layout, Op, Trace, Value, quotient
from fxdp.passes.analysis.rules import MOVES, RESIZING, OpCall, row_index, rule_for

_KEEPS_VALUES = {*MOVES.split(), "view", "_unsafe_view", "expand", "repeat", "slice", "squeeze"}
_LINEAR = {*_KEEPS_VALUES, "sum", "neg", "select"}
_READS_ONLY_TYPE = {"new_empty", "new_zeros", "new_ones", "new_full"}


class Blend(enum.Enum):
    """A value that holds several samples. Any other is a `Layout`, or ``None`` if it is the same on every replica."""

    SUMMED = enum.auto()  # the sum of what the replicas would compute
    MIXED = enum.auto()


State = Layout | Blend | None


@dataclass
class ShardRule:
    """How a node can run on each shard.

    Attributes:
        layouts: One for each tensor that it returns.
        row_indices: Keys of the row numbers that it uses as an index into the batch.
        numbers: Expressions in the batch size that it uses as values, which must stay those of the whole batch.
        sizes: Such expressions that it uses as sizes, which must be the shard's.
    """

    layouts: list[Layout] = field(default_factory=list)
    row_indices: set[int] = field(default_factory=set)
    numbers: set[Any] = field(default_factory=set)
    sizes: set[Any] = field(default_factory=set)


def follow(trace: Trace, given: dict[int, Layout], batch: Batch) -> ShardRule | None:
    """How a node runs per shard when its inputs have the ``given`` layouts, or ``None`` if it mixes samples."""
    flow = _Flow(trace, given, batch)
    if trace.reshaped or not all(map(flow.step, trace.ops)):
        return None
    for source, gradient in trace.gradients:
        if flow.state(gradient) != given.get(source.key, Blend.SUMMED):
            return None
    shard_rule = flow.shard_rule
    for value in trace.results if trace.computed is None else trace.computed:
        state = flow.state(value)
        if not isinstance(state, Layout):
            return None
        shard_rule.layouts.append(state)
    has_other_use = any(
        value.key in shard_rule.row_indices and value is not row_index(OpCall(op, given, batch))
        for op in trace.ops
        for _, value in op.operands
    )
    return None if has_other_use or (shard_rule.numbers and shard_rule.sizes) else shard_rule


class _Flow:
    def __init__(self, trace: Trace, given: dict[int, Layout], batch: Batch) -> None:
        self.batch, self.shard_rule = batch, ShardRule()
        self._states: dict[int, State] = {value.key: given.get(value.key) for value in trace.inputs.values()}

    def state(self, value: Value) -> State:
        state = self._states.get(value.key)
        return Blend.MIXED if state is None and self.batch.affects(value) else state

    def step(self, op: Op) -> bool:
        """Record the states of the results. Returns false if the node cannot run per shard whatever follows."""
        if isinstance(op, DeclaredOp):
            return self._step_declared(op)
        before = [self.state(value) for value in op.written]
        states = self._results(op)
        self._states.update((value.key, state) for value, state in zip(op.results, states, strict=True))
        if not op.results:
            return op.name == "_linalg_check_errors" or not any(self.state(value) for _, value in op.operands)
        if not op.written:
            return True
        # A write reaches every alias, so it must leave the target the kind of value that it was.
        return all(_same_place(state, states[0], op) for state in before)

    def _step_declared(self, op: DeclaredOp) -> bool:
        """Declared code runs per shard if exactly its declared operands are split, along the declared axes."""
        outers = set()
        for operand, axis in zip(op.args.values(), op.call.axes, strict=True):
            state = self.state(operand) if isinstance(operand, Value) else None
            if axis is not None and isinstance(state, Layout) and state.dim == axis:
                outers.add(state.outer)
            elif axis is not None or state is not None or self.batch.affects(operand):
                return False
        if len(outers) != 1:
            return False
        (outer,) = outers
        for value, result in zip(op.results, op.call.new_results, strict=True):
            self._states[value.key] = Layout(result.axis, outer)
        return True

    def _results(self, op: Op) -> list[State]:
        states = [self.state(value) for _, value in op.operands]
        mixed: list[State] = [Blend.MIXED] * len(op.results)
        if Blend.MIXED in states or op.args.get("generator") is not None:
            return mixed
        if Blend.SUMMED in states:
            return [Blend.SUMMED] * len(op.results) if self._is_linear(op, states) else mixed
        layouts = {v.key: s for (_, v), s in zip(op.operands, states, strict=True) if isinstance(s, Layout)}
        sizes, numbers = self._batch_arguments(op)
        if not sizes and (not layouts or op.name in _READS_ONLY_TYPE):
            return mixed if op.draws or numbers else [None] * len(op.results)
        self.shard_rule.numbers.update(numbers)
        self.shard_rule.sizes.update(sizes)
        call = OpCall(op, layouts, self.batch)
        if op.selecting_mask:
            is_in_order = call.all_split() and {(layout.dim, layout.outer) for layout in layouts.values()} == {(0, 1)}
            return [Layout(0)] if is_in_order and op.results[0].shape[0] in self.batch.selections else mixed
        if op.name in RESIZING:
            return [self._resized(call, value) for value in op.results]
        rows = row_index(call)
        picks_own_rows = bool(rows and (layout := call.layout(rows)) and layout.counts_rows)
        # Row numbers may repeat, so the batch that they index need not be as long as they are.
        blocks = {(v.shape[lay.dim], lay.outer) for name, v, lay in call.split if name != "self" or not picks_own_rows}
        if len(blocks) != 1 or (sizes and op.name != "native_group_norm"):
            return mixed
        if self._sums_over_batch(call):
            return [Blend.SUMMED]
        rule = rule_for(op.op)
        if rule is None or not rule(call):
            return mixed
        ((length, outer),) = blocks
        if rows and picks_own_rows:
            self.shard_rule.row_indices.add(rows.key)
            length, outer = (self.batch.symbol, 1) if "put" in op.name else (length, outer)
        return [self._placed(call, value, length, outer) for value in op.results]

    def _batch_arguments(self, op: Op) -> tuple[list[Any], list[Any]]:
        sizes: list[Any] = []
        numbers: list[Any] = []
        for argument in _torch.schema(op.op).arguments:
            given = op.args.get(argument.name)
            for item in given if isinstance(given, list) else [given]:
                if not isinstance(item, Value) and self.batch.affects(item):
                    is_size = "int" in str(argument.type) and argument.name not in ("low", "high")
                    (sizes if is_size else numbers).append(item)
        return sizes, numbers

    def _placed(self, call: OpCall, value: Value, length: Any, outer: Any) -> State:
        axis = self.batch.axis(value)
        if axis is None or value.shape[axis] != length:
            return Blend.MIXED
        return Layout(axis, outer, _counts_rows(call, value))

    def _resized(self, call: OpCall, value: Value) -> State:
        axis = self.batch.axis(value)
        outer = None if axis is None else RESIZING[call.op.name](call, value, axis)
        if self.batch.is_selection(value) and (axis != 0 or outer != 1 or call.op.name not in _KEEPS_VALUES):
            return Blend.MIXED  # a shard may have selected nothing, and sizes that are inferred would then be open
        if axis is None or outer is None or quotient(self.batch.per_row(value.shape[axis]), outer) is None:
            return Blend.MIXED
        return Layout(axis, outer, _counts_rows(call, value))

    def _sums_over_batch(self, call: OpCall) -> bool:
        """Whether the operator adds up all samples, as the gradient of a weight does."""
        is_sum = call.op.name in ("sum", "mm", "bmm") and not self.batch.affects(call.op.results)
        return is_sum and call.all_split()

    def _is_linear(self, op: Op, states: list[State]) -> bool:
        if self.batch.affects(op.results) or any(self._batch_arguments(op)):
            return False
        if op.name in ("add", "sub"):
            return states == [Blend.SUMMED, Blend.SUMMED]
        divides_sum = op.name == "div" and isinstance(op.args["self"], Value) and states[0] is Blend.SUMMED
        if op.name == "mul" or (divides_sum and not op.args.get("rounding_mode")):
            return states.count(Blend.SUMMED) == 1 and set(states) <= {Blend.SUMMED, None}
        return op.name in _LINEAR and op.results[0].dtype.is_floating_point


def _counts_rows(call: OpCall, result: Value) -> bool:
    source = call.layout(call["self"])
    is_exact = result.dtype.itemsize >= 4
    return call.op.name in _KEEPS_VALUES and source is not None and source.counts_rows and is_exact


def _same_place(before: State, after: State, op: Op) -> bool:
    if isinstance(before, Layout) and isinstance(after, Layout):
        return "batch_norm" in op.name or (before.dim, before.outer) == (after.dim, after.outer)
    return before is None and after is None


def row_numbers(trace: Trace, batch: Batch) -> Layout | None:
    """The layout of ``arange(batch)``."""
    if [op.name for op in trace.ops] != ["arange"] or trace.results[0].shape != (batch.symbol,):
        return None
    args, dtype = trace.ops[0].args, trace.results[0].dtype
    counts = args.get("start", 0) == 0 and args.get("step", 1) == 1
    return Layout(0, 1, counts and dtype.itemsize >= 4)
