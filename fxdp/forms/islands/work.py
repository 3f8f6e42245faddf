"""Counting the multiply-adds of the heavy functions that plain Python calls, from their shapes."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _product(left: int) -> Callable:
    return lambda result, *args: result.numel() * args[left].shape[-1]


def _einsum(result: Tensor, equation: str, *operands: Any) -> int:
    operands = tuple(operands[0]) if isinstance(operands[0], (list, tuple)) else operands
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for term, operand in zip(inputs.split(","), operands, strict=True):
        head, _, tail = term.partition("...")
        sizes |= dict(zip(head, operand.shape, strict=False)) | dict(zip(tail[::-1], operand.shape[::-1], strict=False))
    summed = [size for letter, size in sizes.items() if (letter not in output if arrow else inputs.count(letter) > 1)]
    return result.numel() * math.prod(summed) if summed and len(operands) > 1 else 0


def _multi_head_attention(result: Any, query: Tensor, key: Tensor, *_: Any) -> int:
    return 2 * query.shape[-1] * (query.numel() + key.numel()) + 2 * query.numel() * len(key)


def _recurrent(result: Any, x: Tensor, *args: Any) -> int:
    weights = args[1] if isinstance(args[1], list) and not isinstance(args[2], list) else args[2]
    return x.numel() // x.shape[-1] * sum(weight.numel() for weight in weights if weight.dim() == 2)


# By function: its multiply-adds, from its result and its positional arguments.
_COUNTS: dict[Any, Callable[..., int]] = {
    **dict.fromkeys((F.linear, torch.matmul, torch.mm, torch.bmm, torch.mv), _product(0)),
    **dict.fromkeys((torch.linalg.matmul, torch.cdist), _product(0)),
    **dict.fromkeys((Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm, Tensor.mv), _product(0)),
    **dict.fromkeys((torch.addmm, torch.baddbmm, Tensor.addmm, Tensor.baddbmm), _product(1)),
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), lambda result, x, w, *_: result.numel() * w.shape[1:].numel()),
    **dict.fromkeys(
        (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
        lambda result, x, w, *_: x.numel() * w.shape[1:].numel(),
    ),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _recurrent),
    **dict.fromkeys(
        (torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell),
        lambda result, x, state, first, second, *_: len(x) * (first.numel() + second.numel()),
    ),
    F.scaled_dot_product_attention: lambda result, query, key, *_: 2 * query.numel() * key.shape[-2],
    F.multi_head_attention_forward: _multi_head_attention,
    torch.einsum: _einsum,
    # The summed axes are in both operands, and each other axis is in one of them and in the result.
    torch.tensordot: lambda result, a, b, *_: math.isqrt(a.numel() * b.numel() * result.numel()),
    F.bilinear: lambda result, a, b, *_: result.numel() * a.shape[-1] * b.shape[-1],
}
HEAVY_FUNCTIONS = frozenset(_COUNTS)


def multiply_adds(function: Callable, result: Any, args: tuple) -> int:
    """The work of one of the `HEAVY_FUNCTIONS`; zero if its operands were passed in an unusual way."""
    try:
        return int(_COUNTS[function](result, *args))
    except (TypeError, IndexError, AttributeError, ValueError, RuntimeError):
        return 0


def is_grouped(function: Callable, args: tuple) -> bool:
    """Whether this call is a convolution in which each filter reads only some of the channels."""
    if function not in (F.conv1d, F.conv2d, F.conv3d) or len(args) < 2:
        return False
    x, weight = args[:2]
    return x.shape[1 - weight.dim()] != weight.shape[1]
