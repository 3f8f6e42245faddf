"""Keeping on disk that the GPUs have passed a trial, so that the next run need not wait for it.

A pass counts only until the machine restarts, and only for the same cards, software and settings. No failure is saved.
"""

import hashlib
import json
import os
import platform
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

FOLDER_VARIABLE = "FXDP_CACHE_DIR"

_BOOT_ID = "/proc/sys/kernel/random/boot_id"  # the firmware's settings and the kernel change only with a restart
_FILES = ("/proc/driver/nvidia/version", "/etc/nccl.conf", "~/.nccl.conf")
_VARIABLES = ("CUDA_", "NCCL_", "PYTORCH_", "TORCH_NCCL_", "LD_")


class SavedTrial:
    """The file for one trial of these devices. It is not used where the cards or the boot cannot be identified."""

    def __init__(self, command: Sequence[str], devices: Sequence[torch.device]) -> None:
        self._path: Path | None = None
        with suppress(OSError, RuntimeError):
            if cards := _card_ids(devices):
                self._setup = _digest(_setup())
                self._path = _folder() / f"{_digest([*command, *cards])}.json"

    def load(self, passes: Callable[[Any], bool]) -> Any:
        """The saved answer. Raises ``LookupError`` if there is none that ``passes`` and still holds."""
        with suppress(OSError, ValueError, TypeError):
            if self._path and passes(answer := json.loads(self._path.read_bytes())[self._setup]):
                return answer
        raise LookupError

    def save(self, answer: Any) -> None:
        if self._path:
            with suppress(OSError):  # a reader takes a file that is half written for none
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_text(json.dumps({self._setup: answer}))


def forget_trials() -> None:
    """Remove all saved passes, so that the trials run again."""
    with suppress(OSError, RuntimeError):
        for path in _folder().glob("?" * 32 + ".json"):
            path.unlink(missing_ok=True)


def _folder() -> Path:
    if own := os.environ.get(FOLDER_VARIABLE):
        return Path(own, "trials")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fxdp", "trials")


def _card_ids(devices: Sequence[torch.device]) -> list[str] | None:
    if not all(device.type == "cuda" and device.index < torch.cuda.device_count() for device in devices):
        return None
    cards = map(torch.cuda.get_device_properties, devices)
    return [f"{card.uuid} {card.multi_processor_count}" for card in cards]


def _setup() -> list[Any]:
    """What a trial's outcome depends on besides the cards. NCCL fails in a container with little shared memory."""
    paths = (Path(name).expanduser() for name in _FILES)
    files = [path.read_bytes() for path in paths if path.exists()]
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    software = torch.__file__, str(torch.__version__), os.stat(__file__).st_mtime_ns  # when fxdp was installed
    machine = Path(_BOOT_ID).read_bytes(), platform.node(), shutil.disk_usage("/dev/shm").total
    return [machine, software, files, variables]


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
