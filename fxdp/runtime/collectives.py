"""Sending a buffer to all devices and summing one from all, so that none carries it more than once each way."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fxdp import _torch


def can_use_nccl(buffers: Sequence[Tensor]) -> bool:
    """NCCL needs distinct GPUs."""
    on_own_gpus = all(buffer.is_cuda for buffer in buffers) and len({b.device for b in buffers}) == len(buffers) > 1
    is_supported = buffers[0].dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64)
    return on_own_gpus and is_supported and _torch.HAS_NCCL and buffers[0].numel() > 0


def fan_out(buffers: Sequence[Tensor]) -> None:
    """Fill the other flat buffers from the first, each from the one before it."""
    if can_use_nccl(buffers):
        torch.cuda.nccl.broadcast(buffers)
        return
    for source, target in itertools.pairwise(buffers):
        target.copy_(source)


def fan_in(parts: Sequence[Tensor], home: torch.device) -> Tensor:
    """The sum of ``parts`` on ``home``, added from the last to the first. Differentiable, for second derivatives."""
    if not torch.is_grad_enabled() and all(part.is_contiguous() for part in parts) and can_use_nccl(parts):
        total = torch.empty_like(parts[0])
        torch.cuda.nccl.reduce(parts, total)
        return total.to(home)
    total = parts[-1]
    for part in reversed(parts[:-1]):
        total = part + total.to(part.device)
    return total.to(home)
