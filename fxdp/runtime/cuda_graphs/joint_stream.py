"""One CUDA graph across several devices. Separate ones cannot exchange values, as their waits bind at launch."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxdp.devices import links
from fxdp.devices.naming import CPU, as_current
from fxdp.devices.randomness import seeded
from fxdp.errors import FxdpError
from fxdp.runtime.cuda_graphs.joint_capture import JointCapture
from fxdp.runtime.cuda_graphs.replica_stream import Piece, ReplicaStream, without_collection
from fxdp.runtime.cuda_graphs.workspace import pin_workspace

Result = TypeVar("Result")


class JointStream:
    """The streams of distinct devices as one. The first launches the CUDA graph; the others join it by events.

    Captured work must copy between devices with `send`, and draw random numbers only inside `drawing`.
    """

    def __init__(self, streams: Sequence[ReplicaStream]) -> None:
        self._streams, (self._lead, *self._others) = streams, streams
        self._capture: JointCapture | None = None
        self._is_running = self._is_warming_up = False
        for first, second in itertools.combinations(streams, 2):
            has_direct_link(first.device, second.device)  # this tests the link, which cannot be done in a capture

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
            offsets = [stream.generator.get_offset() for stream in self._others]
            try:
                self._is_warming_up = True
                work()
            finally:
                self._is_warming_up = False
            if offsets != [stream.generator.get_offset() for stream in self._others]:
                raise FxdpError("it draws random numbers where tracing saw none, as a custom backward can")
        torch.cuda.empty_cache()

    def expect(self, activations: Iterable[tuple[torch.device, int]]) -> None:
        activations = list(activations)
        for stream in self._streams:
            stream.expect(activations)

    def capture(self, work: Callable[[], Result]) -> tuple[JointCapture, Result]:
        capture = JointCapture(self._streams)
        with self._entered(), without_collection():
            try:
                self._capture = capture
                capture.span()
                for stream in self._streams:
                    stream.start_pool()
                result = work()
            finally:
                self._capture = None
                capture.close()
        return capture, result

    @contextmanager
    def drawing(self, device: torch.device) -> Iterator[None]:
        """Let the work inside draw random numbers on ``device``. That work must not call `send`."""
        self.separate()
        # In a warm-up these draws leave the generator as it was, so that any other draw shows.
        with seeded(device, 0 if self._is_warming_up else None):
            yield

    @staticmethod
    def wait_for(event: torch.cuda.Event) -> None:
        event.wait()

    def replay(self, captured: JointCapture, seeds: Mapping[torch.device, int] | None = None) -> None:
        (first,), *later = captured.phases
        if seeds:  # each replay advances its generator, so the phases draw what ordinary operators would
            for stream in self._streams:
                stream.generator.manual_seed(seeds[stream.device])
        for stream in self._others:
            stream.caller_mark().wait(self._lead.handle)
        self._is_running = True
        self._lead.replay([Piece(first)])
        with ExitStack() as stack:
            for stream in self._streams if later else ():
                stack.enter_context(stream.launching())
            for graphs in later:
                self._replay_phase(graphs)

    def _replay_phase(self, graphs: Sequence[torch.cuda.CUDAGraph]) -> None:
        """Launch a phase's CUDA graphs between the earlier and the later work of the first stream."""
        others = self._others[: len(graphs) - 1]
        start = self._lead.mark()
        for stream in others:
            start.wait(stream.handle)
        try:
            for graph in graphs:
                graph.replay()
        finally:
            for stream in others:
                stream.mark().wait(self._lead.handle)

    def join(self) -> None:
        finished = self._lead.join()
        for stream in self._others:
            stream.follow(finished)
        self._is_running = False

    def send(self, value: Tensor, device: torch.device, **options: Any) -> Tensor:
        """`links.send`, by a way that a CUDA graph can hold."""
        if self._capture and value.device != device:
            self._capture.span()
            if not has_direct_link(value.device, device):
                return _ThroughHost.apply(value, device, self).to(options.get("dtype") or value.dtype)
        return links.send(value, device, **options)

    def separate(self) -> None:
        """In a capture, go on in one CUDA graph for each device, until the next `send`."""
        if self._capture:
            self._capture.separate()

    def _span(self) -> None:
        if self._capture:
            self._capture.span()

    def send_between_phases(self, value: Tensor, device: torch.device, **options: Any) -> Tensor:
        """`send`, whose backward also has a CUDA graph to itself, between those of each device."""
        if not (self._capture and value.requires_grad and torch.is_grad_enabled()):
            return self.send(value, device, **options)
        # Autograd makes the alias's stream wait for the copy's before it calls a hook, while they are in one capture.
        alias: Any = torch.ops.aten.alias.default(value)
        alias.grad_fn.register_prehook(lambda _: self.separate())
        sent: Any = self.send(alias, device, **options)
        sent.grad_fn.register_prehook(lambda _: self._span())
        return sent

    def through_host(self, value: Tensor, device: torch.device) -> Tensor:
        assert self._capture is not None
        self._capture.pinned.append(buffer := torch.empty_like(value, device=CPU, pin_memory=True))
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
