"""Recording the ATen operators that a call runs on fake tensors."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.declared.call import DeclaredCall
from fxdp.declared.counts import operator_work
from fxdp.passes.analysis.facts import CountedOp, DeclaredOp, Op, UnknownOp, Value, operator_family, values_in
from fxdp.passes.analysis.rules import RESIZING, rule_for
from fxdp.passes.program import example_size

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@functools.cache
def _decomposition(op: _torch.OpOverload) -> Callable | None:
    """Torch's decomposition of ``op``, unless that has a rule of its own."""
    if rule_for(op) or operator_family(op) in RESIZING or operator_family(op) == "arange":
        return None
    return _decompositions().get(op)


_decompositions = functools.cache(lambda: dict(_torch.core_aten_decompositions()))


def _reads_metadata(op: _torch.OpOverload) -> bool:
    return op.namespace == "prim" or operator_family(op).startswith(("sym_", "is_", "_has_compatible"))


def _changes_nothing(op: _torch.OpOverload, args: Any) -> bool:
    """Whether ``op`` is a detach, as autograd makes, or restrides only axes of size 1, as pooling does."""
    if op is torch.ops.aten.detach.default:
        return True
    if op is not torch.ops.aten.as_strided_.default or len(args) > 3 or len(args[1]) != args[0].dim():
        return False
    axes = zip(args[0].shape, args[1], args[0].stride(), args[2], strict=True)
    is_true = _torch.statically_known_true
    return all(
        is_true(old == new) and (is_true(old == 1) or is_true(step == new_step)) for old, new, step, new_step in axes
    )


@dataclass(eq=False)
class Deferred:
    """Stands for a fake tensor that has not been made, since no call has needed more than its description.

    Attributes:
        layout: How to make it, unless it is a view, which ``make`` makes.
        fake: The tensor, once it has been made.
    """

    value: Value
    kind: Hashable
    layout: Any
    make: Callable[[], None] | None = None
    fake: Tensor | None = None


class Recorder(_torch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self._alive: list[Tensor] = []  # a key must not be reused
        self._keys: dict[int, int] = {}
        self._storages: dict[int, int] = {}
        self.new_name = itertools.count(-1, -1).__next__  # a key or a storage that no address equals

    def adopt(self, deferred: Deferred, fake: Tensor) -> None:
        """Describe ``fake`` by the names that ``deferred`` has had so far."""
        deferred.fake, deferred.make = fake, None
        self._alive.append(fake)
        self._keys[id(fake)], self._storages[_torch.storage_id(fake)] = deferred.value.key, deferred.value.storage

    def describe(self, item: Any) -> Any:
        """``item`` with tensors as `Value` and symbolic numbers as sympy expressions."""
        if isinstance(item, (list, tuple)):
            return [self.describe(part) for part in item]
        if isinstance(item, SYMBOLIC):
            expression = item.node.expr
            return expression if expression.free_symbols else item.node.pytype(expression)
        if isinstance(item, Deferred):
            return item.value if item.fake is None else self.describe(item.fake)
        if not isinstance(item, Tensor):
            return item
        self._alive.append(item)
        storage = _torch.storage_id(item)
        strides = [example_size(stride) for stride in item.stride()]
        moving = [dim for dim, size in enumerate(item.shape) if example_size(size) != 1 and strides[dim]]
        by_stride = iter(sorted(moving, key=lambda dim: -strides[dim]))
        return Value(
            self._keys.get(id(item), id(item)),
            self._storages.get(storage, storage),
            tuple(self.describe(item.shape)),
            tuple(map(example_size, item.shape)),
            tuple(next(by_stride) if dim in moving else dim for dim in range(item.dim())),
            item.dtype,
            item.device,
            item.requires_grad,
        )

    def record_declared(self, call: DeclaredCall, operands: Sequence[Any]) -> tuple[Tensor, ...]:
        """Record a call of declared code as one operator, and return its fake results."""
        described, count = {str(position): self.describe(own) for position, own in enumerate(operands)}, len(self.ops)
        results, counted = call.fake_results(operands), self._counted(call.factors(operands))
        self.ops[count:] = [DeclaredOp(torch.ops.aten.clone.default, described, self.describe(results), counted, call)]
        return results

    def _counted(self, factors: Sequence[Any]) -> tuple[tuple, tuple]:
        return tuple(map(example_size, factors)), tuple(self.describe(factors))

    def take(self) -> list[Op]:
        ops, self.ops = self.ops, []
        return ops

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _reads_metadata(op):
            return op(*args, **kwargs)
        if _changes_nothing(op, args):
            result = op(*args, **kwargs)
            self._alive.append(result)
            self._keys[id(result)] = self.describe(args[0]).key
            return result
        if decompose := _decomposition(op):
            count = len(self.ops)
            with self:
                result = decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
            del self.ops[count:]
        given = _torch.arguments_by_name(op, args, kwargs)
        described = {name: self.describe(value) for name, value in given.items()}
        result = op(*args, **kwargs)
        facts, work = (op, described, list(values_in(self.describe(result)))), operator_work(op, args, kwargs)
        if work is None:
            self.ops.append(UnknownOp(*facts))
        else:
            self.ops.append(Op(*facts) if type(work) is int and not work else CountedOp(*facts, self._counted([work])))
        return result
