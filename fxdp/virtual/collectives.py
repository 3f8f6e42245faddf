"""The transfers that stock ``nn.DataParallel`` takes from CUDA, so that it runs on virtual devices too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxdp.virtual.backend import CPU, resolve
from fxdp.virtual.errors import DeviceMismatchError


def broadcast(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    source = resolve(devices[0])
    for tensor in tensors:
        if tensor.device != source:
            raise DeviceMismatchError(
                f"All tensors must be on devices[0] ({source}), but one is on {tensor.device}; move it there first"
            )
    return [[tensor.to(resolve(device)) for tensor in tensors] for device in devices]


def scatter(
    tensor: Tensor, devices: Sequence[int], chunk_sizes: Sequence[int] | None, dim: int, streams: object
) -> list[Tensor]:
    chunks = tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    return [chunk.to(resolve(device)) for chunk, device in zip(chunks, devices, strict=False)]


def gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    device = CPU if destination == -1 else resolve(destination)
    return torch.cat([tensor.to(device) for tensor in tensors], dim)
