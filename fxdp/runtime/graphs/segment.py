"""One replica's part of one stage, as a forward and a backward CUDA graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.errors import FxdpError
from fxdp.runtime.buckets import is_plain
from fxdp.runtime.graphs.lane import Lane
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
    with _torch.without_autocast():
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
        used: Positions of the weights that backward leaves a gradient for.
    """

    def __init__(
        self,
        lane: Lane,
        body: Body,
        weights: Shards,
        trainable: Sequence[bool],
        owned: Shards,
        inputs: Sequence[Any],
        carried: Sequence[bool],
    ) -> None:
        self.lane = lane
        # A carried input is an earlier segment's static output, and is read in place.
        self._copied = [i for i, value in enumerate(inputs) if isinstance(value, Tensor) and not carried[i]]
        self._inputs = [
            value.detach().clone() if i in self._copied else _leaf(value, False) for i, value in enumerate(inputs)
        ]
        self._weight_count = len(weights)
        wanted = [*trainable, *map(is_differentiable, inputs)]

        def sources() -> list[Any]:
            return [_leaf(value, flag) for value, flag in zip([*weights, *self._inputs], wanted, strict=True)]

        def run(leaves: list[Any], buffers: Shards) -> Shards:
            return body(leaves[: len(weights)], buffers, leaves[len(weights) :])

        self.saved: set[int] = set()
        lane.warm_up(lambda: self._rehearse(run, sources(), owned))
        self._sources = sources()
        self._forward, self._roots = lane.capture(lambda: run(self._sources, owned))
        self.outputs = [output.detach() for output in self._roots]
        self.differentiable = [output.requires_grad for output in self._roots]
        self.used: list[int] = []
        self._backward: Any = None
        self._output_grads: list[Tensor | None] = []
        self._input_grads: list[Tensor | None] = []

    def _rehearse(self, run: Callable[[list[Any], Shards], Shards], leaves: list[Any], owned: Shards) -> None:
        storages = set()

        def note(tensor: Tensor) -> Tensor:
            storages.add(tensor.untyped_storage().data_ptr())
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            outputs = run(leaves, [buffer.clone() for buffer in owned])
        grads = differentiate(outputs, [torch.zeros_like(output) for output in outputs], leaves)
        if not all(grad is None or is_plain(grad) for grad in grads):
            raise FxdpError("a gradient is sparse")
        weights = leaves[: self._weight_count]
        self.saved = {i for i, weight in enumerate(weights) if weight.untyped_storage().data_ptr() in storages}

    def capture_backward(self, reached: Sequence[bool], slots: Mapping[int, Tensor]) -> None:
        """Capture backward from the ``reached`` outputs. It reuses the activations' memory, so it can run only once."""
        grads = [torch.empty_like(out) if flag else None for out, flag in zip(self.outputs, reached, strict=True)]

        def work() -> list[Tensor | None]:
            found = differentiate(self._roots, grads, self._sources)
            self.used = [position for position in slots if found[position] is not None]
            if self.used:
                _torch.copy_all([slots[position] for position in self.used], [found[i] for i in self.used])
            return found[self._weight_count :]

        self._backward, self._input_grads = self.lane.capture(work)
        self._output_grads = grads
        self._roots, self._sources = (), []

    def forward(self, inputs: Sequence[Any], seed: int | None) -> None:
        with torch.no_grad():
            for position in self._copied:
                self._inputs[position].copy_(inputs[position])
        self.lane.replay(self._forward, seed)

    def can_replay(self, grads: Sequence[Tensor | None]) -> bool:
        arrived = [grad is not None for grad in grads]
        return self._backward is not None and arrived == [grad is not None for grad in self._output_grads]

    def backward(self, grads: Sequence[Tensor | None]) -> None:
        for static, grad in zip(self._output_grads, grads, strict=True):
            if static is not None and grad is not None:
                static.copy_(grad)
        self.lane.replay(self._backward)

    def input_grads(self) -> list[Tensor | None]:
        """Only an earlier segment may be handed static memory: other gradients can reach the user."""
        return [
            grad.clone() if grad is not None and i in self._copied else grad for i, grad in enumerate(self._input_grads)
        ]


def _leaf(value: Any, requires_grad: bool) -> Any:
    """An alias without history or hooks, whose version later copies into the same memory do not touch."""
    return value.data.requires_grad_(requires_grad) if isinstance(value, Tensor) else value
