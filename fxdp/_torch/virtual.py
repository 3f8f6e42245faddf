"""The dispatcher and the hooks of a Python backend, for virtual devices."""

import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxdp._torch.cuda_graphs import storage_at
from fxdp._torch.eager import without_autocast, without_torch_function
from fxdp._torch.graph import OpOverload
from fxdp._torch.names import HAS_CUDA, declare, find

Patch = tuple[object, str, object]  # owner, attribute, replacement

_PythonDeviceGuard: Any = find("torch._C._acc.DeviceGuard")
_set_up_backend = find("torch.utils.backend_registration._setup_privateuseone_for_python_backend")
declare(
    """
    torch.Tensor._is_zerotensor
    torch._C.DispatchKey.CPU
    torch._C.DispatchKeySet
    torch._C.StorageBase
    torch._C._autograd.DeviceType.PrivateUse1
    torch._C._dispatch_get_all_op_names
    torch._C._dispatch_has_kernel_for_dispatch_key
    torch._C._set_conj
    torch._C._set_neg
    torch.autograd._engine_run_backward
    torch.ops.aten._has_compatible_shallow_copy_type
    torch.ops.aten._thnn_fused_gru_cell
    torch.ops.aten._thnn_fused_lstm_cell
    """
)
# These are only replaced.
declare(
    """
    torch._C._accelerator_isAllocatorInitialized
    torch.backends.mha._is_fastpath_enabled
    torch.nn.parallel._functions._streams
    """
)
if HAS_CUDA:
    declare("torch._C._broadcast_coalesced torch._C._gather torch._C._scatter")


def aten_operator_names() -> list[str]:
    """Names such as ``add.Tensor``, without the namespace."""
    names = torch._C._dispatch_get_all_op_names()
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def has_cpu_kernel(name: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CPU")


@functools.cache
def cpu_kernel(op: OpOverload) -> Callable[..., Any]:
    """The operator's CPU kernel, whatever device its arguments are on."""
    return functools.partial(op.redispatch, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU))


@contextlib.contextmanager
def plain_dispatch() -> Iterator[None]:
    """Turn off function modes and autocast, which have seen the call and must not see its CPU half too."""
    with without_torch_function(), without_autocast():
        yield


def borrow_storage(memory: torch.UntypedStorage, device: torch.device) -> Any:
    """A storage labelled ``device`` over the same bytes. It does not own them."""
    return storage_at(memory.data_ptr(), device, memory.nbytes())


def copy_lazy_bits(source: torch.Tensor, target: torch.Tensor) -> None:
    """Carry over a pending conjugation or negation, which is a flag rather than data."""
    if source.is_conj() or source.is_neg():
        torch._C._set_conj(target, source.is_conj())
        torch._C._set_neg(target, source.is_neg())


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


class DeviceModuleBase:
    """The private part of what torch asks of a device module."""

    def _is_in_bad_fork(self) -> bool:
        return False


class _Unwinding(threading.local):
    error: BaseException | None = None


_unwinding = _Unwinding()
_raise_pending_error = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyErr_Occurred", ctypes.pythonapi))  # ctypes raises it


class _DeviceGuard(_PythonDeviceGuard):
    """The backend's device guard. Torch calls ``type_`` from destructors, and aborts if it raises."""

    lock, backwards = threading.Lock(), 0

    @classmethod
    def count_backward(cls, change: int) -> None:
        with cls.lock:
            cls.backwards += change
            # Outside backward it runs no line of Python, at which Ctrl-C or the stopping of a replica could raise.
            plain = staticmethod(itertools.repeat(torch._C._autograd.DeviceType.PrivateUse1).__next__)
            cls.type_ = cls.type_in_backward if cls.backwards else plain

    def type_in_backward(self) -> Any:
        """Give the device type while a hook's error may be pending. That is raised again once backward has ended."""
        try:
            _raise_pending_error()
        except BaseException as error:
            _unwinding.error = error
        return torch._C._autograd.DeviceType.PrivateUse1


def install_backend(name: str, device_module: DeviceModuleBase) -> None:
    _DeviceGuard.count_backward(0)
    _set_up_backend(name, backend_module=device_module, device_guard=_DeviceGuard())


def keep_backward_in_calling_thread() -> None:
    """Run backward without worker threads. A Python backend claims one device, so the others would have none."""
    run_backward = torch.autograd._engine_run_backward

    @functools.wraps(run_backward)
    def run_backward_here(*args: Any, **kwargs: Any) -> Any:
        _unwinding.error = None
        _DeviceGuard.count_backward(1)
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)
        except Exception:
            if _unwinding.error is None:
                raise
        finally:
            _DeviceGuard.count_backward(-1)
        try:
            raise _unwinding.error  # outside the handler, so that the engine's empty error is not its context
        finally:
            _unwinding.error = None

    torch.autograd._engine_run_backward = run_backward_here


def allocate_storages_as_tensors(device_type: str) -> None:
    """Allocate storages through tensors, for ``deepcopy`` and ``torch.load``: a Python backend has no allocator."""

    def new_storage(cls: Any, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != device_type:
            return torch._C.StorageBase.__new__(cls, *args, **kwargs)
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    torch.UntypedStorage.__new__ = staticmethod(new_storage)  # type: ignore[assignment,method-assign]


def collective_patches(broadcast: object, scatter: object, gather: object) -> list[Patch]:
    """Replacements for the CUDA-only functions under stock ``nn.DataParallel``."""
    return [
        (torch._C, "_broadcast_coalesced", broadcast),
        (torch._C, "_scatter", scatter),
        (torch._C, "_gather", gather),
        (torch.nn.parallel._functions, "_streams", None),  # a cache sized by the device count
    ]


def no_attention_fast_path() -> Patch:
    """Turn off the fast path of ``nn.TransformerEncoder``, which makes nested tensors."""
    return torch.backends.mha, "_is_fastpath_enabled", False


def no_caching_allocator() -> Patch:
    """Keep ``torch.accelerator.empty_cache`` from the allocator, where it would fail an internal assertion."""
    return torch._C, "_accelerator_isAllocatorInitialized", lambda: False


# Operators, by their names in the dispatcher.
COPIES = frozenset({"aten::copy_", "aten::_to_copy"})
CPU_ARGUMENTS_ALLOWED = {  # argument: the operators for which CUDA takes it from the CPU
    "indices": ("aten::index", "aten::index_put", "aten::_index_put_impl_"),
    "input_lengths": ("aten::_ctc_loss", "aten::_ctc_loss_backward"),
    "target_lengths": ("aten::_ctc_loss", "aten::_ctc_loss_backward"),
}
METADATA_ONLY = frozenset(  # they touch only sizes and strides, so the CPU kernel can take a virtual tensor
    {
        "_reshape_alias",
        "as_strided",
        "is_set_to",
        "set_.source_Storage",
        "set_.source_Storage_storage_offset",
        "set_.source_Tensor",
        "unfold",
        "view",
        "view_as_complex",
        "view_as_real",
    }
)
UNSUITABLE_GENERIC_KERNELS = frozenset({"_convolution", "_to_copy", "convolution", "convolution_backward", "copy_"})
FUSED_LSTM_CELL = "_thnn_fused_lstm_cell"
FUSED_GRU_CELL = "_thnn_fused_gru_cell"
SHALLOW_COPY_CHECK = "_has_compatible_shallow_copy_type"
