"""``scaled_dot_product_attention``, steered around two slow paths on CUDA."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda


def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    """No fused kernel takes a mask that is broadcast along the keys, as transformers builds one while it is traced."""
    if attn_mask is not None and attn_mask.dim() and attn_mask.stride(-1) == 0:
        attn_mask = attn_mask.contiguous()
    return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)


def attention_at_any_length(*args: Any, **kwargs: Any) -> Tensor:
    """cuDNN builds a plan for each new length, which takes longer than a whole training step."""
    if not (cuda.cudnn_sdp_enabled() and cuda.mem_efficient_sdp_enabled()):  # the user has chosen the kernel
        return attention(*args, **kwargs)
    cuda.enable_cudnn_sdp(False)
    try:
        return attention(*args, **kwargs)
    finally:
        cuda.enable_cudnn_sdp(True)
