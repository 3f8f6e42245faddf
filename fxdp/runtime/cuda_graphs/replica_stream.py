"""One replica's stream, memory pool and random generator.

Call `ReplicaStream.claim` before writing to its static memory, and `ReplicaStream.join` before reading what a replay
wrote.
"""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch

from fxdp import _torch
from fxdp.devices.naming import as_current
from fxdp.devices.randomness import generator_of
from fxdp.runtime.cuda_graphs.workspace import lend_stream, pin_workspace

Result = TypeVar("Result")

_SMALL_BYTES = 2**20  # torch keeps smaller tensors in blocks of another kind


class Piece(NamedTuple):
    """One of the CUDA graphs that a capture has made, and the event that it waits for."""

    graph: torch.cuda.CUDAGraph
    after: torch.cuda.Event | None = None


class ReplicaStream:
    """Where one replica's CUDA graphs are captured and replayed.

    The stream touches only memory that they own. Everything else is copied in and out on the caller's
    stream, before `replay` and after `join`, so no allocation needs ``record_stream``.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.replays = 0
        self._is_running = False
        self.handle = lend_stream(device, self)
        self._caller = torch.cuda.current_stream(device)
        self._mark = torch.cuda.Event()
        self.pool_id = torch.cuda.graph_pool_handle()
        # CUDA graphs that share a generator share the memory that its seed is read from, and would race.
        self.generator = torch.Generator(device)
        self._pieces: list[Piece] = []  # during a capture
        self._first_block = self._pool_bytes = 0
        self._reserved: dict[str, int] = {}  # the allocator's counters when the pool was last measured
        self._is_pool_new = True
        # A pool cannot be used again once its last CUDA graph is gone.
        self._keeps_pool_alive = self.capture(lambda: None)

    @staticmethod
    def supports(device: torch.device) -> bool:
        """Whether CUDA graphs can be captured here. They need memory pools, which cudaMallocAsync lacks."""
        is_native = device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"
        return is_native and not torch.cuda.is_current_stream_capturing()

    def claim(self) -> None:
        """Order the caller's stream after whichever stream last used this replica's static memory."""
        if self._is_running:  # an error came between a replay and its join
            self.join()
        if not _torch.is_current_stream(self._caller):
            caller = torch.cuda.current_stream(self.device)
            caller.wait_stream(self._caller)
            self._caller = caller

    def warm_up(self, work: Callable[[], object]) -> None:
        """Let cuBLAS and cuDNN make their handles, plans and workspaces, which they cannot do in a capture."""
        if self._is_pool_new:
            torch.cuda.empty_cache()  # this stream cannot borrow what earlier calls left cached
        with self.entered():
            pin_workspace()
            work()
        torch.cuda.empty_cache()  # the pool cannot borrow what the warm-up left cached

    def expect(self, activations: Iterable[tuple[torch.device, int]]) -> None:
        """Start a new pool with one block for this device's activations, which come with their sizes.

        As backward frees them they merge, and a large gradient fits where it would have needed a block of its own.
        """
        if self._is_pool_new:
            self._first_block = sum(
                size for device, size in activations if device == self.device and size > _SMALL_BYTES
            )
            self._is_pool_new = False

    def start_pool(self) -> None:
        """In a capture, allocate the block that `expect` has asked for."""
        torch.empty(self._first_block, dtype=torch.uint8, device=self.device)
        self._first_block = 0

    def capture(self, work: Callable[[], Result]) -> tuple[list[Piece], Result]:
        pieces = self._pieces = []
        with self.entered(), without_collection():
            try:
                self._begin_piece()
                self.start_pool()
                result = work()
                self._end_piece()
            finally:
                self._pieces = []
                if torch.cuda.is_current_stream_capturing():
                    self.end_capture(pieces[-1].graph)
        return pieces, result

    def wait_for(self, event: torch.cuda.Event) -> None:
        """In a capture, have what follows wait for ``event``. The first wait comes before all of the capture.

        Each later wait ends the CUDA graph and begins another, so that the wait lies between two of them. If it lay
        within one, the driver would spread that graph over several hardware queues.
        """
        if self._pieces[-1].after:
            self._end_piece()
            self._begin_piece()
        self._pieces[-1] = self._pieces[-1]._replace(after=event)

    def _begin_piece(self) -> None:
        self._pieces.append(Piece(torch.cuda.CUDAGraph()))
        # In thread-local mode a DataLoader may go on pinning memory.
        self._pieces[-1].graph.capture_begin(self.pool_id, capture_error_mode="thread_local")

    def _end_piece(self) -> None:
        torch.zeros(1, device=self.device)  # torch warns of a CUDA graph that holds only views
        self.end_capture(self._pieces[-1].graph)

    def end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _torch.stop_allocating_to_pool(self.device, self.pool_id)
            raise

    @staticmethod
    def borrow(tensor: torch.Tensor) -> torch.Tensor:
        return _torch.without_ownership(tensor)

    def pool_bytes(self) -> int:
        """The size of its pool. That takes a slow snapshot, unless the device has reserved nothing since the last."""
        reserved = torch.cuda.memory_stats_as_nested_dict(self.device)["reserved_bytes"]["all"]
        if reserved != self._reserved:
            own = (part for part in torch.cuda.memory_snapshot() if part["segment_pool_id"] == self.pool_id)
            self._reserved, self._pool_bytes = reserved, sum(part["total_size"] for part in own)
        return self._pool_bytes

    def capacity(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def replay(self, pieces: list[Piece], seed: int | None = None) -> None:
        if seed is not None:
            self.generator.manual_seed(seed)
        self._start()
        with self.launching():
            for graph, event in pieces:
                if event:
                    event.wait(self.handle)
                graph.replay()
        self.replays += 1

    @contextmanager
    def launching(self) -> Iterator[None]:
        """Make this stream current for replays. ``torch.cuda.stream`` would take longer than a launch."""
        with as_current(self.device):
            torch.cuda.set_stream(self.handle)
            try:
                yield
            finally:
                torch.cuda.set_stream(self._caller)

    def mark(self) -> torch.cuda.Event:
        """An event after all that this stream has been given so far."""
        self._mark.record(self.handle)
        return self._mark

    def join(self) -> torch.cuda.Event:
        """Have the caller's stream wait for this one. Returns the event that it waits for."""
        self.follow(event := self.mark())
        return event

    def follow(self, event: torch.cuda.Event) -> None:
        event.wait(self._caller)
        self._is_running = False

    def caller_mark(self) -> torch.cuda.Event:
        """An event after all that the caller's stream has been given so far."""
        self._mark.record(self._caller)
        return self._mark

    def _start(self) -> None:
        self.caller_mark().wait(self.handle)
        self._is_running = True

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make its device, stream and generator the current ones."""
        with self._own_stream(), self._own_generator():
            yield

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        self._start()
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self.handle):
                yield
        finally:
            self.join()  # after an error too: the caller will free what the kernels are still reading

    @contextmanager
    def _own_generator(self) -> Iterator[None]:
        default = generator_of(self.device)
        users = default.graphsafe_get_state()
        default.graphsafe_set_state(self.generator)
        try:
            yield
        finally:
            default.graphsafe_set_state(users)


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector: destroying an old CUDA graph during a capture would invalidate it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
