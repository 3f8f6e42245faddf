"""The context in which virtual devices exist."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch

from fxdp import _torch
from fxdp.virtual import collectives
from fxdp.virtual.backend import NAME, current_index, state
from fxdp.virtual.errors import DeviceCountError
from fxdp.virtual.redirect import on_device
from fxdp.virtual.registration import register

MAX_COUNT = 127  # a device index is a signed byte


@contextlib.contextmanager
def virtual_devices(count: int = 2, *, redirect_cuda: bool = False) -> Iterator[list[torch.device]]:
    """Yield ``count`` distinct devices that need no GPU. Stock ``nn.DataParallel`` runs on them too.

    Args:
        count: How many devices there are inside the context.
        redirect_cuda: Whether ``.cuda()``, ``.to("cuda:1")`` and ``device="cuda"`` mean these devices.

    Raises:
        FxdpError: If the count is out of range, or the process can see a real accelerator.
    """
    if isinstance(count, bool) or not isinstance(count, int) or not 1 <= count <= MAX_COUNT:
        raise DeviceCountError(f"cannot make {count!r} virtual devices: pass a whole number from 1 to {MAX_COUNT}")
    register()
    patches: list[_torch.Patch] = [
        (state, "count", count),
        (state, "redirect_cuda", redirect_cuda),
        (torch.accelerator, "device_index", on_device),
        (torch.accelerator, "current_device_index", current_index),
        (torch.accelerator, "synchronize", lambda device=None: None),
        (torch.cuda.nccl, "is_available", lambda tensors: False),
        (torch.Tensor, "pin_memory", lambda tensor, device=None: tensor),
        _torch.no_attention_fast_path(),
        _torch.no_caching_allocator(),
        *_torch.collective_patches(collectives.broadcast, collectives.scatter, collectives.gather),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch, create=True))  # a CPU-only build lacks some
        stack.enter_context(on_device(0))
        yield [torch.device(NAME, index) for index in range(count)]
