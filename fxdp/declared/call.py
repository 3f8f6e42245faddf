"""The target of the node that stands for one call of declared code."""

import re
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fxdp import _torch, tree
from fxdp.concurrency.variables import Assigned
from fxdp.declared import registry
from fxdp.declared.arguments import Copies, Operand, fill
from fxdp.declared.counts import estimated_factors
from fxdp.declared.registry import Declaration
from fxdp.devices.naming import as_current
from fxdp.errors import FxdpError

_recorder: ContextVar[Callable | None] = ContextVar("recorder", default=None)


def recording(recorder: Callable) -> Assigned:
    """Have a `DeclaredCall` on fake tensors pass itself and its operands to ``recorder``, which gives the results."""
    return Assigned(_recorder, recorder)


class UnexpectedResult(FxdpError):
    """Declared code has done something else on a shard than the trace assumed. The call is to be made again."""


class SizeOf(NamedTuple):
    """A multiple of one size of an operand, or of the operand itself if ``axis`` is ``None``."""

    position: int
    axis: int | None
    times: int = 1


@dataclass(frozen=True)
class Result:
    """One tensor that a call returns.

    Attributes:
        shape: Its sizes, if a probe has shown them.
        axis: Its batch axis.
        operand: The position of the argument that it is, if the code changes that in place and returns it.
    """

    shape: tuple[int | SizeOf, ...]
    dtype: torch.dtype
    requires_grad: bool
    axis: int
    operand: int | None = None

    def shape_for(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        def resolve(size: SizeOf) -> Any:
            operand = operands[size.position]
            return size.times * (operand if size.axis is None else operand.shape[size.axis])

        return tuple(resolve(size) if isinstance(size, SizeOf) else size for size in self.shape)


@dataclass(frozen=True)
class Behaviour:
    """What one kind of call does.

    Attributes:
        returned: What it returns, with an `Operand` for each of the ``results``.
        written: The positions of the operands that it changes in place.
        draws: Whether it draws random numbers.
        fake: A function of the same arguments that gives the results for fake tensors. It takes a probe's place.
    """

    returned: Any
    results: tuple[Result, ...]
    written: tuple[int, ...] = ()
    draws: bool = False
    fake: Callable | None = None


def take_apart(returned: Any) -> tuple[Any, list[Tensor]]:
    """``returned`` with an `Operand` in the place of each tensor, and those tensors."""
    tensors: list[Tensor] = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        tensors.append(leaf)
        return Operand(len(tensors) - 1)

    return tree.map_leaves(take, returned), tensors


class DeclaredCall:
    """Calls declared code on one shard. It takes the operands one by one, and returns a tuple of the new tensors.

    Args:
        template: The positional and the keyword arguments, with stand-ins for the operands.
        axes: The declared batch axis of each operand, else ``None``.
        dense: The positions of the operands that are contiguous for the whole batch, and so must be in a shard.
        kind: The key of its probe, if it had one.
    """

    def __init__(
        self,
        declaration: Declaration,
        template: tuple[tuple, dict[str, Any]],
        axes: Sequence[int | None],
        dense: Sequence[int],
        behaviour: Behaviour,
        kind: Hashable = None,
    ) -> None:
        self.declaration, self.axes, self.behaviour = declaration, tuple(axes), behaviour
        self._template, self._dense, self._kind = template, tuple(dense), kind
        self.__name__ = re.sub(r"[^0-9A-Za-z]+", "_", declaration.name).strip("_") + "_per_sample"

    @property
    def new_results(self) -> list[Result]:
        return [result for result in self.behaviour.results if result.operand is None]

    @property
    def is_traceable(self) -> bool:
        """Whether Inductor can compile it along with the nodes around it."""
        return self.declaration.is_replayable or self.behaviour.fake is self.declaration.function

    def __call__(self, *operands: Any) -> tuple[Tensor, ...]:
        first = self._first(operands)
        if not _torch.is_fake(first):
            if first.shape[next(axis for axis in self.axes if axis is not None)] == 0:
                return self.fake_results(operands)  # a mask has selected nothing in this shard
            with as_current(first.device):  # a kernel is launched on the current device
                return self._run(operands)
        if get_proxy_mode() is not None:
            if self.is_traceable:
                return self._run(operands)
            raise FxdpError(f"{self.declaration.name} is declared with fxdp.per_sample, and so cannot be traced.")
        recorder = _recorder.get()
        return recorder(self, operands) if recorder else self.fake_results(operands)

    def _first(self, operands: Sequence[Any]) -> Tensor:
        return next(operand for operand, axis in zip(operands, self.axes, strict=True) if axis is not None)

    def _run(self, given: Sequence[Any]) -> tuple[Tensor, ...]:
        operands, copies = list(given), Copies()
        for position in self._dense:
            operands[position] = operands[position].contiguous()
        args, kwargs = fill(self._template, operands, copies)
        with self.declaration.context():
            returned, tensors = take_apart(self.declaration.function(*args, **kwargs))
        results = self.behaviour.results
        if not (self.behaviour.fake or self._is_as_probed(returned, tensors, operands)):
            self._give_up("the shapes of its results depend on the values in its arguments")
        if key := copies.changed_key():
            self._give_up(f"it sets {key}, which all shards would share")
        for position in self.behaviour.written:
            if operands[position] is not given[position]:
                given[position].copy_(operands[position])
        new = (tensor for tensor, result in zip(tensors, results, strict=True) if result.operand is None)
        return tuple(tensor.contiguous() for tensor in new)

    def _is_as_probed(self, returned: Any, tensors: list[Tensor], operands: Sequence[Any]) -> bool:
        return returned == self.behaviour.returned and all(
            (tensor.shape, tensor.dtype) == (result.shape_for(operands), result.dtype)
            for tensor, result in zip(tensors, self.behaviour.results, strict=True)
        )

    def _give_up(self, reason: str) -> None:
        """End this call. The next trace probes at its exact sizes, or does without the declaration if this one did."""
        declaration = self.declaration
        if declaration.is_irregular:
            declaration.probes[self._kind] = reason
        declaration.is_irregular = True
        registry.outdate_traces()
        raise UnexpectedResult(f"{declaration.name} did not do on a shard what it did when fxdp tried it")

    def fake_results(self, operands: Sequence[Any]) -> tuple[Tensor, ...]:
        """Tensors without values that are like the results, with a history where those have one."""
        if self.behaviour.fake:
            args, kwargs = fill(self._template, operands, Copies())
            return tuple(tensor.contiguous() for tensor in tree.tensors(self.behaviour.fake(*args, **kwargs)))
        device = self._first(operands).device
        trained = [operand for operand in operands if isinstance(operand, Tensor) and operand.requires_grad]

        def make(shape: Sequence[Any], dtype: torch.dtype, requires_grad: bool) -> Tensor:
            made = torch.empty(shape, dtype=dtype, device=device)
            return made + trained[0].sum().abs().to(device, dtype) if requires_grad and trained else made

        for result in self.behaviour.results:
            if result.operand is not None:
                operands[result.operand].copy_(make(result.shape_for(operands), result.dtype, result.requires_grad))
        return tuple(make(own.shape_for(operands), own.dtype, own.requires_grad) for own in self.new_results)

    def factors(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        """The sizes whose product is its number of multiply-adds, as its declaration counts them or by estimate."""
        if self.declaration.multiply_adds:
            args, kwargs = fill(self._template, operands, Copies())
            return (self.declaration.multiply_adds(*args, **kwargs),)
        first, axis = self._first(operands), next(axis for axis in self.axes if axis is not None)
        whole = [own for own, dim in zip(operands, self.axes, strict=True) if dim is None and isinstance(own, Tensor)]
        return estimated_factors(first, axis, whole)
