"""Adding each shard's gradient of a weight matrix to the sum within the matrix product that computes it.

Autograd would write each shard's gradient to memory and add it in a second kernel, which takes three more passes over
all weights for each shard. Autograd functions cost the host more than that, so only code for CUDA graphs uses these.
"""

from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxdp import _torch
from fxdp.concurrency.variables import Assigned
from fxdp.runtime.weights.buckets import is_plain

_is_on: ContextVar[bool] = ContextVar("sums_in_products", default=False)


def summing_in_products() -> Assigned:
    return Assigned(_is_on, True)


def for_all_shards(weight: Tensor) -> Tensor:
    """An alias of ``weight`` whose gradients `linear` adds up, or else ``weight`` itself."""
    is_trained_matrix = weight.dim() == 2 and weight.requires_grad and weight.is_floating_point()
    return _Sum.apply(weight) if _is_on.get() and is_trained_matrix and torch.is_grad_enabled() else weight


def linear(value: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear``, for a weight that may come from `for_all_shards`."""
    return _product(value, weight, bias, False) if _sums(value, weight, bias) else F.linear(value, weight, bias)


def addmm(bias: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    """``torch.addmm``, likewise."""
    return _product(value, weight, bias, True) if _sums(value, weight, bias) else torch.addmm(bias, value, weight)


def _sums(value: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not (hasattr(weight.grad_fn, "sums") and torch.is_grad_enabled() and is_plain(value) and value.numel()):
        return False
    kind, operands = weight.device.type, [value] if bias is None else [value, bias]
    if torch.is_autocast_enabled(kind):
        is_typed = weight.dtype == torch.get_autocast_dtype(kind)
    else:
        is_typed = all(own.dtype == weight.dtype for own in operands)
    return is_typed and (bias is None or bias.dim() == 1)


def _product(value: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    rows, bias = value.to(weight.dtype).reshape(-1, value.size(-1)), None if bias is None else bias.to(weight.dtype)
    result = _Product.apply(rows, weight, bias, weight.grad_fn, is_transposed)
    return _torch.UNSAFE_VIEW(result, (*value.shape[:-1], result.size(1)))


class _Sum(torch.autograd.Function):
    """Stands between a weight and its uses. Its backward comes after theirs, and hands on what they have added up."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.sums = {}  # by the number of the backward
        ctx.set_materialize_grads(False)
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        if (total := ctx.sums.pop(_torch.backward_id(), None)) is None:
            return grad
        return total if grad is None else total.add_(grad)


class _Product(torch.autograd.Function):
    """``rows @ weight.T + bias``, or ``rows @ weight + bias`` for a weight that ``is_transposed``."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, node: Any, is_transposed: bool) -> Tensor:
        ctx.node, ctx.is_transposed = node, is_transposed
        ctx.save_for_backward(rows, weight if rows.requires_grad else None)
        ctx.set_materialize_grads(False)
        matrix = weight if is_transposed else weight.t()
        return rows.mm(matrix) if bias is None else torch.addmm(bias, rows, matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        (rows, weight), sums, of_weight = ctx.saved_tensors, ctx.node.sums, None
        left, right = (rows.t(), grad) if ctx.is_transposed else (grad.t(), rows)
        if torch.is_grad_enabled():  # as under create_graph, where the sum needs a history
            of_weight = left.mm(right)
        elif (number := _torch.backward_id()) in sums:
            sums[number].addmm_(left, right)
        elif _torch.will_run(ctx.node):
            sums[number] = left.mm(right)
        of_rows = None if weight is None else grad.mm(weight.t() if ctx.is_transposed else weight)
        return of_rows, of_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, None, None
