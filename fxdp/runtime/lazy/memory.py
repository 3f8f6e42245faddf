"""The memory behind a lazy tensor and its views, and which part of a view each device has."""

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

_IN_CAPTURE = (
    "This tensor is a result of fxdp that still lies in shards on several devices, and a CUDA graph cannot gather it. "
    "Call x.data_ptr() on it before the capture, or pass output_device= to fxdp.parallelize."
)


class Spreader(Protocol):
    """Serves the torch functions of one net's lazy results."""

    costs: CostModel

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


class ShardedMemory:
    """The storage of a dense tensor, while each device holds some entries of one axis.

    The storage is a row of equal blocks, one for each index on the slower axes. Each device has a span of each block.
    Nothing writes to the shards: a write gathers them first, and from then on the whole is the only copy.

    Attributes:
        geometry: That of the tensor that the shards make up.
        on_gather: Functions that are given the flat whole, once there is one.
    """

    def __init__(self, shards: Sequence[Tensor], dim: int, order: Sequence[int], spreader: Spreader) -> None:
        first, self.spreader = shards[0], spreader
        self.devices = tuple(shard.device for shard in shards)
        shape = [sum(shard.shape[dim] for shard in shards) if axis == dim else n for axis, n in enumerate(first.shape)]
        strides = [math.prod(shape[faster] for faster in order[order.index(axis) + 1 :]) for axis in range(len(shape))]
        self.geometry, self.length = Geometry(shape, strides, 0), math.prod(shape)
        self.nbytes = self.length * first.element_size()
        self.on_gather: list[Callable[[Tensor], None]] = []
        self._spans = [shard.shape[dim] * strides[dim] for shard in shards]
        self._block = sum(self._spans)
        self._shards: list[Tensor] | None = [shard.detach().permute(*order).contiguous() for shard in shards]
        self._whole: tuple[Tensor, Completion] | None = None
        self._is_inference = torch.is_inference_mode_enabled()
        self._lock = threading.RLock()

    @property
    def is_gathered(self) -> bool:
        return self._shards is None

    def split_axis(self, view: Geometry) -> int | None:
        """The axis along which the devices share ``view``, if there is one."""
        axes = [(axis, size, stride) for axis, (size, stride) in enumerate(zip(*view[:2], strict=True)) if size > 1]
        found = next(((axis, stride) for axis, size, stride in axes if size * stride == self._block), None)
        if found is None or 0 in view.shape or any(span % found[1] for span in self._spans):
            return None
        within_entry = sum((size - 1) * step for axis, size, step in axes if axis != found[0] and step % self._block)
        return found[0] if view.offset % self._block + within_entry < found[1] else None

    def lengths(self, stride: int) -> tuple[int, ...]:
        """How many entries each device has on a split axis with this stride."""
        return tuple(span // stride for span in self._spans)

    def shards(self, view: Geometry, axis: int) -> list[Tensor] | None:
        """Each device's part of ``view``, whose `split_axis` is ``axis``; ``None`` once they have been gathered."""
        if (shards := self._shards) is None:
            return None
        parts, (blocks, start) = [], divmod(view.offset, self._block)
        for shard, span in zip(shards, self._spans, strict=True):
            shape = [span // view.strides[axis] if own == axis else size for own, size in enumerate(view.shape)]
            strides = [step if step % self._block else step // self._block * span for step in view.strides]
            parts.append(shard.as_strided(shape, strides, int(shard.storage_offset()) + blocks * span + start).detach())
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
            whole = self._shards[0].new_empty(self.length)
            for place, shard in zip(whole.view(-1, self._block).split(self._spans, 1), self._shards, strict=True):
                copy_into(place, shard.view(place.shape))
        return whole

    def wait(self, for_any_stream: bool) -> None:
        """Order a read after the gather, which came later than any wait that the user's code has made for the result.

        An alias that is handed out can be read on any stream, so the host must wait for it.
        """
        if self._whole is not None:
            self._whole[1].wait(for_any_stream)
