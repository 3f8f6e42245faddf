"""torch's ``flex_attention``. A trace follows it down to its operator, which a pass of the same name then declares."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention, noop_mask

from fxdp import _torch
from fxdp.declared.registry import declare, replace

_MAKE_DEFAULT_MASK, _LARGEST_BLOCK = _torch.default_block_mask()


def _default_mask(query: Tensor, key: Tensor) -> BlockMask:
    """One block that holds everything. torch makes it with ``vmap``, which would end the capture."""
    counts = torch.ones(1, 1, 1, dtype=torch.int32, device=query.device)
    indices = torch.zeros(1, 1, 1, 1, dtype=torch.int32, device=query.device)
    return BlockMask(
        (1, 1),
        counts,
        indices,
        None,
        None,
        counts.clone(),
        indices.clone(),
        None,
        None,
        (_LARGEST_BLOCK,) * 2,
        noop_mask,
    )


replace(_MAKE_DEFAULT_MASK, _default_mask)
declare(flex_attention, {"query": 0, "key": 0, "value": 0}, is_traced=True)
