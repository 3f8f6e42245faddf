"""The current device of a thread, and hard-coded ``"cuda"`` read as a virtual device."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxdp.virtual.backend import NAME, DeviceLike, current, resolve, state


# Not a ``contextmanager``, which assigns to an error on its way out. A frozen dataclass refuses that.
class on_device:
    """Makes a device current, as ``torch.cuda.device`` does. Also turns ``redirect_cuda`` on in a worker thread."""

    def __init__(self, device: DeviceLike) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._previous, current.index = current.index, resolve(self._device).index
        self._mode = _RedirectCuda() if state.redirect_cuda else contextlib.nullcontext()
        self._mode.__enter__()

    def __exit__(self, *error: Any) -> None:
        current.index = self._previous
        self._mode.__exit__(*error)


class _RedirectCuda(TorchFunctionMode):
    """Reads ``cuda:i`` as ``vdev:i``, and a bare ``cuda`` as the thread's current device.

    TorchDynamo traces through this mode, so it and what it calls must stay free of graph breaks.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return _move(*args, **kwargs)
        if func is torch.device:
            return func(*[_renamed(arg) for arg in args], **{key: _renamed(arg) for key, arg in kwargs.items()})
        if func is torch.Tensor.to:
            args = [_pinned(arg) for arg in args]
        if "device" in kwargs:
            kwargs["device"] = _pinned(kwargs["device"])
        return func(*args, **kwargs)


def _move(tensor: torch.Tensor, device: DeviceLike = None, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    return tensor.to(resolve(device), non_blocking=non_blocking, **options)


def _names_accelerator(value: object) -> bool:
    return isinstance(value, (str, torch.device)) and str(value).partition(":")[0] in ("cuda", NAME)


def _renamed(value: Any) -> Any:
    return str(value).replace("cuda", NAME) if _names_accelerator(value) else value


def _pinned(value: Any) -> Any:
    return resolve(_renamed(value)) if _names_accelerator(value) else value
