"""One CUDA graph across several devices. Separate ones cannot exchange values, as their waits bind at launch."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices import links
from fxdp.devices.naming import CPU, as_current
from fxdp.errors import FxdpWarning
from fxdp.runtime.cuda_graphs.replica_stream import Piece, ReplicaStream, without_collection
from fxdp.runtime.cuda_graphs.workspace import pin_workspace

Result = TypeVar("Result")


class JointStream:
    """The streams of distinct devices as one. The first launches the CUDA graph; the others join it by events."""

    def __init__(self, streams: Sequence[ReplicaStream]) -> None:
        self._streams, (self._lead, *self._others) = streams, streams
        self._pinned: list[Tensor] | None = None  # during a capture
        self._is_running = False
        self._seeders: dict[ReplicaStream, Any] = {}

    borrow = staticmethod(ReplicaStream.borrow)

    def claim(self) -> None:
        if self._is_running:  # an error came between a replay and its join
            self.join()
        for stream in self._streams:
            stream.claim()

    def warm_up(self, work: Callable[[], object]) -> None:
        torch.cuda.empty_cache()
        with self._entered():
            for stream in self._streams:
                with as_current(stream.device):
                    pin_workspace()
            work()
        torch.cuda.empty_cache()

    def expect(self, activations: Iterable[tuple[torch.device, int]]) -> None:
        activations = list(activations)
        for stream in self._streams:
            stream.expect(activations)

    def capture(self, work: Callable[[], Result]) -> tuple[Any, Result]:
        graph, lead, pinned = torch.cuda.CUDAGraph(), self._lead, list[Tensor]()
        with self._entered(), without_collection(), ExitStack() as pools:
            for stream in self._others:  # torch gives a capture the generator and the pool of one device only
                with as_current(stream.device):
                    graph.register_generator_state(stream.generator)
                pools.enter_context(_torch.allocating_to_pool(stream.device, stream.pool_id))
            try:
                self._pinned = pinned
                graph.capture_begin(lead.pool_id, capture_error_mode="relaxed")  # in which memory may be pinned
                for stream in self._others:
                    stream.handle.wait_stream(lead.handle)
                for stream in self._streams:
                    stream.start_pool()
                result = work()
            finally:
                self._pinned = None
                if torch.cuda.is_current_stream_capturing():
                    self._end_capture(graph)
        return ([Piece(graph)], pinned), result

    @staticmethod
    def wait_for(event: torch.cuda.Event) -> None:
        event.wait()

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            for stream in self._others:
                torch.zeros(1, device=stream.device)  # a stream cannot join through an event of an empty capture
                self._lead.handle.wait_stream(stream.handle)
        finally:
            self._lead.end_capture(graph)

    def replay(self, captured: Any, seeds: Mapping[torch.device, int] | None = None) -> None:
        for stream in self._others:
            if seeds:
                self._seed(stream, seeds[stream.device])
            stream.caller_mark().wait(self._lead.handle)
        self._is_running = True
        self._lead.replay(captured[0], seeds[self._lead.device] if seeds else None)

    def _seed(self, stream: ReplicaStream, seed: int) -> None:
        """Write a device's seed ahead of a replay, which writes it on that device's stream and does not wait."""
        if stream not in self._seeders:
            self._seeders[stream] = stream.capture(lambda: torch.rand(1, device=stream.device))[0]
        stream.replay(self._seeders[stream], seed)
        stream.replays -= 1
        stream.join()
        stream.generator.manual_seed(seed)

    def join(self) -> None:
        finished = self._lead.join()
        for stream in self._others:
            stream.follow(finished)
        self._is_running = False

    def send(self, value: Tensor, device: torch.device, **options: Any) -> Tensor:
        """`links.send`, by a way that a CUDA graph can hold."""
        if self._pinned is None or value.device == device or has_direct_link(value.device, device):
            return links.send(value, device, **options)
        return _ThroughHost.apply(value, device, self).to(options.get("dtype") or value.dtype)

    def through_host(self, value: Tensor, device: torch.device) -> Tensor:
        assert self._pinned is not None
        self._pinned.append(buffer := torch.empty_like(value, device=CPU, pin_memory=True))
        buffer.copy_(value, non_blocking=True)
        torch.cuda.current_stream(device).wait_stream(torch.cuda.current_stream(value.device))
        return buffer.to(device, non_blocking=True)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            for stream in reversed(self._streams):
                stack.enter_context(stream.entered())
            yield


class _ThroughHost(torch.autograd.Function):
    """Copies through pinned memory. Without peer access, torch's copy of an expandable segment cannot be captured."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, device: torch.device, stream: JointStream) -> Tensor:
        ctx.source, ctx.stream = value.device, stream
        return stream.through_host(value, device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.stream.through_host(grad, ctx.source), None, None


@functools.cache
def has_direct_link(first: torch.device, second: torch.device) -> bool:
    directions = (first, second), (second, first)
    return all(torch.cuda.can_device_access_peer(*pair) and links.is_sound(*pair) for pair in directions)


def spanning_fault(devices: Sequence[torch.device]) -> str | None:
    """What fails in a small CUDA graph across ``devices``, or ``None``. The user's generators are untouched."""
    for pair in itertools.combinations(devices, 2):
        has_direct_link(*pair)  # which tests the link, as cannot be done in a capture
    try:
        with torch.no_grad(), _torch.without_autocast():
            return _try_spanning(devices)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return str(error).partition("\n")[0]


def _try_spanning(devices: Sequence[torch.device]) -> str | None:
    stream = JointStream([ReplicaStream(device) for device in devices])
    inputs = [torch.zeros(256, device=device) for device in devices]

    def exchange() -> tuple[list[Tensor], list[Tensor]]:
        total = torch.stack([stream.send(2 * part, devices[0]) for part in inputs]).sum(0)
        return [stream.send(total, device) + 1 for device in devices], [torch.rand_like(part) for part in inputs]

    graph, (sums, noise) = stream.capture(exchange)
    draws = set()
    for step in (1, 2):
        for index, part in enumerate(inputs):
            part.fill_(step + index)
        stream.replay(graph, {device: step * len(devices) + index for index, device in enumerate(devices)})
        stream.join()
        if any(set(part.tolist()) != {1 + 2 * sum(range(step, step + len(devices)))} for part in sums):
            return "a test sum came out wrong"
        draws |= {tuple(part.tolist()) for part in noise}
    return None if len(draws) == 2 * len(devices) else "random numbers repeat"


@functools.cache
def can_span(devices: tuple[torch.device, ...]) -> bool:
    """Whether one CUDA graph can span these distinct GPUs. It is tested once, with a warning if not."""
    if len(devices) > 1 and (fault := spanning_fault(devices)):
        message = (
            f"A CUDA graph cannot span these GPUs ({fault}), so fxdp launches the work between two exchanges by "
            "itself: the same result, more slowly. `fxdp doctor` tests the machine."
        )
        warnings.warn(message, FxdpWarning, stacklevel=2)
        return False
    return True
