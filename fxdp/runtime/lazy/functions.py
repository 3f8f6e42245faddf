"""Telling what a torch function will do with its lazy arguments, before it runs."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch, tree

# Between large tensors these need no trace: a lazy tensor runs them, and their backward, on its shards by itself.
ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "neg", "eq", "ne", "lt", "le", "gt", "ge"})
_OPERATORS = {f"__{side}{name}__": name for name in (*ARITHMETIC, "pow", "matmul", "abs") for side in ("", "r")}
_OPERATORS |= {"__truediv__": "div", "__rdiv__": "reciprocal"}
# In-place functions, and those that read a shape alone or only copy. Dropout either draws random numbers or returns its
# argument, which a trace on torch 2.11 takes for a copy.
_NOT_COMPUTING = re.compile(r"_$|^new_|_like$|_as$|^clone$|dropout")

# For functions that no trace can spread: code that takes the function, the `Split` in which the rows of its first
# argument lie, and the arguments. It may return ``NotImplemented``.
SPREAD_BY_HAND: dict[Callable, Callable[..., Any]] = {}


def operator_name(function: Callable) -> str:
    name = getattr(function, "__name__", "").partition(".")[0]  # an overload is named as in "add.Tensor"
    return _OPERATORS.get(name, name)


def computes(function: Callable, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether this call makes new tensors from the data of its arguments, and changes none."""
    if function is Tensor.__getitem__:
        return any(isinstance(index, Tensor) and index.dim() > 0 for index in tree.tensors(args[1]))
    return kwargs.get("out") is None and not kwargs.get("inplace") and _is_pure(function)


def may_call_operators(function: Callable, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether this call may reach a kernel that calls further operators, as that of ``torch.sparse.mm`` does."""
    is_operator = isinstance(function, _torch.OpOverload) or hasattr(type(function), "overloads")
    if is_operator and not str(function).startswith("aten."):
        return True
    return computes(function, args, kwargs) and not _is_elementwise(function)


def _overloads(function: Callable) -> list[Any]:
    """The overloads of the ATen operator that has the name of ``function``, if there is one."""
    packet: Any = getattr(torch.ops.aten, operator_name(function), None)
    return [getattr(packet, overload) for overload in packet.overloads()] if hasattr(packet, "overloads") else []


@functools.lru_cache(1024)
def _is_pure(function: Callable) -> bool:
    module = getattr(function, "__module__", None) or "torch"
    if module.partition(".")[0] != "torch" or _NOT_COMPUTING.search(operator_name(function)):
        return False
    if not (overloads := _overloads(function)):
        return module == "torch.nn.functional"
    returns = (str(result.type) for op in overloads for result in _torch.schema(op).returns)
    return "Tensor" in returns and not any(op.is_view for op in overloads)


@functools.lru_cache(1024)
def _is_elementwise(function: Callable) -> bool:
    return operator_name(function) == "cat" or any(torch.Tag.pointwise in op.tags for op in _overloads(function))
