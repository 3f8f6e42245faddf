"""The CUDA graphs of one program at one input shape, and the memory that all recordings share.

All recordings of a pool reuse the same memory, so none may be replayed while another's backward is pending.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxdp.costs import CostModel
from fxdp.runtime.cuda_graphs.intermediates import Intermediate
from fxdp.runtime.cuda_graphs.joint_stream import JointStream
from fxdp.runtime.cuda_graphs.replica_stream import ReplicaStream
from fxdp.runtime.cuda_graphs.segment import Backward, Segment
from fxdp.runtime.cuda_graphs.spanning_trial import can_span
from fxdp.runtime.cuda_graphs.static_weights import StaticWeights, WeightsInPlace
from fxdp.runtime.cuda_graphs.transfer_streams import TransferStreams
from fxdp.runtime.launch.step import Stage
from fxdp.runtime.weights.store import WeightStore


@dataclass(eq=False)
class GraphPlan:
    """What CUDA graphs can hold of one program, and what its calls have shown so far.

    Attributes:
        stages: How many stages, from the first, can each be captured.
        has_regions: Regions are captured in place of these, if a CUDA graph can span the devices.
        warms_up_each_shape: Each shape must run once on a stream before it is captured there, not only the first.
        backwards: As in `Recording`, for the shapes that are still to be captured.
        is_watched: The user has had access to the gradient of a result in the middle of a region.
    """

    stages: int
    has_regions: bool
    warms_up_each_shape: bool
    backwards: dict[Stage, Backward] = field(default_factory=dict)
    is_watched: bool = False


class GraphPool:
    """The streams and memory pools that all recordings share, so only one call at a time may use them.

    Attributes:
        pending_backwards: The replays whose static memory a backward may still read.
        finished: By their nodes, the replays that a backward with targets may follow until the pool is used again.
        warmed_up: For each program, on how many replicas' streams it has run.
    """

    def __init__(self, devices: Sequence[torch.device], store: WeightStore) -> None:
        self.store = store
        self.streams = {
            index: ReplicaStream(device) for index, device in enumerate(devices) if ReplicaStream.supports(device)
        }
        by_device = {device: TransferStreams(device) for device in {stream.device for stream in self.streams.values()}}
        self.transfer_streams = {index: by_device[stream.device] for index, stream in self.streams.items()}
        self._devices, self._joint_streams = devices, dict[int, JointStream | None]()
        self.pending_backwards: weakref.WeakSet[Any] = weakref.WeakSet()
        self.finished = weakref.WeakKeyDictionary[Any, Any]()
        self.warmed_up = weakref.WeakKeyDictionary[GraphPlan, int]()
        self._weights: weakref.WeakValueDictionary[tuple, StaticWeights] = weakref.WeakValueDictionary()

    def joint_stream(self, count: int) -> Any:
        """The stream that spans the first ``count`` replicas' devices; ``None`` if there can be none."""
        if count not in self._joint_streams:
            streams = {stream.device: stream for index, stream in reversed(self.streams.items()) if index < count}
            devices = tuple(dict.fromkeys(self._devices[:count]))
            is_possible = streams.keys() == set(devices) and can_span(devices)
            self._joint_streams[count] = JointStream([streams[device] for device in devices]) if is_possible else None
        return self._joint_streams[count]

    def weights(self, stage: Stage, masters: Sequence[Tensor], count: int) -> StaticWeights:
        """The static weights of ``stage`` on the first ``count`` replicas, which all its shapes share."""
        shared, outlines = len(stage.weights), ((w.data_ptr(), w.shape, w.stride(), w.dtype) for w in masters)
        key = stage.index, count, shared, stage.casts, *outlines, *(master.requires_grad for master in masters)
        if (weights := self._weights.get(key)) is None:
            used = {index: streams for index, streams in self.transfer_streams.items() if index < count}
            kind = WeightsInPlace if stage.is_pipeline else StaticWeights
            weights = kind(masters[:shared], used, self.store, stage.casts, masters[shared:])
            self._weights[key] = weights
        return weights

    def drain(self) -> None:
        """Have the caller's streams wait for whatever still runs, before its memory is freed."""
        self.finished.clear()
        for joint in filter(None, self._joint_streams.values()):
            joint.claim()
        for stream in self.streams.values():
            stream.claim()
        for transfers in set(self.transfer_streams.values()):
            transfers.close()

    def bytes_held(self, recordings: Iterable["Recording"]) -> int:
        """The bytes of the pools, the replicas' gradients and the static inputs, on the device that holds the most."""
        held: Counter[torch.device] = Counter()
        for stream in self.streams.values():
            held[stream.device] += stream.pool_bytes()
        stages = [stage for recording in recordings for stage in recording.stages]
        holders: list[Any] = [
            *(stage.weights for stage in stages),
            *(s for stage in stages for s in stage.segments.values()),
        ]
        for buffer in {id(buffer): buffer for holder in holders for buffer in holder.buffers()}.values():
            held[buffer.device] += buffer.nbytes
        return max(held.values())


@dataclass
class RecordedStage:
    """The CUDA graphs of one stage or region at one shape.

    Attributes:
        segments: Those of each part, by its first replica.
        results: For a region, its flattened results with the class ``Tensor`` for each tensor, and their structure.
        intermediates: The results that the region itself goes on to use. In place of each shard they hold its position
            among the replay's outputs.
    """

    stage: Stage
    weights: StaticWeights
    segments: dict[int, Segment] = field(default_factory=dict)
    results: Any = None
    intermediates: list[Intermediate] = field(default_factory=list)

    def usually_reached(self, segment: Segment) -> list[bool]:
        """The outputs that a first backward is expected to start from."""
        inner = {position for result in self.intermediates for position in result.shards}
        outer = [flag and position not in inner for position, flag in enumerate(segment.differentiable)]
        return outer if any(outer) else segment.differentiable


@dataclass
class Recording:
    """What is known about one shape. It outlives its CUDA graphs, which are dropped when they stop fitting.

    Attributes:
        stages: The CUDA graphs, once they are all captured.
        backwards: For each stage, the backward that was seen to follow it, if that was not the usual one.
        failure: Why the shape could not be captured.
        is_warmed_up: False during a capture without a warm-up, and after its failure, which is not final.
        reruns: How many backwards have had to run their forward again.
    """

    plan: GraphPlan
    stages: list[RecordedStage] = field(default_factory=list)
    backwards: dict[Stage, Backward] = field(default_factory=dict)
    failure: str | None = None
    is_warmed_up: bool = True
    calls: int = 0
    last_call: int = 0
    reruns: int = 0

    def expect(self, stage: Stage, backward: Backward) -> None:
        """Have the shape captured again, with this backward of ``stage``."""
        self.backwards[stage] = self.plan.backwards[stage] = backward
        self.stages = []

    def expected(self, stage: Stage) -> Backward | None:
        """The backward to capture, or ``None`` for the usual one.

        Compiled code allows no guess, so it is captured without a backward until a real one has been seen.
        """
        return self.backwards.get(stage) or self.plan.backwards.get(stage) or (Backward(()) if stage.compiled else None)

    def pays_off(self, costs: CostModel) -> bool:
        """Whether the shape is worth replaying. A rerun costs more than the replay has saved."""
        return self.failure is None and self.reruns <= costs.tolerated_reruns + self.calls // 8
