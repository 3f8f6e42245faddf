"""Regions: several stages and the exchanges between them, which one CUDA graph across all devices holds.

A region is launched as a stage with a single part. Within that part, its stages find their weights in place.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx

from fxdp import _torch
from fxdp.devices import links
from fxdp.runtime.copies.record import own_copy
from fxdp.runtime.cuda_graphs.intermediates import Intercept, Intermediate, hand_over
from fxdp.runtime.cuda_graphs.joint_stream import JointStream
from fxdp.runtime.cuda_graphs.recording import RecordedStage
from fxdp.runtime.history import aliased
from fxdp.runtime.launch.step import Launch, Stage, Step
from fxdp.runtime.lazy.tensor import plain
from fxdp.runtime.modes import ProgramPart
from fxdp.runtime.profiling import profiled
from fxdp.runtime.shards import Shards, Split


class Region(ProgramPart):
    """A region in an emitted program. Its body takes the step, the split, the state and its other inputs.

    Attributes:
        stage: Describes it as one stage, whose ``weights`` are those of all its stages.
        copied: For each result, whether it needs memory of its own, rather than being gathered at once.
    """

    def __init__(self, body: fx.GraphModule, stage: Stage, copied: tuple[bool, ...]) -> None:
        super().__init__()
        self.body, self.stage, self.copied = body, stage, copied

    def forward(self, step: Step, split: Split, state: Sequence[Tensor], *inputs: Any) -> Sequence[Any]:
        launch, (leaves, layout) = Launch(self.stage, step, state), _torch.tree_flatten(inputs)
        replay: Any = launch.backend
        body = replay and functools.partial(self._run, replay.recorded, split, len(state), layout)
        with profiled("all_replicas"):
            static = replay and replay.run(launch, 0, body, list(map(plain, leaves)))
        if static is None:  # the capture has failed, and nothing has run
            return self.body.forward(step, split, state, *inputs)
        outputs, recorded = [shards[0] for shards in launch.join(static)], replay.recorded
        wholes = iter(hand_over(replay, split, outputs) if recorded.intermediates else ())
        tensors, (constants, layout) = iter(outputs), recorded.results
        results = _torch.tree_unflatten([next(tensors) if value is Tensor else value for value in constants], layout)
        for position, value in enumerate(results := list(results)):
            if isinstance(value, Intermediate):
                results[position] = next(wholes)
            elif self.copied[position]:
                results[position] = _torch.tree_map_only(Tensor, own_copy, value)
        return results

    def _run(
        self,
        recorded: RecordedStage,
        split: Split,
        state_size: int,
        layout: Any,
        weights: Mapping[int, Shards],
        owned: Shards,
        leaves: Sequence[Any],
        stream: JointStream | None = None,
        intercept: Intercept | None = None,
    ) -> Shards:
        """Run the body. Returns the tensors among its results, and notes in ``recorded`` how they were arranged.

        ``stream`` is the one that captures this run, if any does.
        """
        stage, state = self.stage, self.stage.state_of(state_size, weights[0], owned)
        send = stream.send if stream else links.send
        split = dataclasses.replace(split.without_lazy_results(), send=send)  # a CUDA graph cannot put off a gather
        step = _StepInRegion(split, stage.weights, weights, intercept, stream)
        aliases = list(map(aliased, leaves))
        results = self.body.forward(step, split, state, *_torch.tree_unflatten(aliases, layout))
        values, layout = _torch.tree_flatten(results)
        recorded.results = [Tensor if isinstance(value, Tensor) else value for value in values], layout
        count = itertools.count()
        numbered = _torch.tree_map_only(Tensor, lambda _: next(count), results)
        recorded.intermediates = [value for value in numbered if isinstance(value, Intermediate)]
        return [value for value in values if isinstance(value, Tensor)]


class _StepInRegion(Step):
    """The step of a region's own stages, which find their weights in place and their generators seeded."""

    def __init__(
        self,
        split: Split,
        positions: Sequence[int],
        weights: Mapping[int, Shards],
        intercept: Intercept | None,
        stream: JointStream | None,
    ) -> None:
        super().__init__(split, None, repeats=True)
        self._numbers, self._weights = {position: number for number, position in enumerate(positions)}, weights
        self._intercept, self._handed_over, self._stream = intercept, itertools.count(), stream

    def seeds(self, stage: Stage) -> Sequence[None]:
        return [None] * len(self.split.devices)

    def drawing(self, device: torch.device, seed: int | None) -> AbstractContextManager:
        return self._stream.drawing(device) if self._stream else nullcontext()

    def send_weights(self, stage: Stage, weights: Shards, replicas: Sequence[int]) -> dict[int, Shards]:
        numbers = [self._numbers[position] for position in stage.weights]
        return {index: _Selection(self._weights[index], numbers) for index in replicas}

    def hand_over(self, shards: Shards, **options: Any) -> tuple[Shards, Intermediate]:
        further = self._intercept(next(self._handed_over), shards) if self._intercept else shards
        return further, Intermediate(shards, options)


class _Selection(Sequence):
    """Some of a replica's weights. Each is fetched only when asked for, as that is where a CUDA graph waits for it."""

    def __init__(self, weights: Shards, numbers: Sequence[int]) -> None:
        self._weights, self._numbers = weights, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, position: Any) -> Any:
        return self._weights[self._numbers[position]]
