"""Naming devices, and running code as if on one of them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from fxdp.errors import FxdpError

DeviceLike = int | str | torch.device
CPU = torch.device("cpu")

_WITHOUT_GPUS = 'Without GPUs, use devices=["cpu", "cpu"] or `with fxdp.virtual_devices(2) as devices:`.'


def accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return []
    return [torch.device(kind.type, index) for index in range(torch.get_device_module(kind).device_count())]


def resolve_device(name: Any, option: str) -> torch.device:
    """The existing device, with its index, that the user's ``option`` names."""
    present = accelerators()
    choices = f"Choose from {', '.join(map(str, [*present, CPU]))}." if present else _WITHOUT_GPUS
    if isinstance(name, int) and not isinstance(name, bool):
        if not 0 <= name < len(present):
            raise FxdpError(f"{option} names device {name}, but {len(present)} accelerators are visible. {choices}")
        return present[name]
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise FxdpError(f"{option} holds {name!r}, which is not a device. {choices}") from None
    if device.type == "cpu":
        return CPU
    if present and device.index is None:
        device = torch.device(device.type, torch.accelerator.current_device_index())
    if device not in present:
        raise FxdpError(f"{option} names {name!r}, which this process cannot see. {choices}")
    return device


def resolve_devices(names: Any) -> tuple[torch.device, ...]:
    if names is None:
        return tuple(accelerators()) or (CPU,)
    if isinstance(names, str) or not isinstance(names, Sequence):
        raise FxdpError(f"devices must be a list, not {names!r}. Write devices=[0, 1], or leave it out to use all.")
    if not names:
        raise FxdpError("devices is empty. Name at least one, as in devices=[0, 1], or leave it out to use all.")
    return tuple(resolve_device(name, "devices") for name in names)


class WrongDevice(FxdpError, RuntimeError):
    """A module's tensor is not on the first device. It is a ``RuntimeError``, as ``nn.DataParallel`` raises."""


class Uninitialized(WrongDevice, ValueError):
    """A lazy parameter has no values yet. ``nn.DataParallel`` raises either base class, depending on the device."""


def require_on(device: torch.device, module: torch.nn.Module, copied: bool = True) -> None:
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        if copied and torch.nn.parameter.is_lazy(tensor):
            raise Uninitialized(
                f"Attempted to use an uninitialized parameter: {name} cannot be copied to the other devices yet. "
                "Call the module on one batch first."
            )
        if tensor.device != device:
            raise WrongDevice(
                f"The module must have its parameters and buffers on device {device} (device_ids[0]), but {name} is "
                f'on {tensor.device}. Call .to("{device}") on the module first.'
            )


def as_current(device: torch.device) -> AbstractContextManager:
    return nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)


@dataclass(frozen=True)
class Autocast:
    """The caller's autocast state, to be re-entered on another thread, device type or occasion."""

    home: str
    dtypes: tuple[tuple[str, torch.dtype], ...]
    cached: bool

    @classmethod
    def current(cls, home: torch.device) -> "Autocast":
        enabled = [kind for kind in {home.type, "cpu"} if is_autocasting(kind)]
        dtypes = tuple((kind, torch.get_autocast_dtype(kind)) for kind in enabled)
        return cls(home.type, dtypes, torch.is_autocast_cache_enabled())

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        """Enter this state for ``device``. One of another type computes in the precision of the first device."""
        dtypes = dict(self.dtypes)
        with ExitStack() as stack:
            for kind in {device.type, "cpu"}:
                dtype = dtypes.get(self.home if kind == device.type else kind)
                if dtype is not None or is_autocasting(kind):
                    stack.enter_context(torch.autocast(kind, dtype, dtype is not None, self.cached))
            yield


def is_autocasting(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


@contextmanager
def without_cached_casts() -> Iterator[None]:
    """Have autocast cast a weight anew at each use."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
