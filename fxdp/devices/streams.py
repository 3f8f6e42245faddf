"""CUDA streams, for work that is done on another thread or at a later time than the caller asked for it."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from fxdp import _torch

_WITHOUT_STREAMS = ("cpu", "vdev")


class CallerStreams:
    """The current stream of each GPU among ``devices``. A new thread starts on the default ones."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._streams = [torch.cuda.current_stream(device) for device in set(devices) if device.type == "cuda"]

    def are_current(self) -> bool:
        return all(map(_torch.is_current_stream, self._streams))

    def hand_over(self, tensors: Sequence[Tensor]) -> "CallerStreams":
        """The streams that are current now. They wait for these, and may use ``tensors`` until those are freed."""
        for stream in self._streams:
            if not _torch.is_current_stream(stream):
                current = torch.cuda.current_stream(stream.device)
                current.wait_stream(stream)
                for tensor in tensors:
                    if tensor.device == stream.device:
                        tensor.record_stream(current)
        return CallerStreams(stream.device for stream in self._streams)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make these streams current. This also changes the current device."""
        with ExitStack() as stack:
            for stream in self._streams:
                stack.enter_context(torch.cuda.stream(stream))
            yield

    @contextmanager
    def fenced(self) -> Iterator[None]:
        """Order a backward with the caller's streams on all devices, where autograd would do so for only one."""
        others = [stream for stream in self._streams if not _torch.is_current_stream(stream)]
        pairs = [(stream, torch.cuda.current_stream(stream.device)) for stream in others]
        for callers, current in pairs:
            current.wait_stream(callers)
        try:
            yield
        finally:
            for callers, current in pairs:
                callers.wait_stream(current)


def is_capturing(devices: Iterable[torch.device]) -> bool:
    """Whether work on ``devices`` goes into a CUDA graph that is being captured."""
    return any(device.type == "cuda" for device in devices) and torch.cuda.is_current_stream_capturing()


@functools.cache
def _default_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.default_stream(device)


def are_default_streams(devices: Iterable[torch.device]) -> bool:
    """Whether the work that this thread gives to ``devices`` goes to their default streams."""
    return all(
        _torch.is_current_stream(_default_stream(device)) if device.type == "cuda" else device.type in _WITHOUT_STREAMS
        for device in devices
    )


@contextmanager
def default_streams(devices: Iterable[torch.device]) -> Iterator[None]:
    """Make the default stream of each GPU among ``devices`` its current one."""
    with ExitStack() as stack:
        for device in devices:
            if not are_default_streams([device]):
                stack.enter_context(torch.cuda.stream(_default_stream(device)))
        yield


class Completion:
    """The point that the current stream of ``device`` has been given work up to."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self, on_the_host: bool) -> None:
        """Have the current stream, or else the host, wait for it. A CUDA graph's capture begins with a full wait."""
        if (event := self._event) is None or torch.cuda.is_current_stream_capturing():
            return
        if on_the_host:
            event.synchronize()
        if event.query():
            self._event = None
        else:
            event.wait(torch.cuda.current_stream(self._device))
