"""A device's side streams, on which weights and gradients travel while the replicas compute.

Transfers begin with `open`. The caller's stream is current again after `release`, and may read what has arrived only
after `close`.
"""

import functools
from typing import Any

import torch

from fxdp import _torch

Event = Any


@functools.cache
def side_streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """One pair for all pools, as each stream keeps cached memory of its own. They go ahead of the replicas' streams."""
    return torch.cuda.Stream(device, priority=-2), torch.cuda.Stream(device, priority=-2)


class TransferStreams:
    """One stream for each direction, so that a device can pass one bucket on while it receives the next.

    torch runs a copy between GPUs on the sender's current stream, and has the receiver's wait before and after.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._inbound, self._outbound = side_streams(device)
        self._caller = torch.cuda.current_stream(device)
        self._mark = torch.cuda.Event()

    def event(self) -> Event:
        """An event that a CUDA graph can record or wait for on behalf of streams outside it."""
        event = torch.cuda.Event(external=True)
        event.record(self._inbound)  # waiting for an event that was never recorded would not be captured
        return event

    def open(self) -> None:
        """Start after all that the caller's stream has been given so far."""
        if not _torch.is_current_stream(self._caller):
            self._caller = torch.cuda.current_stream(self.device)
        self._mark.record(self._caller)
        self._mark.wait(self._inbound)
        self._mark.wait(self._outbound)

    def sending(self, after: Event) -> None:
        after.wait(self._outbound)
        torch.cuda.set_stream(self._outbound)

    def receiving(self, *after: Event) -> None:
        for event in after:
            event.wait(self._inbound)
        torch.cuda.set_stream(self._inbound)

    def received(self, event: Event) -> None:
        event.record(self._inbound)

    def release(self) -> None:
        """Make the caller's stream current again. This changes the current device, as the two above do."""
        torch.cuda.set_stream(self._caller)

    def close(self) -> None:
        """Have the caller's stream wait for the transfers."""
        for stream in (self._inbound, self._outbound):
            self._mark.record(stream)
            self._mark.wait(self._caller)
