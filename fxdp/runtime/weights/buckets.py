"""Buckets: several tensors in one flat buffer, which travels in one copy."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_ALIGNMENT = 256  # bytes; cuBLAS and cuDNN pick slower kernels for unaligned operands


def is_plain(tensor: Tensor) -> bool:
    """Whether ``tensor`` is nothing but strided memory, and so can share a flat buffer."""
    ordinary = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
    return ordinary and type(tensor) in (Tensor, nn.Parameter)


class Bucket:
    """Where some tensors of one type lie in a flat buffer. Each keeps its memory format.

    Attributes:
        cast: The type in which they and their gradients travel, if not their own.
    """

    def __init__(self, first: Tensor, cast: torch.dtype | None) -> None:
        self.cast = cast
        self.dtype, self.device, self.trainable = first.dtype, first.device, first.requires_grad
        self.members: list[int] = []
        self.length = 0
        self._geometry: list[tuple[torch.Size, tuple[int, ...], int]] = []

    def add(self, index: int, tensor: Tensor) -> None:
        strides = tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        self.members.append(index)
        self._geometry.append((tensor.shape, strides, self.length))
        self.length += tensor.numel() + -tensor.numel() % (_ALIGNMENT // self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    def allocate(self, device: torch.device, in_own_type: bool = False) -> Tensor:
        return torch.empty(self.length, dtype=self.dtype if in_own_type else self.cast or self.dtype, device=device)

    def pieces(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Flat aliases of dense ``tensors``, with padding between them, that ``torch.cat`` packs in one call."""
        pieces, ends = [], [*(offset for _, _, offset in self._geometry[1:]), self.length]
        padding = torch.zeros(_ALIGNMENT, dtype=self.dtype, device=self.device)
        for index, (_, _, offset), end in zip(self.members, self._geometry, ends, strict=True):
            tensor = tensors[index]
            pieces += [tensor.as_strided((tensor.numel(),), (1,)), padding[: end - offset - tensor.numel()]]
        return [piece for piece in pieces if piece.numel()] or pieces

    def views(self, flat: Tensor) -> list[Tensor]:
        return [flat.as_strided(*geometry) for geometry in self._geometry]


def plan_buckets(
    tensors: Sequence[Tensor],
    limit: int,
    vectors_apart: bool = False,
    casts: Sequence[torch.dtype | None] = (),
    first_position: int = 0,
) -> list[Bucket]:
    """Buckets of about ``limit`` bytes for the plain ones among ``tensors``, in their order."""
    buckets: list[Bucket] = []
    filling: dict[tuple, Bucket] = {}
    for index, tensor in enumerate(tensors):
        if is_plain(tensor):
            cast = casts[index] if casts else None
            kind = tensor.dtype, tensor.device, tensor.requires_grad, cast, vectors_apart and tensor.dim() < 2
            if kind not in filling or filling[kind].nbytes >= limit:
                filling[kind] = Bucket(tensor, cast)
                buckets.append(filling[kind])
            filling[kind].add(first_position + index, tensor)
    return buckets
