"""Telling from its contents whether a buffer has changed. No flag on the host sees every write."""

import functools

import torch
from torch import Tensor

_ROW_WORDS = 64
_CHUNK_ROWS = 2**16  # 16 MiB at a time, which bounds the temporaries


@functools.cache
def _factors(device: torch.device) -> tuple[Tensor, Tensor]:
    """An odd random 64-bit number for each column, and one for each row. The user's generators are untouched."""
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        numbers = torch.empty(_ROW_WORDS + _CHUNK_ROWS, dtype=torch.int64, device="cpu")
        numbers = numbers.random_(-(2**63), None, generator=generator).bitwise_or_(1).to(device)
    return numbers[:_ROW_WORDS], numbers[_ROW_WORDS:]


def fingerprint(flat: Tensor) -> Tensor:
    """A 64-bit hash of each 16 MiB of ``flat``, whose size is a multiple of 256 bytes. The host does not wait for it.

    Each 32-bit word is multiplied by the factors of its place, and the sum wraps around. A change of one word always
    shows. Any other, such as a swap of two rows, is missed with a chance of about 2^-32 at worst.
    """
    by_column, by_row = _factors(flat.device)
    chunks = flat.view(torch.int32).view(-1, _ROW_WORDS).split(_CHUNK_ROWS)
    return torch.stack([((chunk * by_column).sum(1) * by_row[: len(chunk)]).sum() for chunk in chunks])
