"""Every copy between two devices. Each direction is tested on first use, and goes through the host if it is corrupt."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch, tree
from fxdp.devices.naming import CPU
from fxdp.devices.peers import copy_fault
from fxdp.devices.subclasses import is_wrapper, stripped, with_class_of
from fxdp.errors import FxdpWarning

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
    """``value.to(device)``, for a tensor or a ``PackedSequence``. With ``copy=True`` a subclass is copied as it is."""
    if isinstance(value, Tensor):
        if options.get("copy") and type(value).to is not Tensor.to:
            return _copy_subclass(value, device)
        if _is_upload(value, device):
            return _upload(value, device, **options)
        if value.is_cuda and value.requires_grad and value.is_leaf and value.device != device:
            # Autograd runs the copy's backward on the other device's stream, and warns if that feeds a leaf directly.
            value = value.view_as(value) if value.layout == torch.strided else value.clone()
    return _routed(value, device).to(device=device, **options)


def _copy_subclass(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a subclass past its own ``to``, which may take no ``copy``, quantize, or move the original's attributes."""
    if not is_wrapper(tensor):
        return with_class_of(tensor, send(stripped(tensor), device, copy=True))
    return tensor.clone() if tensor.device == device else _routed(tensor, device).to(device)


def _is_upload(value: Tensor, device: torch.device) -> bool:
    """Whether plain data goes from the host to a GPU, unseen by autograd, a trace or a capture."""
    if not (value.is_cpu and device.type == "cuda" and type(value) is Tensor and value.layout == torch.strided):
        return False
    is_followed = value.requires_grad or torch.compiler.is_compiling() or _torch.is_being_watched()
    return not (is_followed or value.is_nested or value.is_quantized or torch.cuda.is_current_stream_capturing())


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _upload(value: Tensor, device: torch.device, **options: Any) -> Tensor:
    """Copy on a side stream, so that neither the copy nor the host waits for the kernels that are queued.

    The host does wait for the copy itself. So the result is ready for any stream, and the source may be overwritten.
    """
    with torch.cuda.stream(_upload_stream(device)):
        result = value.to(device=device, **options)
        _upload_stream(device).synchronize()  # a conversion may have followed the copy
    result.record_stream(torch.cuda.current_stream(device))  # or the next upload could take its memory too early
    return result


def send_all(value: Any, device: torch.device) -> Any:
    """``value`` with every tensor in it on ``device``."""
    return tree.map_leaves(lambda leaf: send(leaf, device) if isinstance(leaf, Tensor) else leaf, value)


def copy_into(target: Tensor, source: Tensor) -> None:
    source = _routed(source, target.device)
    target.copy_(_upload(source, target.device) if _is_upload(source, target.device) else source)
