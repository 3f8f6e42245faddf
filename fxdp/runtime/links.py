"""Every copy between two devices. Each direction is tested on first use, and goes through the host if it is corrupt."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.errors import FxdpWarning
from fxdp.runtime import tree
from fxdp.runtime.devices import CPU
from fxdp.runtime.peers import copy_fault

TESTED_TYPES = ("cuda", "xpu")


@functools.cache
def is_sound(source: torch.device, target: torch.device) -> bool:
    if source == target or source.type != target.type or source.type not in TESTED_TYPES:
        return True
    with _torch.without_torch_function():
        fault = copy_fault(source, target)
    if fault:
        message = (
            f"{fault}, so fxdp copies between them through the host, which is slower. Copies in your own code are "
            "still corrupt: run `fxdp doctor`, and check the machine's IOMMU and PCIe ACS settings."
        )
        warnings.warn(message, FxdpWarning, stacklevel=2)
    return not fault


def _routed(value: Any, device: torch.device) -> Any:
    source = (value if isinstance(value, Tensor) else value.data).device
    # Both directions count, since the gradient takes the same way back.
    return value if source == device or (is_sound(source, device) and is_sound(device, source)) else value.to(CPU)


def send(value: Any, device: torch.device, **options: Any) -> Any:
    """``value.to(device)``, for a tensor or a ``PackedSequence``."""
    return _routed(value, device).to(device=device, **options)


def send_all(value: Any, device: torch.device) -> Any:
    """``value`` with every tensor in it on ``device``."""
    return tree.map_leaves(lambda leaf: send(leaf, device) if isinstance(leaf, Tensor) else leaf, value)


def copy_into(target: Tensor, source: Tensor) -> None:
    target.copy_(_routed(source, target.device))
