"""The fused attention kernels, by name."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from fxdp._torch.names import declare, find

attention_backend = find("torch._fused_sdp_choice")
flash_attention = find("torch._scaled_dot_product_flash_attention")
efficient_attention = find("torch._scaled_dot_product_efficient_attention")


declare(
    """
    torch._dynamo.exc.TorchDynamoException
    torch._functorch.config.force_non_lazy_backward_lowering
    torch._higher_order_ops.flex_attention
    torch.nn.attention.flex_attention._LARGE_SPARSE_BLOCK_SIZE
    torch.nn.attention.flex_attention._create_empty_block_mask
    """
)


def flex_attention() -> Any:
    """The operator behind the function of that name."""
    return torch._higher_order_ops.flex_attention


def default_block_mask() -> tuple[Any, int]:
    """The function that makes the block mask of a call that has none, and the size of that mask's one block."""
    from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE, _create_empty_block_mask

    return _create_empty_block_mask, _LARGE_SPARSE_BLOCK_SIZE


def compilation_error() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException


def compiling_backward_at_once() -> AbstractContextManager:
    """The setting under which a backward that cannot be compiled raises in forward, where there is still a way out."""
    return torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
