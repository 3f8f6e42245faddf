"""Refuses inputs that would exhaust the machine's memory, before they do."""

import contextlib
import math
import os
from pathlib import Path

from fxdp.cli.errors import UsageError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> float:
    """Bytes that this process can have at most; infinite where the system does not tell."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_room(size: float, culprit: str) -> None:
    if size > (room := host_memory()):
        raise UsageError(
            f"{culprit} would need {size / 1e9:,.1f} GB of memory or more, and this machine has {room / 1e9:,.1f} GB.\n"
            "Use a smaller shape: two rows per device are enough."
        )
