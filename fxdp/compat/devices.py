"""Devices as ``torch.nn.parallel`` names them."""

from collections.abc import Sequence
from typing import Any

import torch

from fxdp.devices.naming import CPU, DeviceLike, resolve_device
from fxdp.errors import FxdpError


def device_of(name: Any, option: str) -> torch.device:
    return CPU if type(name) is int and name == -1 else resolve_device(name, option)


def devices_of(names: Sequence[DeviceLike], option: str) -> tuple[torch.device, ...]:
    if isinstance(names, (str, int, torch.device)) or not len(names):
        raise FxdpError(f"{option} is {names!r}. Give a list of one or more devices, such as [0, 1].")
    return tuple(device_of(name, option) for name in names)
