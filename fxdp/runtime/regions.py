"""The parts of a program that span several stages: regions for CUDA graphs, and checkpointed blocks."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from fxdp.runtime.modes import ProgramPart
from fxdp.runtime.shards import unpacking_first
from fxdp.runtime.stage import Stage


class Region(ProgramPart):
    """Stages and the exchanges between them. Its body takes the step, the split, the state and its other inputs.

    Attributes:
        stage: Describes it as one stage, whose ``weights`` are those of all its stages.
        local: Positions in the state of the tensors that only the first device's own work reads.
        copied: For each result, whether it needs memory of its own, rather than being gathered at once.
    """

    def __init__(self, body: fx.GraphModule, stage: Stage, local: tuple[int, ...], copied: tuple[bool, ...]) -> None:
        super().__init__()
        self.body, self.stage, self.local, self.copied = body, stage, local, copied

    def forward(self, step: Any, split: Any, state: Sequence[Tensor], *inputs: Any) -> Sequence[Any]:
        return step.run_region(self, state, inputs)


class JointBlock(ProgramPart):
    """The body of a checkpointed block that all devices run together."""

    def __init__(self, body: fx.GraphModule) -> None:
        super().__init__()
        self.body = body

    def forward(self, *inputs: Any) -> list[Any]:
        results = list(self.body.forward(*inputs))
        positions = [index for index, value in enumerate(results) if _is_shards(value)]
        shards = iter(unpacking_first(*(shard for index in positions for shard in results[index])))
        for index in positions:
            results[index] = [next(shards) for _ in results[index]]
        return results


def _is_shards(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and all(isinstance(part, Tensor) for part in value)
