"""Replaying a call's launches, and tying their results into autograd.

A replayed launch is one autograd node. Its activations lie in static memory, which stays this call's for as long as a
backward may still read them. A backward that no CUDA graph serves runs the launch's code again.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence, Set
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.streams import CallerStreams
from fxdp.runtime.copies.record import record_static_memory, record_weights, recording_into
from fxdp.runtime.cuda_graphs.recording import GraphPool, RecordedStage, Recording
from fxdp.runtime.cuda_graphs.segment import Backward, Segment, capturable, with_history
from fxdp.runtime.history import (
    SECOND_BACKWARD,
    Grads,
    differentiate,
    independent_outputs,
    is_differentiable,
    leaves_a_head,
    unwanted,
)
from fxdp.runtime.launch.step import Body, Launch, Stage, Step
from fxdp.runtime.shards import Shards, Split
from fxdp.runtime.unreached import skip_hooks_of_leaves


def describe_failure(error: BaseException) -> str:
    return type(error).__name__ + ": " + str(error).partition("\n")[0]


class ReplayStep(Step):
    """A call that replays a recording, and captures it on the way if it is new.

    Args:
        has_regions: It replays the program's regions. Otherwise it replays the first stages, one by one.
        after_capture: Is called when the capture has ended, whether or not it has succeeded.

    Attributes:
        reused_from: The first stage whose freed activations a backward CUDA graph may have overwritten.
    """

    def __init__(
        self,
        split: Split,
        pool: GraphPool,
        recording: Recording,
        has_regions: bool,
        after_capture: Callable[[Recording], None],
    ) -> None:
        super().__init__(split, pool.store, repeats=True)
        self.pool, self.recording, self._after_capture = pool, recording, after_capture
        self.has_regions, self.has_static_results = has_regions, not has_regions
        self.streams = {index: stream for index, stream in pool.streams.items() if index < len(split.devices)}
        self.is_capturing, self.reused_from = not recording.stages, math.inf
        pool.finished.clear()
        self._stages = [] if self.is_capturing else recording.stages
        if self.is_capturing:
            is_new_to_a_stream = pool.warmed_up.get(recording.plan, 0) < len(split.devices)
            recording.is_warmed_up = recording.plan.warms_up_each_shape or is_new_to_a_stream
        for stream in self.streams.values():
            stream.claim()

    def backend(self, stage: Stage, weights: Shards) -> "Replay | None":
        if not (stage.is_region if self.has_regions else stage.index < self.recording.plan.stages):
            return None
        if self.is_capturing:
            count = len(self.split.devices)
            self.attempt(lambda: self._stages.append(RecordedStage(stage, self.pool.weights(stage, weights, count))))
        return None if self.recording.failure else Replay(self, self._stages[stage.index])

    def finish(self) -> None:
        if self.is_capturing and self.attempt(self._capture_backward):
            self.recording.stages = self._stages
            plan, warmed_up = self.recording.plan, self.pool.warmed_up
            warmed_up[plan] = max(warmed_up.get(plan, 0), len(self.split.devices))
            self._after_capture(self.recording)

    def _capture_backward(self) -> None:
        keeps = [bool((own := self.recording.expected(r.stage)) and own.keeps_activations) for r in self._stages]
        for number, recorded in reversed(list(enumerate(self._stages))):
            for segment in recorded.segments.values():
                expected = self.recording.expected(recorded.stage) or Backward(recorded.usually_reached(segment))
                # An earlier stage's backward reuses whatever this one frees, and may run before another of this stage.
                if any(expected.reached):
                    segment.capture_backward(Backward(expected.reached, any(keeps[: number + 1])))
        for recorded in self._stages:
            for segment in recorded.segments.values():
                segment.lend_memory()

    def attempt(self, capture: Callable[[], None]) -> bool:
        """Run one piece of the capture, and say whether all pieces so far have succeeded."""
        if self.recording.failure is None:
            try:
                with capturable(), recording_into(None):
                    capture()
            except Exception as error:
                self.recording.failure = describe_failure(error)
                self._after_capture(self.recording)
        return self.recording.failure is None


class Replay:
    """The back end of one launch, which replays the parts that run on GPUs.

    Attributes:
        cut_runs: For each backward that watches a region's intermediate results, the second run that it uses.
        checked_in: The backward that last looked whether it needs such a run.
        aliases: The static tensors through which the script's later edits arrive, each with its place in forward.
        leaves_work: Its backwards have left out layers, through which one device would allow a further one.
    """

    def __init__(self, step: ReplayStep, recorded: RecordedStage) -> None:
        self.step, self.recorded, self.stage, self.replicas = step, recorded, recorded.stage, list(step.streams)
        self.cut_runs, self.checked_in = weakref.WeakValueDictionary[int, Any](), -1
        self.aliases: list[tuple[tuple, Tensor]] = []
        self._segments: dict[int, Segment] = {}
        self._bodies: dict[int, Callable] = {}
        self._given: dict[int, Sequence[Any]] = {}
        self._inputs: dict[int, Sequence[Any]] = {}
        self._has_sent = self.leaves_work = False

    # --- Forward ---

    def run(self, launch: Launch, index: int, body: Body, inputs: Sequence[Any]) -> Shards | None:
        step, weights = self.step, self.recorded.weights
        if index not in step.streams:
            return None
        if any(launch.replicas_of(index)) and not self._has_sent:  # a stage's first replica is at work by now
            # A stage can be replayed again if its weights turn out to have changed. A region updates buffers.
            weights.send(weights.outdated(waits=step.is_capturing or self.stage.is_region))
            self._has_sent = True
        if step.is_capturing and not step.attempt(lambda: self._capture(launch, index, body, inputs)):
            weights.wait()
            return None
        segment = self._segments[index] = self.recorded.segments[index]
        self._bodies[index], self._given[index] = body, inputs
        self._inputs[index] = segment.forward(inputs, self._seed(launch, index))
        return segment.outputs

    def _seed(self, launch: Launch, index: int) -> Any:
        if self.stage.is_region and self.stage.draws:
            return dict(zip(launch.split.devices, launch.seeds, strict=True))
        return launch.seeds[index]

    def _capture(self, launch: Launch, index: int, body: Callable, inputs: Sequence[Any]) -> None:
        step, weights, replicas = self.step, self.recorded.weights, launch.replicas_of(index)
        if any(replicas):
            weights.wait()  # the warm-up reads the weights, and waits for no event
        stream: Any = step.pool.joint_stream(len(replicas)) if self.stage.is_region else step.streams[index]
        body = functools.partial(body, stream=stream) if self.stage.is_region else body
        carried = [position for position, flag in enumerate(self.stage.carried) if flag]
        segment = Segment(stream, weights, replicas, inputs, carried, launch.buffers(index))
        if step.recording.is_warmed_up:
            is_learnt = self.stage.compiled or self.stage.is_pipeline
            segment.warm_up(body, lambda: step.recording.expected(self.stage) if is_learnt else None)
        segment.capture_forward(body)
        self.recorded.segments[index] = segment

    def join(self, launch: Launch, results: Sequence[Shards]) -> Sequence[Shards]:
        segments, weights = self._segments, self.recorded.weights
        changed = weights.finish_checks()  # the host waits here, with every replica's work queued
        self._wait()
        if changed:
            weights.send(changed)
            for index in filter(None, segments):
                segments[index].forward(self._given[index], self._seed(launch, index))
            self._wait()
        given, self._given = self._given, {}
        static = (pair for index, segment in segments.items() for pair in segment.static_tensors(given[index]))
        record_static_memory(static, functools.partial(_alias_while_pending, weakref.ref(self)))
        self.differentiable = [flag for segment in segments.values() for flag in segment.differentiable]
        if not any(self.differentiable):
            return results
        read = set[int]().union(*(own for segment in segments.values() for own in segment.read_weights.values()))
        record_weights(weights, lambda: zip(launch.weights, weights.copies_by_weight, strict=False), read=read)
        self.launch, self._versions = launch, _torch.versions(launch.weights)
        self._open_outputs = {position for position, flag in enumerate(self.differentiable) if flag}
        self.streams = CallerStreams(launch.split.devices)
        self.step.pool.pending_backwards.add(self)
        inputs = chain.from_iterable(self._inputs.values())
        attached = self._by_part(_torch.apply_directly(_Replayed, self, *launch.weights, *inputs))
        return [attached.get(index, result) for index, result in enumerate(results)]

    def _wait(self) -> None:
        for segment in self._segments.values():
            segment.stream.join()
        self.recorded.weights.wait()

    def outputs(self) -> list[Tensor]:
        return [output for segment in self._segments.values() for output in segment.outputs]

    def _by_part(self, values: Sequence[Any]) -> dict[int, Sequence[Any]]:
        each = len(values) // len(self._segments)
        return {index: values[number * each : (number + 1) * each] for number, index in enumerate(self._segments)}

    # --- Backward ---

    @property
    def is_pending(self) -> bool:
        """Whether the static memory is still this call's, for a backward that may come."""
        return self in self.step.pool.pending_backwards

    @property
    def is_intact(self) -> bool:
        """Whether its forward can still be run again for a backward."""
        return self.is_pending or self in self.step.pool.finished.values()

    def _assignments(self) -> tuple[dict[int, Tensor], dict[tuple, Tensor]]:
        """What the script has assigned to ``.data`` since forward: for weights by position, for others by place."""
        weights = self.recorded.weights.rebound(self.launch.weights)
        statics = {place: alias for place, alias in self.aliases if alias.data_ptr() != place[0]}
        return {position: self.launch.weights[position] for position in weights}, statics

    def backward(self, grads: Grads, left_out: Set[int]) -> Grads:
        """The gradients of the weights, and then those of each part's inputs. Those ``left_out`` are not needed."""
        if all(grad is None for grad in grads):
            return [None] * (len(self.launch.weights) + sum(map(len, self._inputs.values())))
        by_part, keeps_graph, pool = self._by_part(grads), _torch.backward_keeps_graph(), self.step.pool
        if left_out:  # one device keeps the activations of the layers that this backward does not go through
            trained = {position for position, weight in enumerate(self.launch.weights) if weight.requires_grad}
            pool.store.backwards.has_selective |= bool(trained & left_out and trained - left_out)
            self.leaves_work = True
        pool.store.backwards.has_several |= not self.is_pending
        # A backward CUDA graph that frees its activations also reuses the memory of all later stages.
        is_shared = any(own.stage.index > self.stage.index for own in pool.pending_backwards)
        must_keep = keeps_graph or is_shared or bool(left_out)
        cut_run = self.cut_runs.get(_torch.backward_id())
        is_usual = self.is_pending and cut_run is None and not torch.is_grad_enabled()  # as it is under create_graph
        is_usual = is_usual and not any(self._assignments())
        if is_usual and all(own.can_replay(by_part[index], must_keep) for index, own in self._segments.items()):
            found, independent = self._replay_backward(by_part)
        else:
            if is_usual:
                reached = [grad is not None for grad in by_part[min(by_part)]]
                self.step.recording.expect(self.stage, Backward(reached, must_keep))
                if self.stage.compiled:  # its warm-up has not run this backward
                    self.step.pool.warmed_up.pop(self.step.recording.plan, None)
            sources, outputs = (cut_run.sources, cut_run.outputs) if cut_run else self.rerun()
            arrived = [grad is not None for grad in grads]
            independent = independent_outputs(outputs, arrived, sources)
            self.leaves_work |= leaves_a_head(outputs, arrived, sources)
            sources = [None if position in left_out else source for position, source in enumerate(sources)]
            found = differentiate(outputs, grads, sources, create_graph=torch.is_grad_enabled())
        if not keeps_graph:
            self._open_outputs &= independent
        if not self._open_outputs:
            pool.pending_backwards.discard(self)
            self._inputs = self._inputs if self.leaves_work else {}
        return found

    def _replay_backward(self, grads: dict[int, Grads]) -> tuple[Grads, set[int]]:
        """The gradients, and the positions of the outputs that may have another backward."""
        segments, weights = self._segments, self.recorded.weights
        _check_unchanged(self.launch.weights, self._versions, segments[0].read_weights[0])
        for segment in segments.values():
            segment.stream.claim()
        for index, segment in reversed(segments.items()):  # the sum starts from the last
            segment.backward(grads[index])
            self.leaves_work |= segment.leaves_a_head
        self.step.reused_from = min(self.step.reused_from, self.stage.index)
        totals = weights.sum_gradients({0: segments[0].weight_grads})
        self._wait()
        of_inputs = [grad for segment in segments.values() for grad in segment.input_grads()]
        independent = {n * len(own.outputs) + i for n, own in enumerate(segments.values()) for i in own.independent}
        return [*map(totals.get, range(len(self.launch.weights))), *of_inputs], independent

    def rerun(self, **options: Any) -> tuple[list[Any], list[Tensor]]:
        """Run the launch's code again, so that it has an autograd history with the replay's activations.

        Returns what stands for the weights and the inputs in that history, and its outputs.
        """
        launch, outputs = self.launch, list[Tensor]()
        self.step.recording.reruns += 1
        autocast = dataclasses.replace(launch.autocast, cached=False)
        new_weights, new_statics = self._assignments()
        self.step.seen.has_rebinding |= bool(new_weights)
        with torch.enable_grad(), _torch.without_torch_function(), recording_into(None):
            # Aliases stop the search for gradients, or a tied weight would also be reached through the inputs.
            sources = [weight.view_as(weight) if is_differentiable(weight) else weight for weight in launch.weights]
            for position in new_weights:
                sources[position] = with_history(self.recorded.weights.on(0)[position], launch.weights[position])
            copies = Step(launch.split, None).send_weights(self.stage, sources, self.replicas)
            for index, segment in self._segments.items():
                segment.stream.claim()
                inputs = [value.clone() if isinstance(value, Tensor) else value for value in self._inputs[index]]
                sources, buffers = [*sources, *inputs], [buffer.clone() for buffer in segment.earlier_buffers]
                body, static = functools.partial(self._bodies[index], **options), segment.weight_addresses.values()
                check = functools.partial(_check_unchanged, launch.weights, self._versions)
                lost = segment.activations.freed if self.step.reused_from <= self.stage.index else ()
                own_weights = [copies[replica] for replica in launch.replicas_of(index)]
                assigned = [(own[at], new) for at, new in new_weights.items() for own in own_weights if at < len(own)]
                assigned += _with_new_values(inputs, self._inputs[index], new_statics)
                restoring = segment.activations.restoring(launch.weights, set(chain(*static)), check, lost, assigned)
                with autocast.on(launch.split.devices[index]), restoring:
                    outputs += (results := launch.call(index, body, copies, buffers, inputs))
                    assigned += _with_new_values(results, segment.outputs, new_statics)
                for buffer, own in zip(buffers, launch.buffers(index), strict=False) if not options else ():
                    buffer.data = own.data  # a checkpoint updates it once more in backward, as on one device
        return sources, outputs


def _check_unchanged(weights: Shards, versions: Sequence[int], positions: Iterable[int]) -> None:
    """Raise as one device does if a weight that backward reads has been overwritten since forward."""
    positions = list(positions)
    for position, version in zip(positions, _torch.versions([weights[i] for i in positions]), strict=True):
        if version != versions[position]:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"weight of shape {list(weights[position].shape)} changed between forward and backward. "
                "Call backward() before optimizer.step()."
            )


def _place_of(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.device, tensor.shape, tensor.stride()


def _with_new_values(
    twins: Sequence[Any], statics: Sequence[Any], new: dict[tuple, Tensor]
) -> list[tuple[Any, Tensor]]:
    """Those of a second run's ``twins`` whose static tensors have ``new`` values, each with that value."""
    places = (_place_of(value) if isinstance(value, Tensor) else None for value in statics)
    return [(twin, new[place]) for twin, place in zip(twins, places, strict=True) if place in new]


def _alias_while_pending(replay: Callable[[], Replay | None], static: Tensor) -> Callable[[], Tensor | None]:
    """Gives an alias of ``static`` while that is the replay's memory. The replay notices if the alias is rebound."""
    alias = _torch.without_ownership(static)  # after a capture, the tensor's own storage goes back to the pool
    if (owner := replay()) is not None:
        owner.aliases.append((_place_of(alias), alias))
    return lambda: alias if (own := replay()) is not None and own.is_pending else None


class _Replayed(torch.autograd.Function):
    """Stands in the autograd history for the replays that a launch has already started."""

    @staticmethod
    def forward(ctx: Any, replay: Replay, *sources: Any) -> tuple[Tensor, ...]:
        ctx.replay, ctx.are_tensors = replay, [isinstance(source, Tensor) for source in sources]
        ctx.set_materialize_grads(False)
        outputs = [output.detach() for output in replay.outputs()]
        ctx.mark_non_differentiable(
            *(own for own, flag in zip(outputs, replay.differentiable, strict=True) if not flag)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if (replay := ctx.replay or (ctx.finished() or {}).get(ctx)) is None:
            raise RuntimeError(SECOND_BACKWARD)
        left_out: set[int] = set()
        if _torch.backward_has_targets():
            positions = [position for position, is_tensor in enumerate(ctx.are_tensors) if is_tensor]
            left_out = {positions[number] for number in unwanted(ctx.next_functions)}
        with replay.streams.fenced():
            found = replay.backward(grads, left_out)
        if not replay.is_pending:  # a loss that the script keeps must not keep the pool
            ctx.replay, ctx.finished = None, weakref.ref(finished := replay.step.pool.finished)
            if replay.leaves_work:
                finished[ctx] = replay
        skip_hooks_of_leaves(ctx, (grad for grad, is_tensor in zip(found, ctx.are_tensors, strict=True) if is_tensor))
        return None, *found
