"""Running a program's stages by replay, and tying the results into autograd."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.streams import CallerStreams
from fxdp.runtime.cuda_graphs.recording import GraphPool, RecordedStage, Recording
from fxdp.runtime.cuda_graphs.segment import Segment, WeightGroup, capturable, differentiate, is_differentiable
from fxdp.runtime.data_edits import current_edits, follow_edits, is_in_opened_model, not_following_edits
from fxdp.runtime.modes import save_values, saved_values
from fxdp.runtime.shards import Shards, Split
from fxdp.runtime.stage import Launch, Stage, Step
from fxdp.runtime.unreached import spare_hooks

Grads = Sequence[Tensor | None]


def describe_failure(error: BaseException) -> str:
    return type(error).__name__ + ": " + str(error).partition("\n")[0]


class ReplayStep(Step):
    """A call that replays a recording of its first stages, capturing it on the way if it is new.

    Attributes:
        backward_floor: Backward CUDA graphs reuse the memory of their own and later stages. Stages from this one
            on have lost their activations.
    """

    def __init__(
        self, split: Split, pool: GraphPool, recording: Recording, after_capture: Callable[[Recording], None]
    ) -> None:
        super().__init__(split, pool.weights, repeats=True)
        self.pool, self.recording, self._after_capture = pool, recording, after_capture
        self.streams = {index: stream for index, stream in pool.streams.items() if index < len(split.devices)}
        self.is_capturing = not recording.stages
        self.stages = [] if self.is_capturing else recording.stages
        if self.is_capturing:
            is_new_to_a_stream = pool.rehearsed.get(recording.plan, 0) < len(split.devices)
            recording.is_rehearsed = recording.plan.rehearses or is_new_to_a_stream
        self.backward_floor = math.inf
        for stream in self.streams.values():
            stream.claim()

    def launch(self, stage: Stage, state: Sequence[Tensor]) -> Launch:
        if stage.index >= self.recording.plan.stages:
            launch = _UncapturedLaunch(stage, self, state)
            launch.send_weights(range(len(self.split.devices)))
            return launch
        if self.is_capturing:
            self.attempt(lambda: self._begin_stage(stage, [state[position] for position in stage.weights]))
        if self.recording.failure:
            return super().launch(stage, state)
        return ReplayLaunch(stage, self, state)

    def _begin_stage(self, stage: Stage, weights: list[Tensor]) -> None:
        self.stages.append(RecordedStage(self.pool.store(stage, weights, len(self.split.devices), stage.casts)))

    def finish(self) -> None:
        if self.is_capturing and self.attempt(self._capture_backward):
            self.recording.stages = self.stages
            plan, rehearsed = self.recording.plan, self.pool.rehearsed
            rehearsed[plan] = max(rehearsed.get(plan, 0), len(self.split.devices))
            self._after_capture(self.recording)

    def _capture_backward(self) -> None:
        reached = self.recording.plan.reached | self.recording.reached
        for number, stage in reversed(list(enumerate(self.stages))):
            for segment in stage.segments.values():
                if any(segment.differentiable):
                    known = reached.get((number, len(segment.outputs)))
                    segment.capture_backward(known or stage.usually_reached(segment))
        for stage in self.stages:
            for segment in stage.segments.values():
                segment.lend_memory()

    def attempt(self, capture: Callable[[], None]) -> bool:
        """Run ``capture`` and say whether all have succeeded. A failed one computes nothing, so the call goes on."""
        if self.recording.failure is None:
            try:
                with capturable(), not_following_edits():
                    capture()
            except Exception as error:
                self.recording.failure = describe_failure(error)
                self._after_capture(self.recording)
        return self.recording.failure is None


class _UncapturedLaunch(Launch):
    """One run of a stage that cannot be captured. It may save its inputs for backward, so it gets no static memory."""

    def run(self, index: int, body: Callable, inputs: Sequence[Any]) -> Shards:
        own = [
            value.clone() if is_carried else value for value, is_carried in zip(inputs, self.stage.carried, strict=True)
        ]
        return super().run(index, body, own)


class ReplayLaunch(Launch):
    """One run of a stage, in which the CUDA replicas replay CUDA graphs and any others run as usual."""

    cut_runs: Mapping[int, Any] = {}  # only a region has any

    def __init__(self, stage: Stage, step: ReplayStep, state: Sequence[Tensor]) -> None:
        super().__init__(stage, step, state)
        self._step, self._recorded = step, step.stages[stage.index]
        self._bodies: dict[int, Callable] = {}
        self._inputs: dict[int, Sequence[Any]] = {}
        self._given: dict[int, Sequence[Any]] = {}
        self._versions: list[int] = []
        self._has_sent = False
        self.send_weights([index for index in range(len(self.split.devices)) if index not in step.streams])

    def run(self, index: int, body: Callable, inputs: Sequence[Any]) -> Shards:
        if index not in self._step.streams:
            return super().run(index, body, inputs)
        if index and not self._has_sent:  # by now the first replica is at work
            self._has_sent = True
            store = self._recorded.store
            store.send_weights(store.stored.outdated(waits=self._step.is_capturing))
        if self._step.is_capturing and not self._step.attempt(lambda: self._capture(index, body, inputs)):
            self._recorded.store.close()  # the copies may still be arriving on the side streams
            self.send_weights([index])
            return super().run(index, body, inputs)
        segment = self._recorded.segments[index]
        self._bodies[index], self._inputs[index] = body, segment.forward(inputs, self.seeds[index])
        self._given[index] = inputs
        return segment.outputs

    def _capture(self, index: int, body: Callable, inputs: Sequence[Any]) -> None:
        store = self._recorded.store
        if index:
            store.close()  # the warm-up reads the weights, and waits for none
        segment = Segment(self._step.streams[index], inputs, self.stage.carried, self.buffers(index))
        segment.capture_forward(
            lambda groups, owned, values: body(*self.arguments(index, groups[0], owned, values)),
            [WeightGroup.of(store, index, [weight.requires_grad for weight in self.weights])],
            self._step.recording.is_rehearsed,
        )
        self._recorded.segments[index] = segment

    def join(self, *results: Shards) -> list[Shards]:
        segments, store = self.segments(), self._recorded.store
        changed = store.stored.found_changed()  # the host waits here, with every replica's work queued
        self._wait_for(segments)
        if changed:
            store.send_weights(changed)
            for index in filter(None, segments):
                segments[index].forward(self._given[index], self.seeds[index])
            self._wait_for(segments)
        self._note_static_memory(segments)
        self._given = {}
        inputs = [value for values in self._inputs.values() for value in values]
        self._inputs = {}  # autograd keeps them for as long as they are needed
        if not any(any(segment.differentiable) for segment in segments.values()):
            return super().join(*results)
        assert self.lease is not None
        saved = set[int]().union(*(segment.saved for segment in segments.values()))
        self.lease.add(self._recorded.store.stored, saved, self._recorded.store.pack)
        if is_in_opened_model():
            for weight, copies in zip(self.weights, self._recorded.store.copies, strict=False):
                follow_edits(weight, copies, is_stored=True)
        self._versions = _torch.versions(self.weights)
        self._step.pool.pending_backwards.add(self)
        attached = self.by_replica(_torch.apply_directly(_Replayed, self, *self.weights, *inputs))
        return super().join(*(attached.get(index, result) for index, result in enumerate(results)))

    def _note_static_memory(self, segments: dict[int, Segment]) -> None:
        if edits := current_edits.get():
            is_pending = functools.partial(_is_pending, weakref.ref(self))
            for index, segment in segments.items():
                for tensor, is_saved in segment.static_tensors(self._given.get(index)):
                    edits.add_static(tensor, is_pending if is_saved else None)

    @property
    def is_pending(self) -> bool:
        """Whether the static memory is still this call's, for a backward that is to come."""
        return self in self._step.pool.pending_backwards

    def _wait_for(self, segments: dict[int, Segment]) -> None:
        for segment in segments.values():
            segment.stream.join()
        self._recorded.store.close()

    def segments(self) -> dict[int, Segment]:
        return {index: self._recorded.segments[index] for index in self._bodies}

    def by_replica(self, values: Sequence[Any]) -> dict[int, Sequence[Any]]:
        each = len(values) // len(self._bodies)
        return {index: values[number * each : (number + 1) * each] for number, index in enumerate(self._bodies)}

    def backward(self, inputs: Sequence[Any], grads: Grads) -> Grads:
        """Gradients for the weights, then for each replica's inputs."""
        segments, by_replica = self.segments(), self.by_replica(grads)
        for segment in segments.values():
            segment.stream.claim()
        try:
            if all(grad is None for grad in grads):
                return [None] * (len(self.weights) + len(inputs))
            if run := self.cut_runs.get(_torch.backward_id()):
                return differentiate(run.outputs, grads, run.sources, create_graph=torch.is_grad_enabled())
            fits = all(segment.can_replay(by_replica[index]) for index, segment in segments.items())
            # Grad mode is on in backward only under create_graph.
            if fits and self.stage.index < self._step.backward_floor and not torch.is_grad_enabled():
                return self._replay_backward(segments, by_replica)
            if not fits and self.stage.index < self._step.backward_floor:
                self._step.recording.expect(self.stage.index, [g is not None for g in by_replica[min(segments)]])
            return self._recompute_backward(inputs, grads)
        finally:
            if not _torch.backward_keeps_graph():
                self._step.pool.pending_backwards.discard(self)

    def _replay_backward(self, segments: dict[int, Segment], grads: dict[int, Grads]) -> Grads:
        self._check_unchanged(position for position in segments[min(segments)].saved if position < len(self.weights))
        self._step.backward_floor = self.stage.index
        for index, segment in reversed(segments.items()):  # the sum starts from the last
            segment.backward(grads[index])
        totals = self._sum_gradients(segments)
        for segment in segments.values():
            segment.stream.join()
        self._recorded.close()
        return [*map(totals.get, range(len(self.weights)))] + [
            grad for segment in segments.values() for grad in segment.input_grads()
        ]

    def _sum_gradients(self, segments: dict[int, Segment]) -> dict[int, Tensor]:
        return self._recorded.store.sum_gradients(list(segments), segments[min(segments)].weight_grads)

    def _recompute_backward(self, inputs: Sequence[Any], grads: Grads) -> Grads:
        """Run the stage again with the same random numbers, and differentiate that.

        This serves what a replay cannot: ``create_graph``, a second backward, other outputs than expected.
        """
        sources, outputs = self._recompute(inputs, self._rerun)
        return differentiate(outputs, grads, sources, create_graph=torch.is_grad_enabled())

    def _recompute(self, inputs: Sequence[Any], rerun: Callable) -> tuple[list[Any], list[Tensor]]:
        """What stands for the weights and the inputs in a second run, and its outputs."""
        self._check_unchanged(range(len(self.weights)))
        self._step.recording.recomputes += 1
        with torch.enable_grad(), _torch.without_torch_function():
            # Aliases stop the search here; otherwise a tied weight would also be reached through the inputs.
            sources = [v.view_as(v) if is_differentiable(v) else v for v in [*self.weights, *inputs]]
            return sources, rerun(sources[: len(self.weights)], sources[len(self.weights) :])

    def _rerun(self, weights: list[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
        copies, outputs = self.copy_weights(weights, list(self._bodies)), list[Tensor]()
        autocast = dataclasses.replace(self.autocast, cached=False)
        for index, values in self.by_replica(inputs).items():
            with autocast.on(self.split.devices[index]):
                scratch = [buffer.clone() for buffer in self.buffers(index)]
                outputs += self.call(index, self._bodies[index], copies[index], scratch, values)
        return outputs

    def _check_unchanged(self, positions: Any) -> None:
        versions = _torch.versions(self.weights)
        changed = [] if versions == self._versions else [i for i in positions if versions[i] != self._versions[i]]
        if changed:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"weight of shape {list(self.weights[changed[0]].shape)} changed between forward and backward. "
                "Call backward() before optimizer.step()."
            )


def _is_pending(launch: Callable[[], ReplayLaunch | None]) -> bool:
    return (own := launch()) is not None and own.is_pending


class _Replayed(torch.autograd.Function):
    """Stands in the autograd history for the replays that a launch has already started."""

    @staticmethod
    def forward(ctx: Any, launch: ReplayLaunch, *sources: Any) -> tuple[Tensor, ...]:
        ctx.launch = launch
        save_values(ctx, sources[len(launch.weights) :])
        ctx.set_materialize_grads(False)
        ctx.streams = CallerStreams(launch.split.devices)
        segments = launch.segments().values()
        outputs = [output.detach() for segment in segments for output in segment.outputs]
        flags = [flag for segment in segments for flag in segment.differentiable]
        ctx.mark_non_differentiable(*(output for output, flag in zip(outputs, flags, strict=True) if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with ctx.streams.fenced():
            found = ctx.launch.backward(saved_values(ctx), grads)
        for weight, grad in zip(ctx.launch.weights, found, strict=False):
            if grad is None and weight.requires_grad:
                spare_hooks(weight)
        return None, *found
