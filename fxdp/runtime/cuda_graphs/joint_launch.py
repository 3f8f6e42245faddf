"""Running a program's regions by replay: one forward and one backward CUDA graph each, for all devices."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from fxdp import _torch
from fxdp.devices.randomness import seeded
from fxdp.runtime.cuda_graphs.intermediates import Cut, CutRun, Intermediate, hand_over
from fxdp.runtime.cuda_graphs.launch import ReplayLaunch, ReplayStep
from fxdp.runtime.cuda_graphs.recording import RecordedStage
from fxdp.runtime.cuda_graphs.segment import Segment, WeightGroup
from fxdp.runtime.data_edits import follow_edits
from fxdp.runtime.lazy.tensor import plain
from fxdp.runtime.regions import Region
from fxdp.runtime.shards import Shards, Split
from fxdp.runtime.stage import Launch, Stage, Step


class JointStep(ReplayStep):
    """A call that replays its regions. Whatever lies outside them runs as ordinary operators."""

    def launch(self, stage: Stage, state: Sequence[Tensor]) -> Launch:
        return Step.launch(self, stage, state)

    def run_region(self, region: Region, state: Sequence[Tensor], inputs: Sequence[Any]) -> Sequence[Any]:
        if self.is_capturing:
            self.attempt(lambda: self._begin_region(region, state))
        if self.recording.failure is None and (results := JointLaunch(region, self, state).replay(inputs)) is not None:
            return results
        return region.body.forward(self, self.split, state, *inputs)

    def hand_over(self, shards: Shards, **options: Any) -> tuple[Shards, Tensor]:
        """The shards that a region goes on with, and the user's tensor. Here the first are cut from the second."""
        whole = self.split.gather(shards, **options, returns=True)
        return self.split.scatter(whole, options["dim"], options.get("outer", 1)), whole

    def _begin_region(self, region: Region, state: Sequence[Tensor]) -> None:
        shared, local = ([state[position] for position in own] for own in (region.stage.weights, region.local))
        store = self.pool.store(region.stage, shared, len(self.split.devices), region.stage.casts)
        self.stages.append(RecordedStage(store, local=self.pool.store(region.stage, local, 1)))


class JointLaunch(ReplayLaunch):
    """One run of a region. Its ``weights`` are those of its stages, then those of the first device's own work.

    Attributes:
        cut_runs: The second runs of the backwards that are under way, by their numbers.
        checked_in: The backward that last looked whether it needs one.
    """

    def __init__(self, region: Region, step: JointStep, state: Sequence[Tensor]) -> None:
        super().__init__(region.stage, step, state)
        self.weights += [state[position] for position in region.local]
        self._region, self._state_size = region, len(state)
        self._stream = step.pool.joint_stream(len(self.split.devices))
        self._seeds = dict(zip(self.split.devices, self.seeds, strict=True)) if region.stage.draws else None
        self._layout: Any = None
        self.cut_runs = weakref.WeakValueDictionary[int, CutRun]()
        self.checked_in: int | None = None

    def replay(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        """The region's results; ``None`` if it could not be captured, in which case nothing has run."""
        recorded, (leaves, self._layout) = self._recorded, _torch.tree_flatten(inputs)
        leaves = list(map(plain, leaves))
        recorded.store.send_weights(recorded.store.stored.outdated())
        if self._step.is_capturing and not self._step.attempt(lambda: self._capture_region(leaves)):
            return None
        self._bodies[0], segment = self._region.body.forward, recorded.segments[0]
        self._inputs[0] = segment.forward(leaves, self._seeds)
        outputs = [shards[0] for shards in self.join(segment.outputs)]
        wholes = iter(hand_over(self, outputs, recorded.intermediates) if recorded.intermediates else ())
        tensors, (constants, layout) = iter(outputs), recorded.results
        results = _torch.tree_unflatten([next(tensors) if value is Tensor else value for value in constants], layout)
        for position, value in enumerate(results := list(results)):
            if isinstance(value, Intermediate):
                results[position] = next(wholes)
            elif self._region.copied[position]:
                results[position] = _torch.tree_map_only(Tensor, _own_copy, value)
        return results

    def _capture_region(self, leaves: list[Any]) -> None:
        recorded, count = self._recorded, len(self.stage.weights)
        assert recorded.local is not None
        recorded.store.close()  # the warm-up reads the weights, and waits for none
        trainable = [weight.requires_grad for weight in self.weights]
        first, *others = (WeightGroup.of(recorded.store, index, trainable[:count]) for index in self._step.streams)
        split = dataclasses.replace(self.split, send=self._stream.send)
        segment = Segment(self._stream, leaves, [False] * len(leaves), self.owned)

        def body(groups: Sequence[Shards], owned: Shards, values: Sequence[Any]) -> Shards:
            segment.keep_buffers(owned)
            return self._run_body(split, [groups[0], *groups[2:]], groups[1], owned, values)

        segment.capture_forward(
            body,
            [first, WeightGroup.of(recorded.local, 0, trainable[count:]), *others],
            self._step.recording.is_rehearsed,
        )
        recorded.segments[0] = segment

    def _run_body(
        self, split: Split, copies: Sequence[Shards], local: Shards, owned: Shards, leaves: Any, cut: Cut | None = None
    ) -> Shards:
        """The tensors among the body's results. ``copies`` has each replica's weights."""
        state: list[Any] = [None] * self._state_size
        for position, tensor in zip((*self._region.local, *self.stage.owned), (*local, *owned), strict=True):
            state[position] = tensor
        split = dataclasses.replace(split, spreader=None, origins={})  # a CUDA graph cannot put off a gather
        step = _StepInRegion(split, self.stage.weights, copies, cut)
        results = self._region.body.forward(step, split, state, *_torch.tree_unflatten(list(leaves), self._layout))
        values, layout = _torch.tree_flatten(results)
        self._recorded.results = [Tensor if isinstance(value, Tensor) else value for value in values], layout
        count = itertools.count()
        numbered = _torch.tree_map_only(Tensor, lambda _: next(count), results)
        self._recorded.intermediates = [value for value in numbered if isinstance(value, Intermediate)]
        return [value for value in values if isinstance(value, Tensor)]

    def _sum_gradients(self, segments: dict[int, Segment]) -> dict[int, Tensor]:
        recorded, count, grads = self._recorded, len(self.stage.weights), segments[0].weight_grads
        assert recorded.local is not None
        totals = recorded.store.sum_gradients(list(self._step.streams), {i: g for i, g in grads.items() if i < count})
        local = recorded.local.sum_gradients([0], {i - count: g for i, g in grads.items() if i >= count})
        return totals | {count + position: total for position, total in local.items()}

    def rerun_with(self, inputs: Sequence[Any], cut: Cut) -> tuple[list[Any], list[Tensor]]:
        """Run it again with a cut at each intermediate result. Later calls end their regions there."""
        self._step.recording.plan.is_watched, self._step.recording.stages = True, []
        return self._recompute(inputs, functools.partial(self._rerun, cut=cut))

    def _rerun(self, weights: list[Tensor], inputs: Sequence[Any], cut: Cut | None = None) -> list[Tensor]:
        count, devices = len(self.stage.weights), self.split.devices
        copies = self.copy_weights(weights[:count], range(len(devices)))
        with ExitStack() as stack:
            stack.enter_context(dataclasses.replace(self.autocast, cached=False).on(devices[0]))
            for device, seed in (self._seeds or {}).items():
                stack.enter_context(seeded(device, seed))
            scratch = [buffer.clone() for buffer in self._recorded.segments[0].earlier_buffers]
            return list(self._run_body(self.split, list(copies.values()), weights[count:], scratch, inputs, cut))


def _own_copy(static: Tensor) -> Tensor:
    follow_edits(copy := static.clone(), [static])
    return copy


class _StepInRegion(Step):
    """A step inside a region, whose stages find their weights in place and their generators seeded."""

    def __init__(self, split: Split, positions: Sequence[int], copies: Sequence[Shards], cut: Cut | None) -> None:
        super().__init__(split, None, repeats=True)
        self._numbers, self._copies = {position: number for number, position in enumerate(positions)}, copies
        self._cut, self._handed_over = cut, itertools.count()

    def hand_over(self, shards: Shards, **options: Any) -> tuple[Shards, Intermediate]:
        return self._cut(next(self._handed_over), shards) if self._cut else shards, Intermediate(shards, options)

    def launch(self, stage: Stage, state: Sequence[Tensor]) -> Launch:
        launch = Launch(dataclasses.replace(stage, draws=False), self, state)
        numbers = [self._numbers[position] for position in stage.weights]
        launch.use_weights({index: _Selection(own, numbers) for index, own in enumerate(self._copies)})
        return launch


class _Selection(Sequence):
    """Some of a replica's weights, each fetched only when asked for, as that is where a CUDA graph waits for it."""

    def __init__(self, weights: Shards, numbers: Sequence[int]) -> None:
        self._weights, self._numbers = weights, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, position: Any) -> Any:
        return self._weights[self._numbers[position]]
