"""One call of compiled code as an autograd node, which serves every backward that the uncompiled code would.

The compiled backward runs only if exactly the outputs that it was compiled for get a gradient, and neither a second
derivative nor a batch of gradients is asked for. Otherwise the uncompiled code runs again with the same random numbers.
"""

import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.naming import Autocast
from fxdp.devices.randomness import generator_of
from fxdp.devices.streams import is_capturing
from fxdp.errors import FxdpError
from fxdp.runtime.history import (
    SECOND_BACKWARD,
    Grads,
    aliased,
    are_batched,
    differentiate,
    is_differentiable,
    unwanted,
)
from fxdp.runtime.unreached import skip_hooks_of_leaves

_LARGEST_ROUNDING = 0.05  # the relative difference between compiled and uncompiled results in half precision


class CompiledCall:
    """One call of a chunk's compiled code.

    Attributes:
        left_out: The positions of the differentiable outputs that the compiled backward does not start from.

    Args:
        on_rerun: Is shown the gradients of a backward that the compiled code cannot serve.
    """

    def __init__(
        self, compiled: Callable, uncompiled: Callable, device: torch.device, on_rerun: Callable[[Grads], None]
    ) -> None:
        self._compiled, self._uncompiled, self._device, self._on_rerun = compiled, uncompiled, device, on_rerun
        self._autocast, self._generator = Autocast.current(device), generator_of(device)
        self._random_state: Any = None if is_capturing([device]) else self._generator.get_state()
        self._is_freed = False

    def __call__(self, args: Sequence[Any], buffers: Collection[int], differentiable: Sequence[bool]) -> tuple:
        """The outputs, of which those that are ``differentiable`` in the uncompiled code have a history.

        ``buffers`` has the positions of the arguments that the code updates.
        """
        self._args, self._updated, self.differentiable = args, buffers, differentiable
        leaves = [arg.detach().requires_grad_() if is_differentiable(arg) else arg for arg in args]
        self._leaves = list(filter(is_differentiable, leaves))
        self.outputs = self._compiled(*leaves)
        self._versions = _torch.versions(self.outputs)
        self.left_out = {at for at, own in enumerate(self.outputs) if differentiable[at] and not own.requires_grad}
        outputs = _Compiled.apply(self, *filter(is_differentiable, args))
        return tuple(_Keeping.apply(self, own) if at in self.left_out else own for at, own in enumerate(outputs))

    def backward(self, grads: Grads) -> Grads:
        arrived, expected = [grad is not None for grad in grads], [output.requires_grad for output in self.outputs]
        if not any(arrived):
            return [None] * len(self._leaves)
        if arrived == expected and not (self._is_freed or torch.is_grad_enabled() or are_batched(grads)):
            self._is_freed = not _torch.backward_keeps_graph()
            with _torch.without_donated_buffers():
                return differentiate(self.outputs, grads, self._leaves, retain_graph=not self._is_freed)
        if self._random_state is None:  # the error ends the capture, and the call goes on without CUDA graphs
            raise FxdpError("the backward reaches other outputs than it was compiled for")
        self._on_rerun(grads)
        sources, outputs = self._rerun()
        return differentiate(outputs, grads, sources, create_graph=torch.is_grad_enabled())

    def _rerun(self) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Run the uncompiled code. Returns what stands for the differentiable arguments in it, and its outputs."""
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(self._autocast.on(self._device))
            stack.callback(self._generator.set_state, self._generator.get_state())
            self._generator.set_state(self._random_state)
            args = [
                arg.clone() if position in self._updated else aliased(arg) for position, arg in enumerate(self._args)
            ]
            outputs = self._uncompiled(*args)
        is_unwritten = map(operator.eq, _torch.versions(self.outputs), self._versions)
        if any(flag and _differ(*pair) for flag, *pair in zip(is_unwritten, self.outputs, outputs, strict=True)):
            raise FxdpError(
                "This backward needs other gradients than compile=True has compiled, so fxdp ran the forward again, "
                "but got other results. Call backward before you change the model's weights, or pass compile=False."
            )
        return list(filter(is_differentiable, args)), outputs


def _differ(compiled: Tensor, uncompiled: Tensor) -> bool:
    if not compiled.is_floating_point():
        return False
    first, second = (value.detach().float().nan_to_num(0, 0, 0) for value in (compiled, uncompiled))
    return bool((first - second).norm() > _LARGEST_ROUNDING * second.norm() + 1e-4)


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: CompiledCall, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.kept, ctx.call = call, weakref.ref(call)
        ctx.unreached = {position for position, flag in enumerate(call.differentiable) if flag}
        ctx.set_materialize_grads(False)
        outputs = tuple(output.detach() for output in call.outputs)
        ctx.mark_non_differentiable(*(own for own, flag in zip(outputs, call.differentiable, strict=True) if not flag))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if (call := ctx.call()) is None or not ctx.unreached:
            raise RuntimeError(SECOND_BACKWARD)
        found = call.backward(grads)
        # The outputs that it has not reached may have a backward of their own, and so may the weights that it skips.
        if not (_torch.backward_keeps_graph() or unwanted(ctx.next_functions)):
            ctx.unreached -= {position for position, grad in enumerate(grads) if grad is not None}
            ctx.kept = None if ctx.unreached <= call.left_out else call
        skip_hooks_of_leaves(ctx, found)
        return None, *found


class _Keeping(torch.autograd.Function):
    """Keeps a call alive for as long as one output's history, so that a loss which the user keeps need not hold it."""

    @staticmethod
    def forward(ctx: Any, call: CompiledCall, output: Tensor) -> Tensor:
        ctx.kept = call
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        return None, grad
