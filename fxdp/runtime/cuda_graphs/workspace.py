"""The streams that CUDA graphs are captured on, and cuBLAS's workspace for each, which must outlive them.

Capture only on a stream from `lend_stream`, and call `pin_workspace` on it before a capture that uses cuBLAS.
"""

import weakref
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F

POOLS: dict[torch.cuda.Stream, Any] = {}
_idle: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def lend_stream(device: torch.device, owner: Any) -> torch.cuda.Stream:
    """A stream for ``owner``, reused once that is gone, since each further stream costs a workspace for good."""
    # torch hands out each priority's streams in turn. One that the user had may have a workspace already.
    stream = _idle[device].pop() if _idle[device] else torch.cuda.Stream(device, priority=-1)
    weakref.finalize(owner, _idle[device].append, stream)
    return stream


def pin_workspace() -> None:
    """Have the current stream's workspace made in a pool that nothing else uses and that is never released.

    A CUDA graph bakes in its address, and ``torch.compile(mode="reduce-overhead")`` frees every workspace.
    """
    stream = torch.cuda.current_stream()
    if stream not in POOLS:
        POOLS[stream] = torch.cuda.MemPool()
    square = torch.ones(16, 16, device=stream.device, dtype=torch.float32)
    with torch.autocast("cuda", enabled=False), torch.cuda.use_mem_pool(POOLS[stream]):
        F.linear(square @ square, square, square[0])  # cuBLAS and cuBLASLt may each have their own
