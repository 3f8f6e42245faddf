"""The memory behind a lazy tensor and its views, and which part of a view each device has.

Nothing writes to the shards. A write gathers them first, and the whole is then the only copy.
"""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.costs import CostModel
from fxdp.devices.links import copy_into
from fxdp.devices.streams import Completion, default_streams, is_capturing
from fxdp.errors import FxdpError
from fxdp.runtime.lazy.sent import Placement, SentOperands

_IN_CAPTURE = (
    "This tensor is a result of fxdp that still lies in shards on several devices, and a CUDA graph cannot gather it. "
    "Call x.data_ptr() on it before the capture, or pass output_device= to fxdp.parallelize."
)


class Spreader(Protocol):
    """Serves the torch functions of one net's lazy results.

    Attributes:
        home: The device on which they seem to lie, and are gathered.
    """

    costs: CostModel
    home: torch.device
    operands: SentOperands

    def usual_placement(self, rows: int) -> Placement:
        """How the net splits a batch of so many rows."""

    def __call__(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run ``function`` on the shards of its lazy operands, or return ``NotImplemented``."""


class Geometry(NamedTuple):
    """Where a tensor lies in its storage, as ``as_strided`` takes it."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def memory_order(tensor: Tensor) -> list[int]:
    """The axes of a dense tensor from the slowest in memory to the fastest. Any other gets the usual order."""
    usual = list(range(tensor.dim()))
    if tensor.is_contiguous():
        return usual
    order = sorted(usual, key=tensor.stride().__getitem__, reverse=True)
    return order if tensor.permute(order).is_contiguous() else usual


def _in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A contiguous tensor whose axes are those of ``tensor`` in this order."""
    return (tensor if sorted(order) == list(order) else tensor.permute(*order)).contiguous()


class ShardedMemory:
    """The storage of a dense tensor, while each device holds some entries of one axis.

    The storage is a row of equal blocks, one for each index on the slower axes. Each device has a span of each block.

    Attributes:
        devices: The one on which it is gathered, and then those of the shards.
        geometry: That of the tensor that the shards make up.
        on_gather: Functions that are given the flat whole, once there is one.
    """

    def __init__(self, shards: Sequence[Tensor], dim: int, order: Sequence[int], spreader: Spreader) -> None:
        first, self.spreader = shards[0], spreader
        self._shard_devices = [shard.device for shard in shards]
        self.devices = tuple(dict.fromkeys([spreader.home, *self._shard_devices]))
        shape = [sum(shard.shape[dim] for shard in shards) if axis == dim else n for axis, n in enumerate(first.shape)]
        strides = [math.prod(shape[faster] for faster in order[order.index(axis) + 1 :]) for axis in range(len(shape))]
        self.geometry, self.length = Geometry(shape, strides, 0), math.prod(shape)
        self.nbytes = self.length * first.element_size()
        self.on_gather: list[Callable[[Tensor], None]] = []
        self._spans = [shard.shape[dim] * strides[dim] for shard in shards]
        self._block = sum(self._spans)
        self._shards: list[Tensor] | None = [_in_order(shard.detach(), order) for shard in shards]
        self._whole: tuple[Tensor, Completion] | None = None
        self._is_inference = torch.is_inference_mode_enabled()
        self._lock = threading.RLock()

    @property
    def is_gathered(self) -> bool:
        return self._shards is None

    def split_axis(self, view: Geometry) -> int | None:
        """The axis along which the devices share ``view``, if there is one. It may have only some of the entries."""
        steps = enumerate(zip(*view[:2], strict=True))
        in_block = [(stride, size, axis) for axis, (size, stride) in steps if size > 1 and stride % self._block]
        if not in_block or 0 in view.shape:
            return None
        *faster, (stride, size, axis) = sorted(in_block)
        first, start = divmod(view.offset % self._block, stride)
        is_in_entry = start + sum((own - 1) * step for step, own, _ in faster) < stride
        if not is_in_entry or (first + size) * stride > self._block or any(span % stride for span in self._spans):
            return None
        return axis if size * stride == self._block or self._is_worth_selecting(view, axis) else None

    def _is_worth_selecting(self, view: Geometry, axis: int) -> bool:
        """Whether a view of only some entries is so large that its functions will run on the shards."""
        costs, nbytes = self.spreader.costs, self.spanned_bytes(view, axis)
        return view.strides[axis] > 1 and nbytes > costs.plain_bytes and nbytes >= costs.lazy_function_bytes

    def spanned_bytes(self, view: Geometry, axis: int) -> int:
        """The size of the entries that ``view`` has any part of."""
        return self.nbytes * view.shape[axis] * view.strides[axis] // self._block

    def _ranges(self, view: Geometry, axis: int) -> list[tuple[int, int, int]]:
        """For each shard that takes part in ``view``: its number, how many entries it skips, and how many it has."""
        stride, ranges = view.strides[axis], []
        start = view.offset % self._block // stride
        is_whole = view.shape[axis] * stride == self._block  # which has the empty shards too
        for number, span in enumerate(self._spans):
            skipped, length = max(start, 0), span // stride
            if (count := min(start + view.shape[axis], length) - skipped) > 0 or is_whole:
                ranges.append((number, skipped, count))
            start -= length
        return ranges

    def placement(self, view: Geometry, axis: int) -> Placement:
        """The device and the length of each part of ``view``, whose `split_axis` is ``axis``."""
        return [(self._shard_devices[number], count) for number, _, count in self._ranges(view, axis)]

    def shards(self, view: Geometry, axis: int) -> list[Tensor] | None:
        """Each device's part of ``view``, whose `split_axis` is ``axis``; ``None`` once they have been gathered."""
        if (shards := self._shards) is None:
            return None
        parts, stride, blocks = [], view.strides[axis], view.offset // self._block
        for number, skipped, count in self._ranges(view, axis):
            shard, span = shards[number], self._spans[number]
            shape = [count if own == axis else size for own, size in enumerate(view.shape)]
            strides = [step if step % self._block else step // self._block * span for step in view.strides]
            offset = int(shard.storage_offset()) + blocks * span + skipped * stride + view.offset % stride
            parts.append(shard.as_strided(shape, strides, offset).detach())
        return parts

    def gather(self) -> Tensor:
        """The flat whole on the first device, made at the first call."""
        with self._lock:
            if self._whole is None:
                if is_capturing(self.devices):
                    raise FxdpError(_IN_CAPTURE)
                with _torch.without_dispatch_modes(), default_streams(self.devices):
                    self._whole = self._join(), Completion(self.devices[0])
                self._shards = None
                while self.on_gather:
                    self.on_gather.pop()(self._whole[0])
            return self._whole[0]

    def _join(self) -> Tensor:
        assert self._shards is not None
        with torch.inference_mode(self._is_inference), torch.no_grad():
            whole = self._shards[0].new_empty(self.length, device=self.devices[0])
            for place, shard in zip(whole.view(-1, self._block).split(self._spans, 1), self._shards, strict=True):
                copy_into(place, shard.view(place.shape))
        return whole

    def wait(self, for_any_stream: bool) -> None:
        """Order a read after the gather, which came later than any wait that the user's code has made for the result.

        An alias that is handed out can be read on any stream, so the host must wait for it.
        """
        if self._whole is not None:
            self._whole[1].wait(for_any_stream)
