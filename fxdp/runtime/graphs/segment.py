"""One replica's part of one stage, as a forward and a backward CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.errors import FxdpError
from fxdp.runtime.buckets import is_plain
from fxdp.runtime.data_edits import follow_edits
from fxdp.runtime.graphs.lane import Lane
from fxdp.runtime.graphs.overlap import ArrivingWeights, GradientPacker
from fxdp.runtime.graphs.store import Parcel
from fxdp.runtime.links import copy_into
from fxdp.runtime.shards import Shards

# Runs the stage on (weights, owned buffers, inputs).
Body = Callable[[Shards, Shards, Sequence[Any]], Shards]


def is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def differentiate(outputs: Shards, grads: Sequence[Tensor | None], sources: Sequence[Any], **options: bool) -> list:
    """For each source its gradient, or ``None``. Outputs whose entry in ``grads`` is ``None`` take no part."""
    pairs = [(out, grad) for out, grad in zip(outputs, grads, strict=True) if grad is not None and out.requires_grad]
    wanted = [source for source in sources if is_differentiable(source)]
    if not pairs or not wanted:
        return [None] * len(sources)
    roots, seeds = zip(*pairs, strict=True)
    # In this thread, since cuBLAS would make a second workspace for another.
    with _torch.without_autocast(), torch.autograd.set_multithreading_enabled(False):
        found = iter(torch.autograd.grad(roots, wanted, seeds, allow_unused=True, **options))
    return [next(found) if is_differentiable(source) else None for source in sources]


@contextmanager
def capturable() -> Iterator[None]:
    """Make tensors that any later call may write, and keep autocast from caching a cast across graphs."""
    grad, cached = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


class Segment:
    """The graphs and their static tensors. Capturing computes nothing and changes no buffer.

    Attributes:
        outputs: Static memory that `forward` fills.
        differentiable: For each output, whether it has a gradient.
        saved: Positions of the weights that backward reads.
        weight_grads: On the first replica, the static gradients by weight.
    """

    def __init__(self, lane: Lane, inputs: Sequence[Any], carried: Sequence[bool], owned: Shards) -> None:
        self.lane, self._owned = lane, owned
        # A carried input is an earlier segment's static output, and is read in place.
        self._copied = [i for i, value in enumerate(inputs) if isinstance(value, Tensor) and not carried[i]]
        self._inputs = [v.detach().clone() if i in self._copied else _leaf(v, False) for i, v in enumerate(inputs)]
        self._wanted = list(map(is_differentiable, inputs))
        self.outputs: list[Any] = []
        self.differentiable: list[bool] = []
        self.saved: set[int] = set()
        self.weight_grads: dict[int, Tensor] = {}
        self._forward: Any = None
        self._backward: Any = None
        self._output_grads: list[Any] = []
        self._input_grads: list[Any] = []
        self._history: tuple[list[Tensor], list[Any], Shards] = [], [], ()  # weights, inputs and outputs

    def capture_forward(
        self, body: Body, weights: Shards, trainable: Sequence[bool], awaited: Sequence[Parcel]
    ) -> None:
        def leaves() -> tuple[list[Tensor], list[Any]]:
            return list(map(_leaf, weights, trainable)), list(map(_leaf, self._inputs, self._wanted))

        self.lane.warm_up(lambda: self._rehearse(body, *leaves()))
        own, inputs = leaves()
        self._forward, roots = self.lane.capture(lambda: body(ArrivingWeights(own, awaited), self._owned, inputs))
        self._history = own, inputs, roots
        self.outputs = [root.detach() for root in roots]
        self.differentiable = [root.requires_grad for root in roots]

    def _rehearse(self, body: Body, weights: list[Tensor], inputs: list[Any]) -> None:
        storages: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            outputs = body(weights, [buffer.clone() for buffer in self._owned], inputs)
        grads = differentiate(outputs, [torch.zeros_like(output) for output in outputs], [*weights, *inputs])
        if not all(grad is None or is_plain(grad) for grad in grads):
            raise FxdpError("a gradient is sparse")
        self.saved = {i for i, weight in enumerate(weights) if weight.untyped_storage().data_ptr() in storages}
        for given in (value for value in (*weights, *inputs) if isinstance(value, Tensor)):
            storages.pop(given.untyped_storage().data_ptr(), None)
        self.lane.expect(storages.values())

    def capture_backward(self, reached: Sequence[bool], parcels: Sequence[Parcel]) -> None:
        """Capture backward from the ``reached`` outputs. It reuses the activations' memory, so it runs only once."""
        weights, inputs, roots = self._history
        packer = GradientPacker(weights, parcels, [root for root, flag in zip(roots, reached, strict=True) if flag])

        def work() -> tuple[list[Any], list[Any]]:
            grads = [torch.empty_like(root) if flag else None for root, flag in zip(roots, reached, strict=True)]
            found = differentiate(roots, grads, [*weights, *inputs])
            packer.finish()
            return grads, found[len(weights) :]

        self._backward, (self._output_grads, self._input_grads) = self.lane.capture(work)
        self.weight_grads = packer.loose

    def lend_memory(self) -> None:
        """Once all is captured, let other recordings use the same memory of the pool. They never run meanwhile."""
        self._history = [], [], ()
        self.weight_grads = {position: self.lane.borrow(grad) for position, grad in self.weight_grads.items()}
        self._inputs = [value if i in self._copied else None for i, value in enumerate(self._inputs)]
        for tensors in (self.outputs, self._output_grads, self._input_grads):
            tensors[:] = [None if tensor is None else self.lane.borrow(tensor) for tensor in tensors]

    def buffers(self) -> list[Tensor]:
        """What it holds outside the pool."""
        return [self._inputs[position] for position in self._copied]

    def forward(self, inputs: Sequence[Any], seed: int | None) -> list[Any]:
        """Returns the inputs for backward to keep, in which none is the caller's own memory."""
        kept = list(inputs)
        for position in self._copied:
            value, static = inputs[position], self._inputs[position]
            copy_into(static, value.detach() if value.requires_grad else value)
            follow_edits(value, [static])
            kept[position] = value if value.requires_grad else static
        self.lane.replay(self._forward, seed)
        return kept

    def can_replay(self, grads: Sequence[Tensor | None]) -> bool:
        arrived = [grad is not None for grad in grads]
        return self._backward is not None and arrived == [grad is not None for grad in self._output_grads]

    def backward(self, grads: Sequence[Tensor | None]) -> None:
        for static, grad in zip(self._output_grads, grads, strict=True):
            if grad is not None:
                static.copy_(grad)
        self.lane.replay(self._backward)

    def input_grads(self) -> list[Tensor | None]:
        """Only an earlier segment may be handed static memory: other gradients can reach the user."""
        grads = enumerate(self._input_grads)
        return [grad.clone() if grad is not None and i in self._copied else grad for i, grad in grads]


def _leaf(value: Any, requires_grad: bool) -> Any:
    """An alias without history or hooks, whose version later copies into the same memory do not touch."""
    return value.data.requires_grad_(requires_grad) if isinstance(value, Tensor) else value
