"""Keeping a pipeline's state on its devices, within a framework that knows of only one."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from fxdp import in_place
from fxdp.devices.randomness import generator_of

_GENERATORS = "rng_state_of_other_devices.pth"


def is_pipelined(model: nn.Module) -> bool:
    """Whether ``model`` is parallel in place, as a pipeline."""
    net = in_place.net_of(model)
    return net is not None and net._dispatcher.options.is_pipeline


def move_state_to_weights(optimizer: torch.optim.Optimizer) -> None:
    """Move the state that an optimizer has already to the device of each weight, as loading it does."""
    if optimizer.state:
        optimizer.load_state_dict(optimizer.state_dict())


def save_generators(devices: Sequence[torch.device], folder: str | os.PathLike) -> None:
    """Each device of a pipeline draws the dropout masks of its own layers."""
    torch.save({str(device): generator_of(device).get_state() for device in devices}, Path(folder, _GENERATORS))


def load_generators(devices: Sequence[torch.device], folder: str | os.PathLike) -> None:
    """Restore what `save_generators` has written, for those of ``devices`` that the earlier run had too."""
    if (path := Path(folder, _GENERATORS)).is_file():
        states = torch.load(path, weights_only=True)
        for device in (device for device in devices if str(device) in states):
            generator_of(device).set_state(states[str(device)])
