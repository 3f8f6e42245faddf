"""Counting, or else naming, the work that an opened model does on the first device outside torch's functions."""

import math
import re
import sys
from collections.abc import Callable
from typing import Any

from fxdp import _torch, tree
from fxdp.declared.counts import estimated_factors, operator_work
from fxdp.declared.registry import Declaration
from fxdp.forms.graph.planner import Plan
from fxdp.passes.analysis.work import Work

_HEAVY = re.compile(r"rnn|attention|conv\d|convolution|^linear$|matmul")  # some of which torch has no formula for
_DEEPEST_LAUNCH = 8  # frames between a launch of Triton's and its reading of an address


def of_operator(operator: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> Work:
    overload, *_ = _torch.operator_overloads(operator) or []
    is_aten = overload.namespace == "aten"
    count = _aten_work(overload, args, kwargs, result) if is_aten else operator_work(overload, args, kwargs)
    return Work.unknown(_torch.schema(overload).name) if count is None else Work(int(count))


def _aten_work(overload: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> int | None:
    from torch.utils.flop_counter import flop_registry  # which imports Triton

    if (formula := flop_registry.get(overload.overloadpacket)) is None:
        return None if _HEAVY.search(overload.overloadpacket.__name__) else 0
    try:
        return formula(*args, **kwargs, out_val=result) // 2
    except (TypeError, ValueError, AssertionError):  # its operands were passed in an unusual way
        return None


def of_declared(declaration: Declaration, args: tuple, kwargs: dict[str, Any]) -> Work:
    """As much as a trace would have counted for it."""
    if declaration.multiply_adds:
        return Work(int(declaration.multiply_adds(*args, **kwargs)))
    given, axes = dict(enumerate(args)) | kwargs, declaration.axes(args, kwargs)
    tensors = [(tensor, axis) for key, (_, axis) in axes.items() for tensor in tree.tensors(given[key])]
    whole = [tensor for tensor, axis in tensors if axis is None]
    split = ((tensor, axis % tensor.dim()) for tensor, axis in tensors if axis is not None and tensor.dim())
    return next((Work(math.prod(estimated_factors(first, axis, whole))) for first, axis in split), Work())


def of_address_reader() -> Work:
    """Names the Triton kernel that is being launched, if that is why the code reads a tensor's address."""
    frame: Any = sys._getframe(1)
    for _ in range(_DEEPEST_LAUNCH):
        is_tritons = frame.f_globals.get("__name__", "").startswith("triton.runtime")
        if is_tritons and (kernel := getattr(frame.f_locals.get("self"), "fn", None)):
            return Work.unknown(getattr(kernel, "__name__", "a Triton kernel"))
        frame = frame.f_back or frame
    return Work()


def of_failed_trace(plan: Plan) -> Work:
    """Names the function of a compiled extension at which the trace has ended, if that is why it failed."""
    found = re.search(r"a call of (\S+)", str(plan.failure)) if plan.calls_native_code else None
    return Work.unknown(found[1]) if found else Work()


def run_counting(function: Callable, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Work]:
    """Make a call, and count the operators that reach the dispatcher. That is slow, so keep the count."""
    with _Counting() as mode:
        return function(*args, **kwargs), mode.work


class _Counting(_torch.TorchDispatchMode):
    work = Work()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "aten" and _torch.is_composite(op):
            with self:
                return _torch.call_composite(op, *args, **kwargs)
        result = op(*args, **kwargs)
        self.work += of_operator(op, args, kwargs, result)
        return result
