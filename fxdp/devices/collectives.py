"""Sending a buffer to all devices and summing one from all, so that none carries it more than once each way."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fxdp.concurrency.locks import ForkSafeLock
from fxdp.devices import transport
from fxdp.devices.links import copy_into, send

DEVICE_TYPE = "cuda"

_NCCL = ForkSafeLock()  # torch keeps one communicator per list of devices, and those are not thread-safe


def nccl_broadcast(buffers: Sequence[Tensor]) -> None:
    """Fill the other buffers from the first, on each device's current stream."""
    with _NCCL.current:
        torch.cuda.nccl.broadcast(buffers)


def nccl_reduce(parts: Sequence[Tensor], total: Tensor) -> None:
    """Sum ``parts`` into ``total``, which lies on the first part's device and may be that part."""
    with _NCCL.current:
        torch.cuda.nccl.reduce(parts, total)


def can_use_nccl(buffers: Sequence[Tensor], waits: bool = True) -> bool:
    """Whether NCCL is to carry these buffers. A broadcast need not wait for its trial: copies give the same bits."""
    return _takes_nccl(buffers[0], tuple(buffer.device for buffer in buffers), waits=waits)


def _takes_nccl(like: Tensor, devices: tuple[torch.device, ...], **options: bool) -> bool:
    """Whether NCCL is to carry a buffer such as ``like`` among ``devices``. It needs distinct GPUs."""
    is_supported = like.dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64) and like.numel() > 0
    return _are_own_gpus(devices) and is_supported and transport.choose(devices, like.nbytes, **options).uses_nccl


def _are_own_gpus(devices: tuple[torch.device, ...]) -> bool:
    return len(set(devices)) == len(devices) > 1 and all(device.type == DEVICE_TYPE for device in devices)


def expect(weights: Iterable[Tensor], devices: tuple[torch.device, ...]) -> None:
    """Start choosing how ``weights`` will travel among ``devices``."""
    if _are_own_gpus(devices):
        transport.prepare(devices, sum(weight.numel() * weight.element_size() for weight in weights))


def fan_out(buffers: Sequence[Tensor]) -> None:
    """Fill the other flat buffers from the first, each from the one before it."""
    if can_use_nccl(buffers, waits=False):
        nccl_broadcast(buffers)
        return
    for source, target in itertools.pairwise(buffers):
        copy_into(target, source)


def fan_in(parts: Sequence[Tensor], home: torch.device) -> Tensor:
    """The sum of ``parts`` on ``home``, added from the last to the first. Differentiable, for second derivatives."""
    if len(parts) > 1 and not torch.is_grad_enabled() and all(part.is_contiguous() for part in parts):
        devices = tuple(part.device for part in parts)
        if devices[0] == home and can_use_nccl(parts):
            nccl_reduce(parts, total := torch.empty_like(parts[0]))
            return total
        # The first device has no part, but joins with zeros, so that the broadcast's communicator serves.
        if _takes_nccl(parts[0], (home, *devices), may_set_up=False):
            total = torch.zeros_like(parts[0], device=home)
            nccl_reduce([total, *parts], total)
            return total
    total = parts[-1]
    for part in reversed(parts[:-1]):
        total = part + send(total, part.device)
    return send(total, home)
