"""Whether a copy from one device to another arrives intact.

Some machines offer peer access between GPUs, yet deliver zeros or stale memory and report no error. An IOMMU or PCIe
access control is the usual cause.
"""

import torch
from torch import Tensor

from fxdp.devices.naming import CPU

_WORD_BYTES = 4


def copy_fault(source: torch.device, target: torch.device, size: int = 2**20) -> str | None:
    """What went wrong in a copy of ``size`` bytes from ``source`` to ``target``, or ``None`` if it arrived intact.

    It waits for the current stream of both devices, and draws no random numbers.
    """
    words = max(size // _WORD_BYTES, 1)
    pattern = torch.arange(1, words + 1, dtype=torch.int32, device=CPU) ^ 0x5A5A5A5A
    # The target starts as the complement, so a copy that does nothing cannot pass on memory left by an earlier probe.
    sent, received = pattern.to(source, copy=True), pattern.bitwise_not().to(target, copy=True)
    _send(sent, received)
    wrong = int((received.to(CPU) != pattern).sum())  # on the host, as a second peer copy could hide the fault
    return f"{wrong:,} of {words:,} words copied from {source} to {target} arrived changed" if wrong else None


def _send(sent: Tensor, received: Tensor) -> None:
    received.copy_(sent)
