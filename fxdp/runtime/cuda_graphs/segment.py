"""One part of a launch as a forward and a backward CUDA graph, with their static tensors.

Capturing computes nothing and changes no buffer, so a call whose capture fails can go on without CUDA graphs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.links import copy_into
from fxdp.devices.naming import without_cached_casts
from fxdp.errors import FxdpError
from fxdp.runtime.copies.record import copy_parts
from fxdp.runtime.cuda_graphs.activations import Activations, address
from fxdp.runtime.cuda_graphs.overlap import ArrivingWeights, GradientPacker, copy_pairs, leaves_behind
from fxdp.runtime.cuda_graphs.static_weights import StaticWeights
from fxdp.runtime.history import (
    Grads,
    are_batched,
    differentiate,
    independent_outputs,
    is_differentiable,
    leaves_a_head,
)
from fxdp.runtime.kept_draws import keeping_draws
from fxdp.runtime.launch.step import Body
from fxdp.runtime.shards import Shards
from fxdp.runtime.weights.buckets import is_plain


class Backward(NamedTuple):
    """The backward that a CUDA graph is captured for.

    Attributes:
        reached: For each output, whether it gets a gradient.
        keeps_activations: Another backward may follow, so this one must not reuse the activations' memory.
    """

    reached: Sequence[bool]
    keeps_activations: bool = False


@contextmanager
def capturable() -> Iterator[None]:
    """Make tensors that any later call may write, and keep autocast from caching a cast across captures."""
    grad = torch.is_grad_enabled()
    with without_cached_casts(), torch.inference_mode(False), torch.set_grad_enabled(grad):
        yield


class Segment:
    """The CUDA graphs of one part, which runs on the given ``replicas``.

    Args:
        carried: The positions of the inputs that are an earlier segment's static outputs, and are read in place.

    Attributes:
        outputs: Static memory that `forward` fills.
        differentiable: For each output, whether it has a gradient.
        read_weights: For each replica, the positions of the weights that backward reads.
        weight_grads: The first replica's static gradients, by weight. The others' lie in their buckets.
        earlier_buffers: Static copies of the owned buffers as forward found them, for a second run.
        independent: The outputs that can still have a backward after the captured one.
        leaves_a_head: Whether a backward with targets can still follow the captured one.
    """

    def __init__(
        self,
        stream: Any,
        weights: StaticWeights,
        replicas: Sequence[int],
        inputs: Sequence[Any],
        carried: Sequence[int],
        owned: Shards,
    ) -> None:
        self.stream, self._weights, self._replicas, self._owned = stream, weights, replicas, owned
        self._copied = [i for i, value in enumerate(inputs) if isinstance(value, Tensor) and i not in carried]
        self._inputs = [v.detach().clone() if i in self._copied else _leaf(v, False) for i, v in enumerate(inputs)]
        self._wanted = list(map(is_differentiable, inputs))
        self.outputs: list[Any] = []
        self.differentiable: list[bool] = []
        self.activations = Activations(weights.device.type)
        self.weight_addresses = {replica: list(map(address, weights.on(replica))) for replica in replicas}
        self.read_weights: dict[int, set[int]] = {}
        self.weight_grads: dict[int, Tensor] = {}
        self.earlier_buffers: list[Any] = []
        self.independent: set[int] = set()
        self.leaves_a_head = False
        self._is_saved: list[bool] = []  # for each input, then each output
        self._forward: Any = None
        self._backward: Any = None
        self._keeps_activations = False
        self._output_grads: list[Any] = []
        self._input_grads: list[Any] = []
        self._history: tuple[dict[int, list[Tensor]], list[Any], Shards] = {}, [], ()  # weights, inputs and outputs

    # --- Capturing ---

    def _leaves(self) -> tuple[dict[int, list[Tensor]], list[Any]]:
        """What stands for each replica's weights and for the inputs in one run, and gets their gradients."""
        weights = {replica: self._weights.leaves(replica) for replica in self._replicas}
        return weights, list(map(_leaf, self._inputs, self._wanted))

    def _arriving(self, leaves: Mapping[int, Shards], wait: Callable[[Any], None]) -> dict[int, Shards]:
        return {replica: ArrivingWeights(own, self._weights, replica, wait) for replica, own in leaves.items()}

    def warm_up(self, body: Body, expected: Callable[[], Backward | None]) -> None:
        """Run forward and backward once, on copies of the buffers. The backward is from all outputs, unless given."""
        with keeping_draws():
            self.stream.warm_up(partial(self._run_once, body, expected))

    def _run_once(self, body: Body, find_expected: Callable[[], Backward | None]) -> None:
        (weights, inputs), saved = self._leaves(), Activations(self.activations.device_type)
        with saved.recording():
            outputs = body(self._arriving(weights, lambda _: None), [own.clone() for own in self._owned], inputs)
        expected = find_expected()
        reached = [True] * len(outputs) if expected is None else expected.reached or [False] * len(outputs)
        grads = [torch.zeros_like(output) if flag else None for output, flag in zip(outputs, reached, strict=True)]
        found = differentiate(outputs, grads, [*chain(*weights.values()), *inputs])
        if not all(grad is None or is_plain(grad) for grad in found):
            raise FxdpError("a gradient is sparse")
        given = {*chain(*self.weight_addresses.values()), *(address(x) for x in inputs if isinstance(x, Tensor))}
        self.stream.expect({p.address: (p.device, p.nbytes) for p in saved.places if p.address not in given}.values())

    def capture_forward(self, body: Body) -> None:
        weights, inputs = self._leaves()

        def work() -> Shards:
            if torch.is_grad_enabled():
                self.earlier_buffers = list(map(torch.empty_like, self._owned))
                copy_pairs(zip(self.earlier_buffers, self._owned, strict=True))
            return body(self._arriving(weights, self.stream.wait_for), self._owned, inputs)

        with keeping_draws(), self.activations.recording():
            self._forward, roots = self.stream.capture(work)
        self._history, saved = (weights, inputs, roots), self.activations.addresses
        self.outputs = [root.detach() for root in roots]
        self.differentiable = [root.requires_grad for root in roots]
        self._is_saved = [isinstance(value, Tensor) and address(value) in saved for value in (*inputs, *roots)]
        self._find_read_weights(saved)

    def _find_read_weights(self, read: set[int]) -> None:
        for replica, addresses in self.weight_addresses.items():
            self.read_weights[replica] = {position for position, own in enumerate(addresses) if own in read}

    def capture_backward(self, expected: Backward) -> None:
        (weights, inputs, roots), reached = self._history, expected.reached
        self.independent, self.leaves_a_head = independent_outputs(roots, reached), leaves_a_head(roots, reached)
        self._keeps_activations = expected.keeps_activations or bool(self.independent)
        leaves = leaves_behind([root for root, flag in zip(roots, reached, strict=True) if flag])
        packers = {replica: GradientPacker(own, self._weights, replica, leaves) for replica, own in weights.items()}

        def work() -> tuple[list[Any], list[Any]]:
            grads = [torch.empty_like(root) if flag else None for root, flag in zip(roots, reached, strict=True)]
            sources = [*inputs, *chain(*weights.values())]
            found = differentiate(roots, grads, sources, retain_graph=self._keeps_activations)
            for packer in packers.values():
                packer.finish()
            return grads, found[: len(inputs)]

        self._backward, (self._output_grads, self._input_grads) = self.stream.capture(work)
        self.weight_grads = packers[0].loose if 0 in packers else {}
        self._find_read_weights(self.activations.read)

    def lend_memory(self) -> None:
        """Once all is captured, let other recordings use the same memory of the pool. They never run meanwhile."""
        self.activations.note_freed()
        self._history = {}, [], ()
        self.weight_grads = {position: self.stream.borrow(grad) for position, grad in self.weight_grads.items()}
        self._inputs = [value if i in self._copied else None for i, value in enumerate(self._inputs)]
        for tensors in (self.outputs, self.earlier_buffers, self._output_grads, self._input_grads):
            tensors[:] = [None if tensor is None else self.stream.borrow(tensor) for tensor in tensors]

    def buffers(self) -> list[Tensor]:
        """The static inputs, which it holds outside the pool."""
        return [self._inputs[position] for position in self._copied]

    # --- Replaying ---

    def static_tensors(self, given: Sequence[Any]) -> list[tuple[Tensor, bool]]:
        """Its inputs and outputs in static memory, each with whether backward reads it. Carried ones are ``given``."""
        inputs = [self._inputs[position] if position in self._copied else own for position, own in enumerate(given)]
        pairs = zip([*inputs, *self.outputs], self._is_saved, strict=True)
        return [(value, is_saved) for value, is_saved in pairs if isinstance(value, Tensor)]

    def forward(self, inputs: Sequence[Any], seed: Any) -> list[Any]:
        """Replay forward. Returns the inputs for backward to keep, in which none is the caller's own memory."""
        kept = list(inputs)
        for position in self._copied:
            value = inputs[position]
            (static,) = copy_parts(value, partial(_fill, self._inputs[position]))
            kept[position] = with_history(static, value) if value.requires_grad else static
        self.stream.replay(self._forward, seed)
        return kept

    def can_replay(self, grads: Grads, must_keep_activations: bool) -> bool:
        is_expected = [grad is None for grad in grads] == [grad is None for grad in self._output_grads]
        is_expected = is_expected and not are_batched(grads)
        return self._backward is not None and is_expected and self._keeps_activations >= must_keep_activations

    def backward(self, grads: Grads) -> None:
        for static, grad in zip(self._output_grads, grads, strict=True):
            if grad is not None:
                static.copy_(grad)
        self.stream.replay(self._backward)

    def input_grads(self) -> list[Tensor | None]:
        """The inputs' gradients. They may reach the user, so only an earlier segment is handed static memory."""
        grads = enumerate(self._input_grads)
        return [grad.clone() if grad is not None and i in self._copied else grad for i, grad in grads]


def _fill(static: Tensor, value: Tensor) -> list[Tensor]:
    copy_into(static, value.detach() if value.requires_grad else value)
    return [static]


def with_history(static: Tensor, value: Tensor) -> Tensor:
    """The copy of ``value``, through which gradients reach it. The program may go on to overwrite ``value`` itself."""
    alias = _torch.UNSAFE_VIEW(value, value.shape)
    alias.data = static
    return alias


def _leaf(value: Any, requires_grad: bool) -> Any:
    """An alias without history or hooks, whose version later copies into the same memory do not touch."""
    return value.data.requires_grad_(requires_grad) if isinstance(value, Tensor) else value
