"""``scaled_dot_product_attention``, steered around two slow paths on CUDA.

These functions take torch's own arguments and differ only in the kernel that runs.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxdp import _torch

_ALIGNMENT = 16  # elements, of each row of the efficient kernel's bias


def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    """Attention on a fused kernel, whatever the layout of the mask."""
    return F.scaled_dot_product_attention(query, key, value, _written_out(attn_mask), *args, **kwargs)


def _written_out(mask: Any) -> Any:
    """``mask`` with its own memory along the keys. No fused kernel takes one that is broadcast along them."""
    return mask.contiguous() if mask is not None and mask.dim() and mask.stride(-1) == 0 else mask


def attention_at_any_length(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention on another fused kernel where torch would choose cuDNN's.

    cuDNN builds a plan for each new length, which takes longer than a whole training step. The other kernel is called
    by name, since torch's switches hold for all threads, and a checkpoint recomputes on one thread for each device.
    """
    given = query, key, value, _written_out(attn_mask)
    # Without the efficient kernel, the user has chosen one.
    if _torch.is_being_compiled(query) and query.is_cuda and cuda.mem_efficient_sdp_enabled():
        # With this bias, torch need not ask whether the length is aligned, and one compilation serves all lengths.
        bias = None if attn_mask is None or is_causal else as_bias(attn_mask, _as_autocast_would(query), key)
        others = [
            SDPBackend.EFFICIENT_ATTENTION,
            SDPBackend.MATH,
            *[SDPBackend.FLASH_ATTENTION] * cuda.flash_sdp_enabled(),
        ]
        with sdpa_kernel(others):
            mask = given[3] if bias is None else bias
            return attention(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if type(query) is Tensor and query.is_cuda and not query.is_nested and cuda.mem_efficient_sdp_enabled():
        q, k, v, mask = (_as_autocast_would(tensor) for tensor in given)
        backend = _torch.attention_backend(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if backend == SDPBackend.CUDNN_ATTENTION.value and not (is_causal and mask is not None):
            bias = None if mask is None else as_bias(mask, q, k)
            params = cuda.SDPAParams(q, k, v, bias, dropout_p, is_causal, enable_gqa)
            if q.shape[-1] % 8 == 0 and cuda.can_use_flash_attention(params):
                return _torch.flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
            if q.shape[1] == k.shape[1] and cuda.can_use_efficient_attention(params):
                has_backward = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in given)
                return _torch.efficient_attention(q, k, v, bias, has_backward, dropout_p, is_causal, scale=scale)[0]
    return attention(*given, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _as_autocast_would(tensor: Any) -> Any:
    is_cast = tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype("cuda")) if is_cast and torch.is_autocast_enabled("cuda") else tensor


def as_bias(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """``mask`` as the efficient kernel takes it: added to the scores, of their shape, and with aligned rows."""
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    length = key.shape[-2]
    rows = mask.to(query.dtype).expand(*mask.shape[:-1], length)
    return (
        F.pad(rows, (0, _ALIGNMENT - length % _ALIGNMENT)).contiguous()[..., :length].expand(*query.shape[:-1], length)
    )
