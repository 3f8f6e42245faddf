"""Keeping cuBLAS's workspace alive for as long as a CUDA graph may write to it."""

from typing import Any

import torch
import torch.nn.functional as F

POOLS: dict[torch.cuda.Stream, Any] = {}  # torch has a few dozen streams per device, and hands them out in turn


def pin_workspace() -> None:
    """Have the current stream's workspace made in a pool that nothing else uses and that is never released.

    A graph bakes in its address, and ``torch.compile(mode="reduce-overhead")`` frees every workspace of the process.
    """
    stream = torch.cuda.current_stream()
    if torch.cuda.get_allocator_backend() != "native":  # which alone has such pools
        return
    if stream not in POOLS:
        POOLS[stream] = torch.cuda.MemPool()
    square = torch.ones(16, 16, device=stream.device, dtype=torch.float32)
    with torch.autocast("cuda", enabled=False), torch.cuda.use_mem_pool(POOLS[stream]):
        F.linear(square @ square, square, square[0])  # cuBLAS and cuBLASLt may each have their own
