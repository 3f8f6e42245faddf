"""One replica's part of a stage, or all replicas' part of a region, as a forward and a backward CUDA graph."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.links import copy_into
from fxdp.devices.naming import without_cached_casts
from fxdp.errors import FxdpError
from fxdp.runtime.buckets import is_plain
from fxdp.runtime.cuda_graphs.overlap import ArrivingWeights, GradientPacker, copy_pairs, leaves_behind
from fxdp.runtime.cuda_graphs.static_weights import ReplicaBucket, StaticWeights
from fxdp.runtime.data_edits import follow_edits
from fxdp.runtime.kept_draws import keeping_draws
from fxdp.runtime.shards import Shards

# Runs the stage on (each group's weights, owned buffers, inputs).
Body = Callable[[Sequence[Shards], Shards, Sequence[Any]], Shards]


class WeightGroup(NamedTuple):
    """One replica's weights from one store. ``awaited`` are the buckets in which they have yet to arrive.

    ``casts`` has, by position, the type of each weight that the body is given a fresh copy of.
    """

    weights: Shards
    trainable: Sequence[bool]
    buckets: Sequence[ReplicaBucket]
    awaited: Sequence[ReplicaBucket]
    casts: Mapping[int, torch.dtype]

    @classmethod
    def of(cls, store: StaticWeights, replica: int, trainable: Sequence[bool]) -> "WeightGroup":
        buckets = store.by_replica[replica]
        return cls(store.weights(replica), trainable, buckets, buckets if replica else (), store.casts)

    def leaves(self) -> list[Tensor]:
        """What backward gives gradients to. A copy's has its type, and no memory."""
        leaves = list(self.weights)
        for position, dtype in self.casts.items():
            leaves[position] = leaves[position].new_empty((), dtype=dtype).expand_as(leaves[position])
        return list(map(_leaf, leaves, self.trainable))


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
    """Make tensors that any later call may write, and keep autocast from caching a cast across captures."""
    grad = torch.is_grad_enabled()
    with without_cached_casts(), torch.inference_mode(False), torch.set_grad_enabled(grad):
        yield


class Segment:
    """A forward and a backward CUDA graph with their static tensors. Capturing computes nothing and changes no buffer.

    Attributes:
        outputs: Static memory that `forward` fills.
        differentiable: For each output, whether it has a gradient.
        saved: Positions of the weights that backward reads.
        weight_grads: On the first replica, the static gradients by weight.
        earlier_buffers: After `keep_buffers`, static copies of the buffers as forward found them.
    """

    def __init__(self, stream: Any, inputs: Sequence[Any], carried: Sequence[bool], owned: Shards) -> None:
        self.stream, self._owned = stream, owned
        # A carried input is an earlier segment's static output, and is read in place.
        self._copied = [i for i, value in enumerate(inputs) if isinstance(value, Tensor) and not carried[i]]
        self._inputs = [v.detach().clone() if i in self._copied else _leaf(v, False) for i, v in enumerate(inputs)]
        self._wanted = list(map(is_differentiable, inputs))
        self.outputs: list[Any] = []
        self.differentiable: list[bool] = []
        self.saved: set[int] = set()
        self._is_saved: list[bool] = []  # for each input, then each output
        self.weight_grads: dict[int, Tensor] = {}
        self.earlier_buffers: list[Any] = []
        self._forward: Any = None
        self._backward: Any = None
        self._output_grads: list[Any] = []
        self._input_grads: list[Any] = []
        self._history: tuple[list[list[Tensor]], list[Any], Shards] = [], [], ()  # weights, inputs and outputs
        self._groups: Sequence[WeightGroup] = ()

    def capture_forward(self, body: Body, groups: Sequence[WeightGroup], rehearses: bool) -> None:
        """Capture forward. If it ``rehearses``, forward and backward first run once, on copies of the buffers."""

        def leaves() -> tuple[list[list[Tensor]], list[Any]]:
            return [group.leaves() for group in groups], list(map(_leaf, self._inputs, self._wanted))

        def run(weights: list[list[Tensor]], owned: Shards, inputs: list[Any], wait: Callable) -> Shards:
            pairs = zip(weights, groups, strict=True)
            arriving = [ArrivingWeights(own, group.weights, group.casts, group.awaited, wait) for own, group in pairs]
            return body(arriving, owned, inputs)

        with keeping_draws():
            if rehearses:
                self.stream.warm_up(lambda: self._rehearse(partial(run, wait=lambda _: None), *leaves()))
            weights, inputs = leaves()
            with nullcontext() if rehearses else _noting_saved() as storages:
                self._forward, roots = self.stream.capture(
                    lambda: run(weights, self._owned, inputs, self.stream.wait_for)
                )
            if storages is not None:
                self._find_saved(storages, weights, [*inputs, *roots])
        self._history, self._groups = (weights, inputs, roots), groups
        self.outputs = [root.detach() for root in roots]
        self.differentiable = [root.requires_grad for root in roots]

    def keep_buffers(self, buffers: Shards) -> None:
        """From within the body, copy the buffers that it goes on to update, for a backward that runs it again."""
        if torch.is_grad_enabled():
            self.earlier_buffers = list(map(torch.empty_like, buffers))
            copy_pairs(zip(self.earlier_buffers, buffers, strict=True))

    def _find_saved(self, storages: Collection[int], groups: list[list[Tensor]], others: Sequence[Any]) -> None:
        def is_saved(value: Any) -> bool:
            return isinstance(value, Tensor) and value.untyped_storage().data_ptr() in storages

        self.saved = {position for position, weight in enumerate(chain.from_iterable(groups)) if is_saved(weight)}
        self._is_saved = list(map(is_saved, others))

    def _rehearse(self, body: Callable, groups: list[list[Tensor]], inputs: list[Any]) -> None:
        with _noting_saved() as storages:
            outputs = body(groups, [buffer.clone() for buffer in self._owned], inputs)
        self._find_saved(storages, groups, [*inputs, *outputs])
        weights = list(chain.from_iterable(groups))
        grads = differentiate(outputs, [torch.zeros_like(output) for output in outputs], [*weights, *inputs])
        if not all(grad is None or is_plain(grad) for grad in grads):
            raise FxdpError("a gradient is sparse")
        for given in (value for value in (*weights, *inputs) if isinstance(value, Tensor)):
            storages.pop(given.untyped_storage().data_ptr(), None)
        self.stream.expect(storages.values())

    def capture_backward(self, reached: Sequence[bool]) -> None:
        """Capture backward from the ``reached`` outputs. It reuses the activations' memory, so it runs only once."""
        groups, inputs, roots = self._history
        weights = list(chain.from_iterable(groups))
        leaves = leaves_behind([root for root, flag in zip(roots, reached, strict=True) if flag])
        packers = [
            GradientPacker(own, g.weights, g.buckets, leaves) for own, g in zip(groups, self._groups, strict=True)
        ]

        def work() -> tuple[list[Any], list[Any]]:
            grads = [torch.empty_like(root) if flag else None for root, flag in zip(roots, reached, strict=True)]
            found = differentiate(roots, grads, [*weights, *inputs])
            for packer in packers:
                packer.finish()
            return grads, found[len(weights) :]

        self._backward, (self._output_grads, self._input_grads) = self.stream.capture(work)
        starts = accumulate(map(len, groups), initial=0)
        self.weight_grads = {
            start + position: grad
            for start, packer in zip(starts, packers, strict=False)
            for position, grad in packer.loose.items()
        }

    def lend_memory(self) -> None:
        """Once all is captured, let other recordings use the same memory of the pool. They never run meanwhile."""
        self._history, self._groups = ([], [], ()), ()
        self.weight_grads = {position: self.stream.borrow(grad) for position, grad in self.weight_grads.items()}
        self._inputs = [value if i in self._copied else None for i, value in enumerate(self._inputs)]
        for tensors in (self.outputs, self.earlier_buffers, self._output_grads, self._input_grads):
            tensors[:] = [None if tensor is None else self.stream.borrow(tensor) for tensor in tensors]

    def buffers(self) -> list[Tensor]:
        """The static inputs, which it holds outside the pool."""
        return [self._inputs[position] for position in self._copied]

    def static_tensors(self, given: Sequence[Any] | None) -> list[tuple[Tensor, bool]]:
        """Its inputs and outputs in static memory, each with whether backward reads it. Carried ones are ``given``."""
        inputs = [self._inputs[i] if i in self._copied else given and given[i] for i in range(len(self._inputs))]
        pairs = zip([*inputs, *self.outputs], self._is_saved, strict=True)
        return [(value, is_saved) for value, is_saved in pairs if isinstance(value, Tensor)]

    def forward(self, inputs: Sequence[Any], seed: Any) -> list[Any]:
        """Replay forward. Returns the inputs for backward to keep, in which none is the caller's own memory."""
        kept = list(inputs)
        for position in self._copied:
            value, static = inputs[position], self._inputs[position]
            copy_into(static, value.detach() if value.requires_grad else value)
            follow_edits(value, [static])
            kept[position] = _with_history(static, value) if value.requires_grad else static
        self.stream.replay(self._forward, seed)
        return kept

    def can_replay(self, grads: Sequence[Tensor | None]) -> bool:
        arrived = [grad is not None for grad in grads]
        return self._backward is not None and arrived == [grad is not None for grad in self._output_grads]

    def backward(self, grads: Sequence[Tensor | None]) -> None:
        for static, grad in zip(self._output_grads, grads, strict=True):
            if grad is not None:
                static.copy_(grad)
        self.stream.replay(self._backward)

    def input_grads(self) -> list[Tensor | None]:
        """The inputs' gradients. They may reach the user, so only an earlier segment is handed static memory."""
        grads = enumerate(self._input_grads)
        return [grad.clone() if grad is not None and i in self._copied else grad for i, grad in grads]


@contextmanager
def _noting_saved() -> Iterator[dict[int, tuple[torch.device, int]]]:
    """Gives the device and the size of all memory that is saved for backward, by address."""
    storages: dict[int, tuple[torch.device, int]] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.device, tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield storages


def _with_history(static: Tensor, value: Tensor) -> Tensor:
    """The copy of ``value``, through which gradients reach it. The program may go on to overwrite ``value`` itself."""
    alias = _torch.UNSAFE_VIEW(value, value.shape)
    alias.data = static
    return alias


def _leaf(value: Any, requires_grad: bool) -> Any:
    """An alias without history or hooks, whose version later copies into the same memory do not touch."""
    return value.data.requires_grad_(requires_grad) if isinstance(value, Tensor) else value
