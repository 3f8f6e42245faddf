"""The module that an emitted pipeline holds for one part.

A part reads the user's weights where they lie, so nothing is sent, and autograd adds up the shards' gradients.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxdp.runtime.blame import as_replica
from fxdp.runtime.modes import ProgramPart
from fxdp.runtime.profiling import profiled
from fxdp.runtime.shards import Shards, Split


class Part(ProgramPart):
    """Some operators of a stage, which run once for each shard.

    Args:
        body: The code for the first shard. It takes the weights, the owned buffers, its rows and its inputs.
        later_body: The code for the other shards, which updates no buffer.
        weights: Positions in the program's state, as ``owned`` is for the buffers.
    """

    def __init__(
        self,
        name: str,
        device: torch.device | None,
        body: fx.GraphModule,
        later_body: fx.GraphModule,
        weights: Sequence[int],
        owned: Sequence[int],
    ) -> None:
        super().__init__()
        self.name, self.device, self.body, self.later_body = name, device, body, later_body
        self._weights, self._owned = weights, owned

    def forward(self, split: Split, shard: int, state: Sequence[Tensor], *inputs: Any) -> Shards:
        body = self.later_body if shard else self.body
        weights, owned = ([state[position] for position in own] for own in (self._weights, self._owned))
        with profiled(self.name), as_replica(None, body):
            return body.forward(weights, *owned, split.sizes[shard], *inputs)

    def extra_repr(self) -> str:
        return str(self.device or "")
