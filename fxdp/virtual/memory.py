"""Host memory seen as a virtual tensor, and back. Nothing is copied."""

import ctypes
from typing import Any

import torch
from torch.utils import dlpack

from fxdp import _torch
from fxdp.virtual.backend import CPU
from fxdp.virtual.errors import UnsupportedTensorError

_DLPACK_EXTENSION_DEVICE = 12  # kDLExtDev, which torch reads as PrivateUse1
_DeviceFields = ctypes.c_int32 * 2  # a class that is made for each tensor would be garbage with a cycle

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    storage: Any = tensor.untyped_storage()
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    host.set_(storage.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    _torch.copy_lazy_bits(tensor, host)
    return host


def to_virtual(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    if host.layout != torch.strided or host.is_nested or host.is_quantized:
        kind = "nested" if host.is_nested else "quantized" if host.is_quantized else host.layout
        raise UnsupportedTensorError(
            f"cannot put a {kind} tensor on {device}: virtual devices hold dense tensors only; "
            "make it dense, or use real devices"
        )
    if _torch.is_zero_tensor(host):  # has no memory to alias
        host = torch.zeros(host.shape, dtype=host.dtype, device=CPU)
    tensor = _blank(host.dtype, device)
    point_at(tensor, host)
    _torch.copy_lazy_bits(host, tensor)
    return tensor


def point_at(tensor: torch.Tensor, host: torch.Tensor) -> None:
    """Make the virtual ``tensor`` an alias of the CPU tensor ``host``."""
    memory = host.untyped_storage()
    storage = _torch.borrow_storage(memory, tensor.device)
    storage.host = memory  # owns the bytes for as long as the virtual storage lives
    set_storage = _torch.cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)
    set_storage(tensor, storage, host.storage_offset(), host.shape, host.stride())


def _blank(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An empty tensor on ``device``. Only DLPack lets Python choose the index."""
    capsule = dlpack.to_dlpack(torch.empty(0, dtype=dtype, device=CPU))
    # struct DLTensor { void *data; int32 device_type; int32 device_id; ... }
    address = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    _DeviceFields.from_address(address)[:] = [_DLPACK_EXTENSION_DEVICE, device.index]
    return dlpack.from_dlpack(capsule)
