"""bitsandbytes: the products of its 4-bit and 8-bit layers.

Both keep their scales in a Python object. Those are passed as plain arguments here, so that they travel with the
weights, and each shard puts them into an object of its own.
"""

from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor

from fxdp.declared.counts import count_operators
from fxdp.declared.registry import declare, replace


def _unpack_4bit(A: Tensor, B: Tensor, quant_state: Any, out: Tensor | None = None, bias: Tensor | None = None) -> Any:
    state = quant_state
    if state is None or out is not None or getattr(state, "packing_format_for_cpu", False):
        return NotImplemented
    if len(state.shape) != 2 or A.dim() < 2 or A.shape[-1] != state.shape[1]:
        return NotImplemented
    nested = (_fields(state.state2), state.offset) if state.nested else None
    product = matmul_4bit(A.flatten(0, -2), B, bias, tuple(state.shape), _fields(state), nested)
    return product.view(*A.shape[:-1], state.shape[0])


def _fields(state: Any) -> dict[str, Any]:
    settings = {"blocksize": state.blocksize, "quant_type": state.quant_type, "dtype": state.dtype}
    return {"absmax": state.absmax, "code": state.code, **settings}


def matmul_4bit(x: Tensor, weight: Tensor, bias: Tensor | None, shape: tuple, fields: dict, nested: Any) -> Tensor:
    inner, offset = (bnb.functional.QuantState(**nested[0]), nested[1]) if nested else (None, None)
    state = bnb.functional.QuantState(shape=torch.Size(shape), state2=inner, offset=offset, **fields)
    # Under autocast, the type of the result depends on which kernel the number of rows selects.
    return bnb.matmul_4bit(x, weight, quant_state=state, bias=bias).to(x.dtype)


def _unpack_8bit(self: Any, x: Tensor) -> Any:
    state, bias = self.state, self.bias
    holder = state if self.weight.CB is None else self.weight  # the layer's first call moves them to its state
    if state.has_fp16_weights or holder.CB is None or x.dim() < 2 or (bias is not None and bias.dtype != x.dtype):
        return NotImplemented
    rows, outliers = x.flatten(0, -2), None
    if state.threshold > 0 and not (self.training and x.device.type in ("cpu", "xpu")):  # where it does not look
        outliers = (rows.detach().half().abs() >= state.threshold).any(0)
    weight, scales = holder.CB, holder.SCB
    product = matmul_8bit(rows, weight, bias, weight.shape, scales, state.threshold, outliers, self.training)
    return product.view(*x.shape[:-1], len(weight))


def matmul_8bit(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: tuple,
    scales: Tensor,
    threshold: float,
    outliers: Tensor | None,
    is_training: bool,
) -> Tensor:
    """The product for a shard. ``outliers`` marks the columns in which any row of the whole batch is large."""
    state = bnb.MatmulLtState()
    state.CB, state.SCB, state.threshold = weight, scales, threshold
    state.has_fp16_weights, state.is_training = False, is_training
    rows = x
    if outliers is not None:  # one more row, which is large in just those columns, makes bitsandbytes select them
        rows = torch.cat([rows, (outliers * (2 * threshold)).to(x.dtype)[None]])
    return bnb.matmul(rows, weight, bias=bias, state=state)[: len(x)].to(x.dtype)


def _fake_product(x: Tensor, weight: Tensor, bias: Tensor | None, shape: tuple, *_: Any) -> Tensor:
    result = x[:, :1].expand(-1, shape[0]).clone()
    return result if bias is None else result + bias.to(x.dtype)


def _multiply_adds(x: Tensor, weight: Tensor, bias: Tensor | None, shape: tuple, *_: Any) -> int:
    return x.numel() * shape[0]


count_operators(
    "bitsandbytes",
    {
        **dict.fromkeys(("gemm_4bit", "gemv_4bit"), lambda x, weight, shape, *_: x.numel() * shape[0]),
        **dict.fromkeys(("int8_scaled_mm", "int8_linear_matmul"), lambda x, weight, *_: x.numel() * weight.shape[0]),
        "int8_mixed_scaled_mm": lambda x, quantized, weight, *_: x.numel() * weight.shape[0],
    },
)
replace(bnb.matmul_4bit, _unpack_4bit)
replace(bnb.nn.Linear8bitLt, _unpack_8bit)
declare(matmul_4bit, {"x": 0}, fake=_fake_product, multiply_adds=_multiply_adds, is_replayable=True)
declare(matmul_8bit, {"x": 0}, fake=_fake_product, multiply_adds=_multiply_adds)
