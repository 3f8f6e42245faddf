"""The module that an emitted pipeline holds for one part, and the functions that its code calls.

A part reads the user's weights where they lie, so nothing is sent, and autograd adds up the shards' gradients.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from fxdp.devices.links import send
from fxdp.runtime.blame import as_replica
from fxdp.runtime.modes import ProgramPart
from fxdp.runtime.pipeline.products import for_all_shards
from fxdp.runtime.profiling import profiled
from fxdp.runtime.shards import Shards, Split

# The `JointStream` that is warming up or capturing the parts, if any is.
capturing_stream: ContextVar[Any] = ContextVar("capturing_stream", default=None)


def transfer(value: Tensor, device: torch.device, dtype: torch.dtype, is_amid_work: bool = True) -> Tensor:
    """``value.to(device, dtype)``, also between GPUs whose direct copies are broken, and within a CUDA graph."""
    if (stream := capturing_stream.get()) is None:
        return send(value, device, dtype=dtype)
    sent = stream.send_between_phases(value, device, dtype=dtype)
    if is_amid_work:
        stream.separate()
    return sent


def fetch(state: Sequence[Tensor], positions: Sequence[int], casts: Sequence[torch.dtype | None]) -> list[Tensor]:
    """A part's weights for all shards. Those that autocast would cast are cast now, or each shard would save a copy."""
    casts = casts if torch.is_grad_enabled() else [None] * len(casts)
    pairs = zip(positions, casts, strict=True)
    return [for_all_shards(state[at] if dtype is None else state[at].to(dtype)) for at, dtype in pairs]


class Part(ProgramPart):
    """Some operators of a stage, which run once for each shard.

    Args:
        body: The code for the first shard. It takes the weights, the owned buffers, its rows and its inputs.
        later_body: The code for the other shards, which updates no buffer.
        draws: Whether it draws random numbers.
        is_transfer: It brings over what the next part needs.
    """

    def __init__(
        self,
        name: str,
        device: torch.device | None,
        body: fx.GraphModule,
        later_body: fx.GraphModule,
        draws: bool,
        is_transfer: bool,
    ) -> None:
        super().__init__()
        self.name, self.device, self.body, self.later_body, self._draws = name, device, body, later_body, draws
        self._is_transfer = is_transfer

    def forward(self, split: Split, shard: int, weights: Shards, owned: Shards, *inputs: Any) -> Shards:
        body, stream = self.later_body if shard else self.body, capturing_stream.get()
        if stream and not self._is_transfer:
            stream.separate()
        drawing = stream.drawing(self.device) if stream and self._draws else nullcontext()
        with profiled(self.name), as_replica(None, body), drawing:
            return body.forward(weights, *owned, split.sizes[shard], *inputs)

    def extra_repr(self) -> str:
        return str(self.device or "")
