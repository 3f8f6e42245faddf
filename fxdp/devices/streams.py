"""The caller's CUDA streams, for work that torch runs on another thread."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from fxdp import _torch


class CallerStreams:
    """The current stream of each GPU among ``devices``. A new thread starts on the default ones."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._streams = [torch.cuda.current_stream(device) for device in set(devices) if device.type == "cuda"]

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
