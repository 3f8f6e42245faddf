"""Deciding, call by call, whether to replay, capture or do without CUDA graphs."""

import warnings
from collections.abc import Hashable, Sequence

import torch

from fxdp import _torch
from fxdp.errors import FxdpWarning
from fxdp.runtime.graphs.lane import Lane
from fxdp.runtime.graphs.launch import GraphedStep, describe_failure
from fxdp.runtime.graphs.recording import Arena, Recording
from fxdp.runtime.graphs.segment import capturable
from fxdp.runtime.shards import Split
from fxdp.runtime.stage import Step

MOST_RECORDINGS = 16
_REMEMBERED_SHAPES = 1024
_IDLE_CALLS = 256  # a recording unused for this long gives way to a new shape
_PATIENCE = 16  # calls in a row that may find the arena taken before it is left to its tenant


class GraphCache:
    """The recordings of one parallel module."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._arena: Arena | None = None
        self._recordings: dict[Hashable, Recording] = {}
        self._calls = self._blocked = self._past_replays = 0
        self._has_warned = False

    @property
    def replays(self) -> int:
        lanes = self._arena.lanes.values() if self._arena else ()
        return self._past_replays + sum(lane.replays for lane in lanes)

    bytes = 0

    def applies_to(self, split: Split) -> bool:
        """Saved-tensor hooks and dispatch modes must see each operator, which a replay would hide."""
        observed = _torch.saved_tensor_hooks() is not None or _torch.is_being_watched() or torch.is_anomaly_enabled()
        return not observed and any(map(Lane.supports, split.devices))

    def step(self, split: Split, key: Hashable) -> Step:
        """``key`` holds everything that a graph bakes in. It is captured the second time that it is seen."""
        recording = self._look_up(key)
        if recording.calls < 2 or not recording.pays_off or not self._is_vacant():
            return Step(split)
        if not recording.stages and not self._make_room():
            return Step(split)
        if self._arena is None:
            try:
                with capturable():
                    self._arena = Arena(self._devices)
            except torch.OutOfMemoryError as error:
                recording.failure = describe_failure(error)
                self._give_up(recording.failure)
                return Step(split)
        return GraphedStep(split, self._arena, recording, self._give_up)

    def _look_up(self, key: Hashable) -> Recording:
        self._calls += 1
        recording = self._recordings[key] = self._recordings.pop(key, None) or Recording()
        recording.calls += 1
        recording.last_call = self._calls
        if len(self._recordings) > _REMEMBERED_SHAPES:
            del self._recordings[next(iter(self._recordings))]
        return recording

    def _is_vacant(self) -> bool:
        """An earlier forward may still be waiting for its backward, perhaps for ever."""
        self._blocked = self._blocked + 1 if self._arena and self._arena.tenants else 0
        if self._blocked > _PATIENCE:
            self._abandon_arena()
        return not self._blocked

    def _make_room(self) -> bool:
        for recording in self._recordings.values():
            if self._calls - recording.last_call > _IDLE_CALLS or not recording.pays_off:
                recording.stages = []
        return sum(bool(recording.stages) for recording in self._recordings.values()) < MOST_RECORDINGS

    def _abandon_arena(self) -> None:
        self._past_replays, self._arena, self._blocked = self.replays, None, 0
        for recording in self._recordings.values():
            recording.stages = []

    def _give_up(self, reason: str) -> None:
        self._abandon_arena()  # its pools and generators may have been left half way through the capture
        if not self._has_warned:
            self._has_warned = True
            message = (
                f"fxdp could not capture CUDA graphs for this input shape ({reason}), so it runs without them: "
                "the same result, more slowly. Pass cuda_graphs=False to skip the attempt."
            )
            warnings.warn(message, FxdpWarning, stacklevel=2)
