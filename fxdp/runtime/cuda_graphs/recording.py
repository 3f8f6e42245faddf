"""The CUDA graphs of one program at one input shape, and the memory that all recordings share."""

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxdp.runtime.cuda_graphs.intermediates import Intermediate
from fxdp.runtime.cuda_graphs.joint_stream import JointStream, can_span
from fxdp.runtime.cuda_graphs.replica_stream import ReplicaStream
from fxdp.runtime.cuda_graphs.segment import Segment
from fxdp.runtime.cuda_graphs.static_weights import StaticWeights
from fxdp.runtime.cuda_graphs.transfer_streams import TransferStreams
from fxdp.runtime.stage import Stage
from fxdp.runtime.weight_store import WeightStore

_TOLERATED_RECOMPUTES = 3


@dataclass(eq=False)
class GraphPlan:
    """What CUDA graphs can hold of one program, and what its calls have shown so far.

    Attributes:
        stages: How many stages, from the first, can each be captured.
        has_regions: Regions are captured in place of these, if a CUDA graph can span the devices.
        rehearses: Each shape must run once on a stream before it is captured there, not only the first.
        reached: As in `Recording`, for the shapes that are still to be captured.
        is_watched: The user has had access to the gradient of a result in the middle of a region.
    """

    stages: int
    has_regions: bool
    rehearses: bool
    reached: dict[tuple[int, int], list[bool]] = field(default_factory=dict)
    is_watched: bool = False


class GraphPool:
    """The streams and memory pools that all recordings share, so only one call at a time may use them.

    Attributes:
        pending_backwards: The launches whose backward has yet to read the static memory.
        rehearsed: For each program, on how many replicas' streams it has run.
    """

    def __init__(self, devices: Sequence[torch.device], weights: WeightStore) -> None:
        self.weights = weights
        self.streams = {
            index: ReplicaStream(device) for index, device in enumerate(devices) if ReplicaStream.supports(device)
        }
        by_device = {device: TransferStreams(device) for device in {stream.device for stream in self.streams.values()}}
        self.transfer_streams = {index: by_device[stream.device] for index, stream in self.streams.items()}
        self._devices, self._joint_streams = devices, dict[int, JointStream | None]()
        self.pending_backwards: weakref.WeakSet[Any] = weakref.WeakSet()
        self.rehearsed = weakref.WeakKeyDictionary[GraphPlan, int]()
        self._stores: weakref.WeakValueDictionary[tuple, StaticWeights] = weakref.WeakValueDictionary()

    def joint_stream(self, count: int) -> Any:
        """The stream that spans the first ``count`` replicas' devices; ``None`` if there can be none."""
        if count not in self._joint_streams:
            streams = {stream.device: stream for index, stream in reversed(self.streams.items()) if index < count}
            devices = tuple(dict.fromkeys(self._devices[:count]))
            is_possible = streams.keys() == set(devices) and can_span(devices)
            self._joint_streams[count] = JointStream([streams[device] for device in devices]) if is_possible else None
        return self._joint_streams[count]

    def store(self, stage: Stage, masters: Sequence[Tensor], count: int, casts: tuple = ()) -> StaticWeights:
        weights = ((w.data_ptr(), w.shape, w.stride(), w.dtype, w.requires_grad) for w in masters)
        key = stage.index, count, casts, *weights
        store = self._stores.get(key)
        if store is None:
            used = {index: streams for index, streams in self.transfer_streams.items() if index < count}
            store = self._stores[key] = StaticWeights(masters, used, self.weights, casts)
        return store

    def drain(self) -> None:
        """Have the caller's streams wait for whatever still runs, before its memory is freed."""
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
            *(stage.store for stage in stages),
            *(s for stage in stages for s in stage.segments.values()),
        ]
        for buffer in {id(buffer): buffer for holder in holders for buffer in holder.buffers()}.values():
            held[buffer.device] += buffer.nbytes
        return max(held.values())


@dataclass
class RecordedStage:
    """The CUDA graphs of a stage by replica, or the one segment of a region.

    Attributes:
        local: For a region, the weights that only the first device reads.
        results: For a region, its flattened results with the class ``Tensor`` for each tensor, and their structure.
        intermediates: Those of them that the region also uses further, with positions in the outputs for shards.
    """

    store: StaticWeights
    segments: dict[int, Segment] = field(default_factory=dict)
    local: StaticWeights | None = None
    results: Any = None
    intermediates: list[Intermediate] = field(default_factory=list)

    def usually_reached(self, segment: Segment) -> list[bool]:
        """The outputs that a first backward is expected to start from."""
        inner = {position for result in self.intermediates for position in result.shards}
        outer = [flag and position not in inner for position, flag in enumerate(segment.differentiable)]
        return outer if any(outer) else segment.differentiable

    def close(self) -> None:
        for store in filter(None, (self.store, self.local)):
            store.close()


@dataclass
class Recording:
    """What is known about one shape. It outlives its CUDA graphs, which are dropped when they stop fitting.

    Attributes:
        stages: The CUDA graphs, once they are all captured.
        reached: By a stage and its number of outputs, those that backward was seen to reach, if not the usual ones.
        failure: Why the shape could not be captured.
        is_rehearsed: False during a capture without a rehearsal, and after its failure, which is not final.
    """

    plan: GraphPlan
    stages: list[RecordedStage] = field(default_factory=list)
    reached: dict[tuple[int, int], list[bool]] = field(default_factory=dict)
    failure: str | None = None
    is_rehearsed: bool = True
    calls: int = 0
    last_call: int = 0
    recomputes: int = 0

    def expect(self, stage: int, reached: list[bool]) -> None:
        """Have it captured again, with a backward from the ``reached`` outputs of this stage."""
        self.reached[stage, len(reached)] = self.plan.reached[stage, len(reached)] = reached
        self.stages = []

    @property
    def pays_off(self) -> bool:
        """Whether the shape is worth replaying. A recomputed backward costs more than the replay has saved."""
        return self.failure is None and self.recomputes <= _TOLERATED_RECOMPUTES + self.calls // 8
