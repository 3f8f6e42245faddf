"""Sending a buffer to all devices and summing one from all, so that none carries it more than once each way."""

import functools
import itertools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.errors import FxdpWarning
from fxdp.runtime.links import copy_into, is_sound, send
from fxdp.runtime.locks import ForkSafeLock

_NCCL = ForkSafeLock()  # torch keeps one communicator per list of devices, and those are not thread-safe


def nccl_broadcast(buffers: Sequence[Tensor]) -> None:
    """From the first buffer, on each device's current stream."""
    with _NCCL.current:
        torch.cuda.nccl.broadcast(buffers)


def nccl_reduce(parts: Sequence[Tensor], total: Tensor) -> None:
    """Into ``total``, which lies on the first part's device and may be that part."""
    with _NCCL.current:
        torch.cuda.nccl.reduce(parts, total)


def can_use_nccl(buffers: Sequence[Tensor]) -> bool:
    """NCCL needs distinct GPUs."""
    devices = tuple(buffer.device for buffer in buffers)
    on_own_gpus = len(set(devices)) == len(devices) > 1 and all(buffer.is_cuda for buffer in buffers)
    is_supported = buffers[0].dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64)
    return on_own_gpus and is_supported and _torch.HAS_NCCL and buffers[0].numel() > 0 and nccl_works(devices)


@functools.cache
def nccl_works(devices: tuple[torch.device, ...]) -> bool:
    """Where peer copies are corrupt NCCL tends to hang, so it is not even tried there."""
    ring = list(itertools.pairwise((*devices, devices[0])))
    if not all(is_sound(source, target) and is_sound(target, source) for source, target in ring):
        return False
    try:
        parts = [torch.full((256,), index + 1.0, device=device) for index, device in enumerate(devices)]
        nccl_reduce(parts, parts[0])
        nccl_broadcast(parts)
        total = len(devices) * (len(devices) + 1) / 2
        fault = None if all(set(part.tolist()) == {total} for part in parts) else "a test sum came out wrong"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        fault = str(error).partition("\n")[0]
    if fault:
        message = f"NCCL does not work here ({fault}), so fxdp uses plain copies. `fxdp doctor` tests the machine."
        warnings.warn(message, FxdpWarning, stacklevel=2)
    return not fault


def fan_out(buffers: Sequence[Tensor]) -> None:
    """Fill the other flat buffers from the first, each from the one before it."""
    if can_use_nccl(buffers):
        nccl_broadcast(buffers)
        return
    for source, target in itertools.pairwise(buffers):
        copy_into(target, source)


def fan_in(parts: Sequence[Tensor], home: torch.device) -> Tensor:
    """The sum of ``parts`` on ``home``, added from the last to the first. Differentiable, for second derivatives."""
    if not torch.is_grad_enabled() and all(part.is_contiguous() for part in parts) and can_use_nccl(parts):
        total = torch.empty_like(parts[0])
        nccl_reduce(parts, total)
        return send(total, home)
    total = parts[-1]
    for part in reversed(parts[:-1]):
        total = part + send(total, part.device)
    return send(total, home)
