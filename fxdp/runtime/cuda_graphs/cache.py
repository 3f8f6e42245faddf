"""Deciding, call by call, whether to replay, capture or do without CUDA graphs.

Each choice gives the same result. A call asks for its `Step`, and runs its program within `running`.
"""

import dataclasses
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from fxdp.errors import FxdpWarning
from fxdp.runtime.cuda_graphs.recording import GraphPlan, GraphPool, Recording
from fxdp.runtime.cuda_graphs.replay import ReplayStep, describe_failure
from fxdp.runtime.cuda_graphs.replica_stream import ReplicaStream, without_collection
from fxdp.runtime.cuda_graphs.segment import capturable
from fxdp.runtime.launch.step import Step
from fxdp.runtime.shards import Split
from fxdp.runtime.weights.store import WeightStore

_REMEMBERED_SHAPES = 1024


class CudaGraphCache:
    """The recordings of one parallel module.

    Args:
        most_bytes: The cap on the memory that CUDA graphs hold on any one device; by default half of it.
    """

    def __init__(self, devices: Sequence[torch.device], most_bytes: int | None, weights: WeightStore) -> None:
        self._bytes = 0
        self._devices, self._most_bytes, self._weights, self._costs = devices, most_bytes, weights, weights.costs
        self._pool: GraphPool | None = None
        self._recordings: dict[Hashable, Recording] = {}
        # For each program, how many of its shapes have been seen once, and how many twice.
        self._shapes = weakref.WeakKeyDictionary[GraphPlan, Counter[int]]()
        self._calls = self._blocked = self._last_overflow = self._past_replays = 0
        self._most_recordings, self._has_warned = self._costs.graphed_shapes, False
        self._family = weakref.WeakSet([self])
        self._next: CudaGraphCache | None = None  # serves a call while an earlier one holds this one's pool
        self._depth = 1

    def sibling(self) -> "CudaGraphCache":
        """A cache with memory pools of its own, under the same cap as this one."""
        other = CudaGraphCache(self._devices, self._most_bytes, self._weights)
        other._family = self._family
        self._family.add(other)
        return other

    @property
    def bytes(self) -> int:
        """The memory that it and its siblings held after their latest captures."""
        return sum(cache._bytes for cache in self._family)

    @property
    def replays(self) -> int:
        """How many CUDA graphs it and its siblings have replayed."""
        return sum(cache._own_replays for cache in self._family)

    @property
    def _own_replays(self) -> int:
        streams = self._pool.streams.values() if self._pool else ()
        return self._past_replays + sum(stream.replays for stream in streams)

    def step(self, split: Split, plan: GraphPlan, key: Hashable, lends: bool, is_known: bool = False) -> Step:
        """Choose how one call runs. ``key`` holds everything that a CUDA graph of the program bakes in.

        It is captured when it repeats, or ``is_known`` to. ``lends`` says that all stages are captured, and that the
        inputs need no copies of their own.
        """
        recording, stages, has_regions = self._look_up(plan, key), plan.stages, plan.has_regions
        repeats = is_known or recording.calls > 1 or self._will_repeat(plan)
        plain = Step(split, self._weights, repeats)
        is_wanted = (stages or has_regions) and repeats and recording.pays_off(self._costs)
        is_wanted = is_wanted and plain.seen.allow_cuda_graphs
        if not (is_wanted and split.conditions.allows_cuda_graphs and ReplicaStream.supports(self._devices[0])):
            return plain
        if not self._is_pool_free():
            self._last_overflow = self._calls
            return self._overflow().step(split, plan, key, lends, is_known=True) if self._may_overflow else plain
        if self._next and self._calls - self._last_overflow > self._costs.idle_calls:
            self._next._release_with_overflow()
        if not recording.stages and not self._make_room():
            return plain
        if self._pool is None:
            try:
                with capturable():
                    self._pool = GraphPool(self._devices, self._weights)
            except torch.OutOfMemoryError as error:
                recording.failure = describe_failure(error)
                self._after_capture(recording)
                return plain
        with capturable() if has_regions and not recording.stages else nullcontext():
            if has_regions and self._pool.joint_stream(len(split.devices)):
                return ReplayStep(split, self._pool, recording, True, self._after_capture)
        if not stages:
            return plain
        if lends and recording.stages and len(self._pool.streams) == len(self._devices):
            split = dataclasses.replace(split, lends=True)
        return ReplayStep(split, self._pool, recording, False, self._after_capture)

    @contextmanager
    def running(self, step: Step) -> Iterator[None]:
        """Finish ``step`` after the program's run, or recover from its error."""
        # A collection would age the many objects that live until a capture ends, and so bring on a full one.
        is_capturing = isinstance(step, ReplayStep) and step.is_capturing
        try:
            with without_collection() if is_capturing else nullcontext():
                yield
                step.finish()
        except BaseException as error:
            self._recover(step, error)
            raise

    def _recover(self, step: Step, error: BaseException) -> None:
        is_out_of_memory = isinstance(error, torch.OutOfMemoryError)
        if is_out_of_memory and self.bytes:
            error.add_note(
                f"fxdp has now released the {self.bytes:,} bytes that its CUDA graphs held, so the step may fit if "
                "you repeat it. If this recurs, lower max_graph_bytes or pass cuda_graphs=False."
            )
        if is_out_of_memory:
            for cache in self._family:
                cache.release()
            self._weights.release()
        if isinstance(step, ReplayStep):  # pools, streams and transfers may be half way
            self._release_with_overflow()

    def _release_with_overflow(self) -> None:
        self.release()
        if self._next:
            self._next._release_with_overflow()

    @property
    def _may_overflow(self) -> bool:
        return self._depth < self._costs.pending_calls

    def _overflow(self) -> "CudaGraphCache":
        if self._next is None:
            self._next = self.sibling()
            self._next._depth = self._depth + 1
        return self._next

    def _will_repeat(self, plan: GraphPlan) -> bool:
        """Whether the program's shapes come from so small a set that a new one is likely to come again.

        Among n draws from a set of size N, about n² / 2N repeat.
        """
        seen, repeated = self._shapes[plan][1], self._shapes[plan][2]
        return seen >= self._costs.varying_shapes and seen**2 <= 2 * self._costs.graphed_shapes * repeated

    def _look_up(self, plan: GraphPlan, key: Hashable) -> Recording:
        self._calls += 1
        recording = self._recordings[plan, key] = self._recordings.pop((plan, key), Recording(plan))
        recording.calls += 1
        if recording.calls <= 2:
            self._shapes.setdefault(plan, Counter())[recording.calls] += 1
        if not recording.is_warmed_up:
            recording.failure = None
        recording.last_call = self._calls
        if len(self._recordings) > _REMEMBERED_SHAPES:
            del self._recordings[next(iter(self._recordings))]
        return recording

    def _is_pool_free(self) -> bool:
        """Whether no earlier forward is still waiting for its backward, which may never come."""
        self._blocked = self._blocked + 1 if self._pool and self._pool.pending_backwards else 0
        if self._blocked > self._costs.blocked_calls:
            self.release()
        return not self._blocked

    def _make_room(self) -> bool:
        """Whether another shape may be captured, after dropping what does not pay and, if need be, what is idle."""
        for recording in self._recordings.values():
            recording.stages = recording.stages if recording.pays_off(self._costs) else []
        held = [recording for recording in self._recordings.values() if recording.stages]  # the oldest first
        if len(held) >= self._most_recordings and self._calls - held[0].last_call > self._costs.idle_calls:
            held.pop(0).stages = []
        return len(held) < self._most_recordings

    def _after_capture(self, recording: Recording) -> None:
        if recording.failure and not recording.is_warmed_up:
            recording.plan.warms_up_each_shape = True
            self.release()
            return
        recording.is_warmed_up = True
        if recording.failure is None and self._pool:
            self._bytes = self._pool.bytes_held(self._recordings.values())
            cap = self._most_bytes or min(stream.capacity() for stream in self._pool.streams.values()) // 2
            if self.bytes <= cap:
                return
            # A pool cannot shrink, so the shapes that did fit are captured again, and no more than those.
            fitted = sum(bool(other.stages) for other in self._recordings.values()) - 1
            self._most_recordings = fitted or self._most_recordings
            recording.failure = f"they would hold {self.bytes:,} bytes, and max_graph_bytes allows {cap:,}"
        self.release()  # after an error its pools and generators may be half way through a capture
        if not any(cache._has_warned for cache in self._family):
            self._has_warned = True
            message = (
                f"fxdp could not capture CUDA graphs for this input shape ({recording.failure}), so it runs without "
                "them: the same result, more slowly. Pass cuda_graphs=False to skip the attempt."
            )
            warnings.warn(message, FxdpWarning, stacklevel=2)

    def drop_finished(self) -> None:
        """Drop the finished replays of it and its siblings. Each refers to its pool, which would await a collection."""
        for cache in self._family:
            if cache._pool:
                cache._pool.finished.clear()

    def release(self) -> None:
        """Drop every CUDA graph and its memory. Shapes that repeat are captured again."""
        if self._pool:
            self._pool.drain()
        self._past_replays, self._pool = self._own_replays, None
        self._bytes = self._blocked = 0
        for recording in self._recordings.values():
            recording.stages = []
