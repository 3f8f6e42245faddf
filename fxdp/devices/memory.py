"""How much memory a device has left."""

import math

import torch


def free_bytes(device: torch.device) -> float:
    """The bytes that this process can still allocate on ``device``. Only CUDA devices are taken to have a limit."""
    if device.type != "cuda":
        return math.inf
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def transient_bytes(device: torch.device) -> int:
    """How far the memory in use on ``device`` has been above its present level."""
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
