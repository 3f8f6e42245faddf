"""The modules that an emitted program holds for one stage: the work of every replica between two exchanges.

The program calls `Broadcast`, then each `Replica` in order, and then ``join`` on the launch.
"""

import functools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, fx

from fxdp.runtime.blame import as_replica
from fxdp.runtime.launch.chunk import Use, compiling
from fxdp.runtime.launch.step import Launch, Stage, Step
from fxdp.runtime.modes import ProgramPart
from fxdp.runtime.profiling import profiled
from fxdp.runtime.shards import Shards, unpacking_first


class Broadcast(ProgramPart):
    """Starts a stage by sending its weights to the replicas."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, step: Step, state: Sequence[Tensor]) -> Launch:
        return Launch(self.stage, step, state)

    def extra_repr(self) -> str:
        return f"{len(self.stage.weights)} tensors"


class Replica(ProgramPart):
    """A stage's operators, pinned to one device.

    Its ``body`` takes the list of weights, the owned buffers, its number of rows and its inputs, in that order.
    """

    def __init__(self, index: int, device: torch.device, body: fx.GraphModule) -> None:
        super().__init__()
        self.index, self.device, self.body = index, device, body

    def forward(self, launch: Launch, *inputs: Any) -> Shards:
        body = functools.partial(self._call, launch.stage, launch.compilation, launch.split.sizes[self.index])
        with profiled(f"replica_{self.index}"), as_replica((self.index, self.device), self.body):
            return launch.run(self.index, body, inputs)

    def _call(
        self, stage: Stage, use: Use, rows: int, weights: Mapping[int, Shards], owned: Shards, inputs: Sequence
    ) -> Shards:
        with compiling(use) if stage.compiled else nullcontext():
            return self.body.forward(weights[self.index], *(owned or repeat(None, len(stage.owned))), rows, *inputs)

    def extra_repr(self) -> str:
        return str(self.device)


class JointBlock(ProgramPart):
    """The body of a checkpointed block that spans several stages, so that all devices recompute it together."""

    def __init__(self, body: fx.GraphModule) -> None:
        super().__init__()
        self.body = body

    def forward(self, step: Step, split: Any, *inputs: Any) -> list[Any]:
        results = list(self.body.forward(step, split.without_lazy_results(), *inputs))
        positions = [index for index, value in enumerate(results) if _is_shards(value)]
        shards = iter(unpacking_first(*(shard for index in positions for shard in results[index])))
        for index in positions:
            results[index] = [next(shards) for _ in results[index]]
        return results


def _is_shards(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and all(isinstance(part, Tensor) for part in value)
