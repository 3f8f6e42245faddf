"""Tells torch about the backend and its kernels, once per process."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxdp import _torch
from fxdp.virtual.backend import NAME, DeviceLike, current_index, state
from fxdp.virtual.cells import gru_cell, lstm_cell
from fxdp.virtual.dispatch import run_on_host
from fxdp.virtual.errors import DeviceUnavailableError
from fxdp.virtual.redirect import on_device

_libraries: list[torch.library.Library] = []  # kernels are removed when their library is collected


class _DeviceModule(_torch.DeviceModuleBase):
    """Serves as ``torch.vdev``. All devices draw from the CPU's generator."""

    def is_available(self) -> bool:
        return state.count > 0

    def is_initialized(self) -> bool:
        return True

    def device_count(self) -> int:
        return state.count

    def current_device(self) -> int:
        return current_index()

    def device(self, device: DeviceLike) -> Any:
        return on_device(device)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return []  # autocast warns and stays off

    def get_rng_state(self, device: DeviceLike = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, rng_state: torch.Tensor, device: DeviceLike = None) -> None:
        torch.set_rng_state(rng_state)

    def manual_seed_all(self, seed: int) -> None:
        """Do nothing: ``torch.manual_seed`` calls this, and seeds the CPU's generator itself."""


def register() -> None:
    if _libraries:
        return
    if torch.accelerator.is_available():
        raise DeviceUnavailableError(
            f"virtual devices would displace the real accelerator ({torch.accelerator.current_accelerator()}); "
            "use the real devices, or start Python with CUDA_VISIBLE_DEVICES=''"
        )
    _torch.check_torch()
    _torch.install_backend(NAME, _DeviceModule())
    _torch.keep_backward_in_calling_thread()
    _torch.allocate_storages_as_tensors(NAME)

    # Between the graphs of a compiled function, TorchDynamo would take the kernel for user code.
    kernel = torch.compiler.disable(run_on_host)
    aten = torch.library.Library("aten", "IMPL")
    for name, implementation in _aten_kernels(kernel).items():
        aten.impl(name, implementation, "PrivateUse1")
    for name, implementation in _composite_kernels().items():
        aten.impl(name, implementation, "PrivateUse1")
        aten.impl(name, implementation, "AutogradPrivateUse1")
    others = torch.library.Library("_", "IMPL")  # torchvision::nms, custom operators, ...
    others.fallback(kernel, "PrivateUse1")
    _libraries.extend([aten, others])


def _aten_kernels(on_host: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    kernels: dict[str, Callable[..., Any]] = {}
    for name in _torch.aten_operator_names():
        if name in _torch.UNSUITABLE_GENERIC_KERNELS or _torch.has_cpu_kernel(name):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            kernels[name] = _torch.cpu_kernel(op) if name in _torch.METADATA_ONLY else functools.partial(on_host, op)
    kernels["record_stream"] = lambda tensor, stream: None
    return kernels


def _composite_kernels() -> dict[str, Callable[..., Any]]:
    return {
        _torch.FUSED_LSTM_CELL: lstm_cell,
        _torch.FUSED_GRU_CELL: gru_cell,
        _torch.SHALLOW_COPY_CHECK: _can_swap_data,
    }


def _can_swap_data(*tensors: torch.Tensor) -> bool:
    """Lets ``module.to()`` keep its Parameter objects, and so tied weights, as on CUDA."""
    return all(tensor.layout == torch.strided and tensor.device.type in ("cpu", NAME) for tensor in tensors)
