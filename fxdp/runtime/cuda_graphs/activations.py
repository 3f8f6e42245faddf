"""The tensors that a captured forward saves for backward.

A backward that no CUDA graph serves runs the forward again, to get an autograd history. The weights may have changed by
then, so that run's saved tensors are overwritten with those of the replay, which still lie in static memory.
"""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.runtime.copies.later_edits import overwrite, rebind
from fxdp.runtime.history import SECOND_BACKWARD


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Place(NamedTuple):
    """Where a tensor lies. It does not keep that memory allocated, so that the backward CUDA graph can reuse it."""

    address: int
    nbytes: int
    device: torch.device
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: Any

    def tensor(self) -> Tensor:
        storage = _torch.storage_at(self.address, self.device, self.nbytes)
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


class Activations:
    """The places of the tensors that one run of a body has saved, in their order.

    Attributes:
        read: The addresses of those that a backward has read.
        freed: The numbers of those whose memory the backward CUDA graphs may reuse.
    """

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.places: list[_Place] = []
        self.read: set[int] = set()
        self.freed: set[int] = set()
        self._packed: list[weakref.ref] = []

    def recording(self) -> Any:
        """A context in which the body runs."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> Tensor:
        packed = tensor.detach()
        if tensor.numel():
            self._packed.append(weakref.ref(packed))
            storage, geometry = tensor.untyped_storage(), (tensor.shape, tensor.stride(), tensor.storage_offset())
            self.places.append(_Place(storage.data_ptr(), storage.nbytes(), tensor.device, tensor.dtype, *geometry))
        return packed

    def note_freed(self) -> None:
        """Once backward has been captured, note which tensors the history no longer holds."""
        self.freed, self._packed = {number for number, ref in enumerate(self._packed) if ref() is None}, []

    def _unpack(self, tensor: Tensor) -> Tensor:
        self.read.add(address(tensor))
        return tensor

    @property
    def addresses(self) -> set[int]:
        return {place.address for place in self.places}

    @contextmanager
    def restoring(
        self,
        weights: Sequence[Tensor],
        static_weights: Collection[int],
        check: Callable[[Sequence[int]], None],
        lost: Collection[int],
        assigned: Sequence[tuple[Tensor, Tensor]],
    ) -> Iterator[None]:
        """Give the tensors that the block saves the values that the replay has saved. Saved weights stay as they are.

        Args:
            weights: The user's weights that the block reads.
            static_weights: The addresses of the weights that the replay has read.
            check: Is given the positions of the ``weights`` that a backward is about to read, and may raise.
            lost: The numbers of the tensors that static memory no longer has. A backward that reads one raises.
            assigned: Tensors of the block, each with what the script has since assigned to its ``.data``. The block
                may add its results.
        """
        positions: dict[int, list[int]] = {}
        for position, weight in enumerate(weights):
            positions.setdefault(address(weight), []).append(position)
        saved: list[Tensor] = []
        # Only a tensor that is saved as an input follows an assignment. A strong reference would close a cycle.
        saved_inputs: list[tuple[weakref.ref, Tensor]] = []

        def pack(tensor: Tensor) -> tuple[Tensor, bool]:
            saved.extend([tensor.detach()] if tensor.numel() else [])
            packed = tensor.detach()
            if tensor.grad_fn is None or _torch.age_rank(tensor.grad_fn) != _torch.next_node_number() - 1:
                saved_inputs.append((weakref.ref(tensor), packed))
            return packed, tensor.numel() > 0 and len(saved) - 1 in lost

        def unpack(packed: tuple[Tensor, bool]) -> Tensor:
            tensor, is_lost = packed
            if is_lost:
                raise RuntimeError(SECOND_BACKWARD)
            check(positions.get(address(tensor), ()))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
        if len(saved) != len(self.places):  # other kernels have run, so the second run is right only for these weights
            check(range(len(weights)))
        pairs = zip(saved, self.places, strict=True) if len(saved) == len(self.places) else ()
        for tensor, place in (pair for number, pair in enumerate(pairs) if number not in lost):
            # Attention keeps its seed on the host unless it is captured, and has drawn the same one.
            is_alike = (tensor.device, tensor.dtype, tensor.shape) == (place.device, place.dtype, place.shape)
            is_static = tensor.device.type == self.device_type and place.address not in static_weights
            if is_alike and is_static and address(tensor) not in positions:
                overwrite(tensor, place.tensor())
        new_values = {id(tensor): new for tensor, new in assigned}
        following = [(packed, new_values[key]) for ref, packed in saved_inputs if (key := id(ref())) in new_values]
        for tensor, new in (*assigned, *following):
            rebind(tensor, new)
        saved.clear()
        saved_inputs.clear()
