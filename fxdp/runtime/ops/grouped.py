"""The product of rows with their group's matrix, as a mixture of experts takes it, without waiting for the device.

The rows must be sorted by group. Each row names its own group, so the rows can be cut anywhere.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxdp import _torch

_OPERATORS = ("aten._grouped_mm", "transformers.grouped_mm_fallback")
_NATIVE_CAPABILITIES = (9, 10)  # NVIDIA's Hopper and Blackwell


def groups_of_rows(offsets: Tensor, rows: int) -> Tensor:
    """Each row's group, from where the groups end. Rows after the last end get the number of groups."""
    return torch.searchsorted(offsets, torch.arange(rows, dtype=offsets.dtype, device=offsets.device), right=True)


def grouped_product(x: Tensor, matrices: Tensor, groups: Tensor) -> Tensor:
    """``x[i] @ matrices[groups[i]]`` for each row. The ``groups`` are in ascending order."""
    with _torch.without_autocast():
        if _torch.needs_stand_in(x):  # the shape, the dependencies and the multiply-adds
            return x @ matrices[0] + groups[:, None].to(x.dtype)
        starts = torch.searchsorted(groups.contiguous(), torch.arange(len(matrices) + 1, device=x.device))
        if _has_native_kernel(x):
            return F.grouped_mm(x, matrices, offs=starts[1:].int())
        return _InTiles.apply(x, matrices, _Tiles.of(groups, starts))


def is_grouped_mm(function: Any) -> bool:
    return function is F.grouped_mm or function is _torch.grouped_mm or str(function).startswith(_OPERATORS)


@contextmanager
def grouped_products_without_waiting() -> Iterator[None]:
    """Have `grouped_product` replace each ``grouped_mm`` that would read its offsets on the host."""
    with _torch.with_torch_function(), _Replacing():  # a program runs with the modes switched off
        yield


class _Replacing(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (len(args) == 3 or "offs" in kwargs) and isinstance(args[0], Tensor) and is_grouped_mm(func):
            x, *others = (value for value in (*args, *kwargs.values()) if value is not None)
            is_usual = x.dim() == 2 and [getattr(value, "ndim", None) for value in others] == [3, 1]
            if is_usual and not (_has_native_kernel(x) or _torch.is_fake(x)):
                return grouped_product(x, others[0], groups_of_rows(others[1], len(x)))
        return func(*args, **kwargs)


def _has_native_kernel(x: Tensor) -> bool:
    """Whether ``grouped_mm`` is one kernel for ``x``. Otherwise it reads the offsets on the host, and loops."""
    is_nvidia = x.is_cuda and torch.version.hip is None  # ROCm gives AMD's cards a capability of 9 too
    is_half = x.dtype == torch.bfloat16
    return is_nvidia and is_half and torch.cuda.get_device_capability(x.device)[0] in _NATIVE_CAPABILITIES


class _Tiles(NamedTuple):
    """The rows in tiles of equal height, each of one group. Their number does not depend on the data.

    Attributes:
        owners: Each tile's group.
        into: Each row's place among the tiles' rows. One without a group goes after them all.
        out_of: The same, but one without a group gets the last place, which is always empty.
    """

    height: int
    owners: Tensor
    into: Tensor
    out_of: Tensor

    @classmethod
    def of(cls, groups: Tensor, starts: Tensor) -> "_Tiles":
        rows, count = len(groups), len(starts) - 1
        height = max(1, rows // (2 * count))  # so the padding adds at most half
        tiles = rows // height + count
        firsts = F.pad(((starts.diff() + height - 1) // height).cumsum(0), (1, 0))
        owners = torch.searchsorted(firsts[1:], torch.arange(tiles, device=groups.device), right=True)
        places = (firsts * height - starts)[groups] + torch.arange(rows, device=groups.device)
        into = places.masked_fill(groups == count, tiles * height)
        return cls(height, owners.clamp(max=count - 1), into, into.clamp(max=tiles * height - 1))

    def pad(self, x: Tensor) -> Tensor:
        padded = x.new_zeros(len(self.owners) * self.height + 1, x.shape[1]).index_copy_(0, self.into, x)
        return padded[:-1].view(len(self.owners), self.height, x.shape[1])

    def multiply(self, padded: Tensor, matrices: Tensor) -> Tensor:
        own = (
            matrices.index_select(0, self.owners)
            if matrices.stride(2) == 1
            else matrices.mT.index_select(0, self.owners).mT
        )
        return torch.bmm(padded, own).flatten(0, 1).index_select(0, self.out_of)


class _InTiles(torch.autograd.Function):
    """Saves neither the padded rows nor each tile's matrix, which are larger than what they are made of."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, tiles: _Tiles) -> Tensor:
        ctx.save_for_backward(x, matrices, *tiles[1:])
        ctx.height = tiles.height
        return tiles.multiply(tiles.pad(x), matrices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, matrices, *places = ctx.saved_tensors
        tiles, of_matrices = _Tiles(ctx.height, *places), None
        with _torch.without_autocast():
            padded = tiles.pad(grad)
            if ctx.needs_input_grad[1]:
                is_transposed = matrices.stride(2) != 1  # the gradient takes the weight's layout
                left, right = (padded, tiles.pad(x)) if is_transposed else (tiles.pad(x), padded)
                total = grad.new_zeros(len(matrices), left.shape[2], right.shape[2])
                total.index_add_(0, tiles.owners, torch.bmm(left.mT, right))
                of_matrices = total.mT if is_transposed else total
            return tiles.multiply(padded, matrices.mT) if ctx.needs_input_grad[0] else None, of_matrices, None
