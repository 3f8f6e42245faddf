"""The vocabulary of the analysis: what a node was seen to do, and where the batch lies in a tensor."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from fxdp import _torch
from fxdp.declared.call import DeclaredCall
from fxdp.runtime.kept_draws import draws

Size = Any  # an int or a sympy expression


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor as it was at one moment of the trace.

    Attributes:
        key: Equal for the same tensor object.
        storage: Equal for tensors that share memory.
        example_shape: The shape in the call that was traced.
        order: Its axes from the slowest in memory to the fastest.
    """

    key: int
    storage: int
    shape: tuple[Size, ...]
    example_shape: tuple[int, ...]
    order: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @property
    def rank(self) -> int:
        return len(self.shape)

    def renamed(self, key: int, storage: int) -> "Value":
        return Value(
            key, storage, self.shape, self.example_shape, self.order, self.dtype, self.device, self.requires_grad
        )


def values_in(item: Any) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    elif isinstance(item, (list, tuple)):
        for part in item:
            yield from values_in(part)


def symbols_in(item: Any) -> set:
    if isinstance(item, sympy.Basic):
        return item.free_symbols
    parts = item.shape if isinstance(item, Value) else item if isinstance(item, (list, tuple)) else ()
    return set().union(*map(symbols_in, parts))


def operator_family(op: _torch.OpOverload) -> str:
    """``aten.add_.Tensor`` as ``add``; other namespaces stay in the name."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten":
        return f"{op.namespace}::{name}"
    return name if name.endswith("__") else name.removesuffix("_")


@dataclass(eq=False)
class Op:
    """One ATen operator that a node ran, with its arguments by name."""

    op: _torch.OpOverload
    args: dict[str, Any]
    results: list[Value]

    @functools.cached_property
    def name(self) -> str:
        return operator_family(self.op)

    @functools.cached_property
    def operands(self) -> list[tuple[str, Value]]:
        return [(name, value) for name, arg in self.args.items() for value in values_in(arg)]

    @functools.cached_property
    def written(self) -> list[Value]:
        names = _torch.signature(self.op).written
        if "batch_norm" in self.name:  # its schemas do not tell
            names = ("running_mean", "running_var") if self.args.get("training") else ()
        return [value for name, value in self.operands if name in names]

    @property
    def draws(self) -> bool:
        return draws(self.op, self.args)

    @property
    def selecting_mask(self) -> Value | None:
        """The mask of ``x[mask]``."""
        (mask, *others) = self.args["indices"] if self.name == "index" else [None]
        return mask if mask and mask.dtype == torch.bool and not others else None

    @property
    def reads_data(self) -> bool:
        """Whether the numbers in its operands may decide a size or a Python number that it returns."""
        return torch.Tag.data_dependent_output in self.op.tags or torch.Tag.dynamic_output_shape in self.op.tags

    @property
    def needs_host(self) -> bool:
        """Whether it copies a table from the host, waits for the device, or is unknown and so may do either."""
        if self.name.startswith("lift_fresh"):
            return self.results[0].rank > 0 or self.results[0].device.type != "cpu"
        if self.name in ("index", "index_put"):
            masks = [value for name, value in self.operands if name == "indices" and value.dtype == torch.bool]
            return bool(masks) and self.name == "index"
        return self.reads_data or "::" in self.name or self.name in ("_linalg_check_errors", "multinomial")

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.factors(False) or (0,))

    @property
    def is_outer_product(self) -> bool:
        """Whether it multiplies a column by a row, as for rotary angles. That costs what a pointwise operator does."""
        return self.name in ("mm", "bmm") and self.factors(True)[-1] == 1

    def factors(self, is_symbolic: bool) -> tuple[Size, ...]:
        """The sizes whose product is its number of multiply-adds, as symbols or as in the traced call."""

        def shape(value: Value) -> tuple[Size, ...]:
            return value.shape if is_symbolic else value.example_shape

        args = self.args
        if self.name in ("mm", "bmm", "mv", "addmm", "baddbmm", "addmv"):
            left = next(name for name in ("mat1", "batch1", "mat", "self") if name in args)
            return *shape(self.results[0]), shape(args[left])[-1]
        if self.name in ("_cdist_forward", "_euclidean_dist"):
            return *shape(self.results[0]), shape(args["x1"])[-1]
        if self.name == "_trilinear":
            return *shape(self.results[0]), shape(args["i1"])[-1], shape(args["i3"])[-1]
        if self.name == "convolution":
            return *shape(args["input"] if args["transposed"] else self.results[0]), *shape(args["weight"])[1:]
        if self.name.startswith("_scaled_dot_product"):
            return 2, *shape(args["query"]), shape(args["key"])[-2]
        return ()


class UnknownOp(Op):
    """An operator from outside ATen whose multiply-adds nobody has counted."""

    def factors(self, is_symbolic: bool) -> tuple[Size, ...]:
        """A guess that serves to place it: one that takes a weight is probably a layer."""
        if not (self.results and any(value.requires_grad for _, value in self.operands)):
            return ()
        return 1, *(self.results[0].shape if is_symbolic else self.results[0].example_shape)


@dataclass(eq=False)
class CountedOp(Op):
    """An operator whose multiply-adds are counted by fxdp's declarations for its library.

    Attributes:
        counted: Its `factors` as in the traced call, and as symbols.
    """

    counted: tuple[tuple[Size, ...], tuple[Size, ...]]

    def factors(self, is_symbolic: bool) -> tuple[Size, ...]:
        return self.counted[is_symbolic]


@dataclass(eq=False)
class DeclaredOp(CountedOp):
    """A call of code that is declared per sample. Its ``args`` are the operands by position; ``op`` means nothing."""

    call: DeclaredCall

    @functools.cached_property
    def name(self) -> str:
        return f"per_sample::{self.call.declaration.name}"

    @functools.cached_property
    def written(self) -> list[Value]:
        return [self.args[str(position)] for position in self.call.behaviour.written]

    @property
    def draws(self) -> bool:
        return self.call.behaviour.draws

    @property
    def needs_host(self) -> bool:
        return not self.call.declaration.is_replayable


@dataclass(eq=False)
class Trace:
    """What one node did on fake tensors.

    Attributes:
        inputs: The tensors that it was given, by the node that made them.
        result: A `Value`, a number, a sympy expression, ``None``, or a list of these.
        computed: The results as ``ops`` know them, where that differs from ``result``.
        gradients: For a custom autograd function, each input with the gradient that ``ops`` give it.
        reshaped: Inputs whose shape, strides or ``requires_grad`` it changed in place.
    """

    result: Any
    inputs: dict[fx.Node, Value] = field(default_factory=dict)
    ops: list[Op] = field(default_factory=list)
    computed: list[Value] | None = None
    gradients: list[tuple[Value, Value]] = field(default_factory=list)
    reshaped: list[Value] = field(default_factory=list)

    @functools.cached_property
    def results(self) -> list[Value]:
        return list(values_in(self.result))

    @functools.cached_property
    def read(self) -> set[int]:
        return {value.storage for value in self.inputs.values()}

    @functools.cached_property
    def storages(self) -> set[int]:
        """The storages of its inputs and of its results."""
        return self.read | {value.storage for value in self.results}

    @functools.cached_property
    def written(self) -> set[int]:
        """The inputs' storages that it changes."""
        changed = [*self.reshaped, *(value for op in self.ops for value in op.written)]
        return {value.storage for value in changed} & self.read

    @functools.cached_property
    def multiply_adds(self) -> int:
        return sum(op.multiply_adds for op in self.ops)

    @functools.cached_property
    def is_transfer(self) -> bool:
        """Whether it only copies a tensor to another device."""
        is_copy = [op.name for op in self.ops] == ["_to_copy"] and isinstance(self.result, Value)
        return is_copy and self.ops[0].args["self"].device != self.result.device

    @functools.cached_property
    def draws(self) -> bool:
        return any(op.draws for op in self.ops)

    @functools.cached_property
    def needs_host(self) -> bool:
        return any(op.needs_host for op in self.ops)

    @functools.cached_property
    def requires_grad(self) -> bool:
        return any(value.requires_grad for value in self.results)


@dataclass(frozen=True)
class Layout:
    """Where the samples lie: axis ``dim`` is ``outer`` blocks, each of which runs through the batch in order.

    ``counts_rows`` marks a tensor whose values are the numbers of its rows, such as ``arange(batch)``.
    """

    dim: int
    outer: Size = 1
    counts_rows: bool = False


def quotient(size: Size, divisor: Size) -> Size | None:
    """``size / divisor`` if that is a whole number whatever the symbols stand for."""
    if divisor == 0:
        return None
    if isinstance(size, int) and isinstance(divisor, int):
        return None if size % divisor else size // divisor
    result = sympy.sympify(size) / divisor
    if not result.is_integer:
        result = sympy.cancel(result)
    return int(result) if result.is_Integer else result if result.is_integer else None


@dataclass(frozen=True)
class Batch:
    """The symbols of a trace.

    Attributes:
        symbol: The batch size.
        known: Those whose value is known before the program runs.
        selections: Lengths of selections by a mask. Like the batch size, each is the sum of the shards' own.
    """

    symbol: Any
    known: frozenset
    selections: frozenset

    def affects(self, item: Any) -> bool:
        return self.symbol in (symbols := symbols_in(item)) or not self.selections.isdisjoint(symbols)

    def is_selection(self, item: Any) -> bool:
        return not self.selections.isdisjoint(symbols_in(item))

    def axis(self, value: Value) -> int | None:
        """The one axis whose length is a multiple of the batch size, if no other depends on it."""
        dims = [dim for dim, size in enumerate(value.shape) if self.affects(size)]
        return dims[0] if len(dims) == 1 and self.per_row(value.shape[dims[0]]) is not None else None

    @functools.lru_cache(maxsize=4096)  # noqa: B019 - bounded, and a Batch holds nothing but symbols
    def per_row(self, size: Size) -> Size | None:
        """``size`` divided by the number of rows, if that leaves a factor that is known before the program runs."""
        factor = quotient(size, next(iter(self.selections & symbols_in(size)), self.symbol))
        return factor if factor is not None and symbols_in(factor) <= self.known - {self.symbol} else None
