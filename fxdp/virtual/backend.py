"""Which virtual devices exist, and which of them is current."""

import threading

import torch

from fxdp.virtual.errors import DeviceUnavailableError

NAME = "vdev"
CPU = torch.device("cpu")

DeviceLike = int | str | torch.device | None


class _Current(threading.local):
    def __init__(self) -> None:
        self.index = 0  # Dynamo in torch 2.11 would read a class attribute in place of the thread's own


class _State:
    count = 0  # outside virtual_devices() there are none
    redirect_cuda = False


state = _State()
current = _Current()


def current_index() -> int:
    return current.index


def resolve(device: DeviceLike) -> torch.device:
    """An index, a name or a device as a checked ``vdev:i``. Without an index, the thread's current device."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is None:
        index = current.index
    if not 0 <= index < state.count:
        raise DeviceUnavailableError(
            f"invalid device ordinal {index}: there are {state.count} virtual devices; "
            f"use an index that exists, inside `with fxdp.virtual_devices({max(index + 1, 2)}):`"
        )
    return torch.device(NAME, index)
