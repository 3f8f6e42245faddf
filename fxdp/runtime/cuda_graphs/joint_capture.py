"""Capturing the work of several devices, so that no device draws random numbers in another's CUDA graph.

A captured kernel reads its seed from memory that torch fills at each replay. Releases of torch differ in which device
has that memory and which stream fills it, and all are right only for the device on which the capture began.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.naming import as_current
from fxdp.runtime.cuda_graphs.replica_stream import ReplicaStream


class JointCapture:
    """A capture in phases. In each, either one CUDA graph spans the devices, or each device has its own.

    Attributes:
        phases: The CUDA graphs of each phase, in the order of the streams.
        pinned: The host memory through which the CUDA graphs copy between devices.
    """

    def __init__(self, streams: Sequence[ReplicaStream]) -> None:
        self._streams, self._open = streams, ExitStack()
        self.phases: list[list[torch.cuda.CUDAGraph]] = []
        self.pinned: list[Tensor] = []

    def span(self) -> None:
        """Go on in one CUDA graph for all devices, in which they can exchange values."""
        if self.phases and len(self.phases[-1]) == 1:
            return
        self.close()
        self.phases.append([])
        lead, *others = self._streams
        for stream in others:  # torch gives a capture the pool of one device only
            self._open.enter_context(_torch.allocating_to_pool(stream.device, stream.pool_id))
        self._begin(lead, others)

    def separate(self) -> None:
        """Go on in one CUDA graph for each device, in which it can draw random numbers."""
        if len(self.phases[-1]) == len(self._streams):
            return
        self.close()
        self.phases.append([])
        for stream in self._streams:
            self._begin(stream, ())

    def close(self) -> None:
        """End the present phase."""
        self._open.close()

    def _begin(self, stream: ReplicaStream, followers: Sequence[ReplicaStream]) -> None:
        self.phases[-1].append(graph := torch.cuda.CUDAGraph())
        self._open.callback(_end, graph, stream, followers)
        with as_current(stream.device):
            # The relaxed mode lets this thread pin memory, and begin or end other captures meanwhile.
            graph.capture_begin(stream.pool_id, capture_error_mode="relaxed")
        for follower in followers:
            follower.handle.wait_stream(stream.handle)


def _end(graph: torch.cuda.CUDAGraph, stream: ReplicaStream, followers: Sequence[ReplicaStream]) -> None:
    with as_current(stream.device):
        if not torch.cuda.is_current_stream_capturing():  # it has failed to begin
            return
        try:
            # torch warns of an empty CUDA graph, and a stream cannot join through an event of an empty capture.
            for member in followers or [stream]:
                torch.zeros(1, device=member.device)
            for follower in followers:
                stream.handle.wait_stream(follower.handle)
        finally:
            stream.end_capture(graph)
