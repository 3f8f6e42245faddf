"""Choosing between NCCL and plain copies for a list of GPUs."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from typing import NamedTuple

import torch

from fxdp import _torch
from fxdp.concurrency.locks import ForkSafeLock
from fxdp.devices import nccl_trial
from fxdp.devices.links import is_sound
from fxdp.errors import FxdpError, FxdpWarning

SWITCH = "FXDP_NCCL"
TRIAL = [sys.executable, "-P", nccl_trial.__file__]  # -P keeps that file's neighbours from shadowing other modules

_SMALLEST_BYTES = 2**20  # below this the calls take longer than the transfer, so a trial would gain nothing
_CLEARLY_FASTER = 0.8  # close times must not flip the choice, and with it the order of sums, from run to run
_SECONDS_TO_DIE = 2


class Choice(NamedTuple):
    uses_nccl: bool
    reason: str


_choices: dict[tuple, Choice] = {}
_CHOOSING = ForkSafeLock()


def choose(devices: tuple[torch.device, ...], size: int, may_set_up: bool = True) -> Choice:
    """How to send ``size`` bytes among these distinct GPUs.

    Args:
        may_set_up: Whether NCCL may be used for a list of devices that has no communicator yet.
    """
    setting = os.environ.get(SWITCH) or "auto"
    if setting not in ("0", "1", "auto"):
        raise FxdpError(f"{SWITCH} is {setting!r}. Set it to 0 for plain copies, 1 for NCCL, or auto to time both.")
    if setting == "0" or not _torch.HAS_NCCL:
        return Choice(False, f"{SWITCH}=0" if _torch.HAS_NCCL else "this torch has no NCCL")
    if setting == "auto" and size < _SMALLEST_BYTES:
        return Choice(False, "the buffer is small")
    if setting == "auto" and torch.are_deterministic_algorithms_enabled():
        return Choice(False, "deterministic algorithms are on, so no timing may decide the order of sums")
    key = devices, setting
    if key not in _choices and not may_set_up:
        return Choice(False, "these devices have no communicator")
    with _CHOOSING.current:
        if key not in _choices:
            _choices[key] = _decide(devices, is_forced=setting == "1")
        return _choices[key]


def _decide(devices: tuple[torch.device, ...], is_forced: bool) -> Choice:
    ring = itertools.pairwise((*devices, devices[0]))
    if not all(is_sound(source, target) and is_sound(target, source) for source, target in ring):
        return Choice(False, "a link is corrupt")
    if is_forced:
        return Choice(True, f"{SWITCH}=1")
    try:
        nccl, copies = _run_trial(devices)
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


def _run_trial(devices: tuple[torch.device, ...]) -> list[float]:
    """The seconds that NCCL and copies take."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise RuntimeError("this program has no Python interpreter to test it in")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path for path in sys.path if path)}
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            [*TRIAL, *map(str, devices)], stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
        try:
            child.wait(nccl_trial.LONGEST_SECONDS)
        except subprocess.TimeoutExpired:
            raise RuntimeError(f"a test sum did not end within {nccl_trial.LONGEST_SECONDS} s") from None
        finally:
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver is left behind
                child.wait(_SECONDS_TO_DIE)
        log.seek(0)
        lines = log.read().decode(errors="replace").strip().splitlines()
    for line in lines:
        if line.startswith(nccl_trial.PREFIX):
            return json.loads(line.removeprefix(nccl_trial.PREFIX))
    errors = [line for line in lines if "Error" in line]
    raise RuntimeError(errors[-1] if errors else f"the test ended with status {child.returncode}")
