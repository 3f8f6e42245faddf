"""Choosing between NCCL and plain copies for a list of GPUs."""

import itertools
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from fxdp import _torch
from fxdp.concurrency.locks import ForkSafeLock
from fxdp.devices import nccl_trial
from fxdp.devices.links import is_sound
from fxdp.devices.trial import Trial
from fxdp.errors import FxdpError, FxdpWarning

SWITCH = "FXDP_NCCL"
TRIAL = [sys.executable, "-P", nccl_trial.__file__]  # -P keeps that file's neighbours from shadowing other modules

_SMALLEST_BYTES = 2**20  # below this the calls take longer than the transfer, so a trial would gain nothing
_CLEARLY_FASTER = 0.8  # close times must not flip the choice, and with it the order of sums, from run to run


class Choice(NamedTuple):
    uses_nccl: bool
    reason: str


_choices: dict[tuple, Choice] = {}
_trials: dict[tuple[torch.device, ...], Trial] = {}  # started ahead of their use
_declared: set[tuple[torch.device, ...]] = set()
_CHOOSING = ForkSafeLock()


def declare(devices: Sequence[torch.device]) -> None:
    """Note all the devices of a net. A short batch, which takes only some of them, then travels by copies.

    NCCL would need a trial and a communicator for each such part, and both take seconds.
    """
    _declared.add(tuple(devices))


def choose(devices: tuple[torch.device, ...], size: int, may_set_up: bool = True, waits: bool = True) -> Choice:
    """How to send ``size`` bytes among these distinct GPUs.

    Args:
        may_set_up: Whether NCCL may be used for a list of devices that has no communicator yet.
        waits: Whether to wait for the trial. A sum must, or the order of its terms would depend on a clock.
    """
    setting = os.environ.get(SWITCH) or "auto"
    if choice := _without_trial(setting, size):
        return choice
    if devices not in _declared and any(set(devices) < set(whole) for whole in tuple(_declared)):
        return Choice(False, "these are only some of a net's devices")
    key = devices, setting
    with _CHOOSING.current:
        if key not in _choices:
            if not (may_set_up or devices in _trials):
                return Choice(False, "these devices have no communicator")
            prepare(devices, size)
            if not waits and setting == "auto" and devices in _trials and not _trials[devices].is_over:
                return Choice(False, "NCCL is still being tested")
            _choices[key] = _decide(devices, is_forced=setting == "1")
            _trials.pop(devices, None)
        return _choices[key]


def prepare(devices: tuple[torch.device, ...], size: int) -> None:
    """Start the trial that `choose` will need. It takes seconds, which a first trace can use meanwhile."""
    if (os.environ.get(SWITCH) or "auto") == "auto" and not _without_trial("auto", size):
        with _CHOOSING.current, suppress(OSError, RuntimeError):  # `choose` meets the error again, and reports it
            if (devices, "auto") not in _choices and devices not in _trials:
                _trials[devices] = _start_trial(devices)


def _start_trial(devices: tuple[torch.device, ...]) -> Trial:
    return Trial(TRIAL, devices, nccl_trial.PREFIX, nccl_trial.LONGEST_SECONDS, _are_two_times)


def _are_two_times(answer: Any) -> bool:
    return isinstance(answer, list) and list(map(type, answer)) == [float, float]


def _without_trial(setting: str, size: int) -> Choice | None:
    if setting not in ("0", "1", "auto"):
        raise FxdpError(f"{SWITCH} is {setting!r}. Set it to 0 for plain copies, 1 for NCCL, or auto to time both.")
    if setting == "0" or not _torch.HAS_NCCL:
        return Choice(False, f"{SWITCH}=0" if _torch.HAS_NCCL else "this torch has no NCCL")
    if setting == "auto" and size < _SMALLEST_BYTES:
        return Choice(False, "the buffer is small")
    if setting == "auto" and torch.are_deterministic_algorithms_enabled():
        return Choice(False, "deterministic algorithms are on, so no timing may decide the order of sums")
    return None


def _decide(devices: tuple[torch.device, ...], is_forced: bool) -> Choice:
    ring = itertools.pairwise((*devices, devices[0]))
    if not all(is_sound(source, target) and is_sound(target, source) for source, target in ring):
        return Choice(False, "a link is corrupt")
    if is_forced:
        return Choice(True, f"{SWITCH}=1")
    try:
        nccl, copies = (_trials.get(devices) or _start_trial(devices)).result()
    except (OSError, RuntimeError) as error:
        warnings.warn(
            f"NCCL does not work here ({error}), so fxdp uses plain copies. Set {SWITCH}=0 to skip this test. "
            "`fxdp doctor` tests the machine.",
            FxdpWarning,
            stacklevel=2,
        )
        return Choice(False, f"its test failed: {error}")
    measured = f"NCCL took {nccl * 1e3:.1f} ms in a test, and copies {copies * 1e3:.1f} ms"
    return Choice(copies >= _CLEARLY_FASTER * nccl, measured)
