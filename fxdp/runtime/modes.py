"""Running one operator, block or autograd function the way the user's code asked.

The caller's grad and autocast modes are restored even after an error. Pickles refer to the names in this module, so
they must not move or change.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fxdp import _torch
from fxdp.devices.links import send
from fxdp.runtime.blame import as_replica, current_replica
from fxdp.runtime.kept_draws import are_draws_kept, checkpoint_contexts


class Mode(NamedTuple):
    """What the ``with`` blocks around an operator change; the defaults leave the caller's state alone."""

    grad: bool | None = None
    inference: bool | None = None
    autocasts: tuple[tuple[str, torch.dtype | None, bool], ...] = ()


class InMode:
    """A function, or a method by name, under a mode. Unlike switch nodes, it restores the state after an error."""

    def __init__(self, function: Callable | str, mode: Mode) -> None:
        self.function, self.mode = function, mode
        name = function if isinstance(function, str) else getattr(function, "__name__", "call")
        self.__name__ = f"{name.replace('.', '_')}_in_{'autocast' if mode.autocasts else 'no_grad'}"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if self.mode.inference is not None:
                stack.enter_context(torch.inference_mode(self.mode.inference))
            if self.mode.grad is not None:
                stack.enter_context(torch.set_grad_enabled(self.mode.grad))
            for kind, dtype, enabled in self.mode.autocasts:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            if isinstance(self.function, str):
                return getattr(args[0], self.function)(*args[1:], **kwargs)
            return self.function(*args, **kwargs)


def as_leaf(tensor: Tensor) -> Tensor:
    """``requires_grad_()`` on a result that needs no gradient so far."""
    return tensor.detach().requires_grad_()


class ProgramPart(nn.Module):
    """A module of fxdp's own, which the user's global module hooks must not see."""

    def __call__(self, *args: Any) -> Any:
        return super().__call__(*args) if _torch.has_forward_hooks(self) else self.forward(*args)


class Checkpointed(ProgramPart):
    """A block whose activations are recomputed in backward. Its first ``buffers`` arguments may change in place."""

    def __init__(self, body: nn.Module, buffers: int, draws: bool, stops_early: bool) -> None:
        super().__init__()
        self.body, self.buffers_written, self.draws, self.stops_early = body, buffers, draws, stops_early

    def forward(self, *args: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.body.forward(*args)
        # Checkpoint would refuse arguments that change, and does not save the tensors within a list.
        bound, (inputs, layout) = args[: self.buffers_written], _torch.tree_flatten(args[self.buffers_written :])

        def body(*leaves: Any) -> Any:
            return self.body.forward(*bound, *_torch.tree_unflatten(leaves, layout))

        options: dict[str, Any] = {"preserve_rng_state": self.draws}
        if self.draws and are_draws_kept.get():
            options = {"preserve_rng_state": False, "context_fn": checkpoint_contexts}
        return checkpoint(body, *inputs, use_reentrant=False, early_stop=self.stops_early, **options)


def apply_function(forward: nn.Module, backward: nn.Module, constant: tuple[int, ...], *args: Any) -> tuple:
    """A user's ``autograd.Function``, from the graphs of its two methods.

    ``forward`` returns its results and what it saves. ``constant`` lists the results that have no gradient.
    """
    return _TracedFunction.apply(forward, backward, constant, *args)


class _TracedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: nn.Module, backward: nn.Module, constant: tuple[int, ...], *args: Any) -> tuple:
        results, saved = forward.forward(*args)
        ctx.body, ctx.replica = backward, current_replica.get()
        ctx.devices = devices_of(args)
        save_values(ctx, saved)
        ctx.mark_non_differentiable(*(results[index] for index in constant))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        with as_replica(ctx.replica, ctx.body):
            return None, None, None, *beside_inputs(ctx.body.forward(*grads, *saved_values(ctx)), ctx.devices)


def devices_of(args: Sequence[Any]) -> list[torch.device | None]:
    return [arg.device if isinstance(arg, Tensor) else None for arg in args]


def beside_inputs(grads: Sequence[Any], devices: Sequence[torch.device | None]) -> tuple:
    """A custom function's gradients on the ``devices`` of its inputs, which in a pipeline may be several."""
    pairs = zip(grads, chain(devices, repeat(None)), strict=False)
    return tuple(
        send(grad, to) if to and isinstance(grad, Tensor) and grad.device != to else grad for grad, to in pairs
    )


def save_values(ctx: Any, values: Sequence[Any]) -> None:
    """Save tensors and numbers for backward. The tensors keep their history, which second derivatives need."""
    ctx.numbers = [None if isinstance(value, Tensor) else value for value in values]
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))


def saved_values(ctx: Any) -> list[Any]:
    return [number if tensor is None else tensor for tensor, number in zip(ctx.saved_tensors, ctx.numbers, strict=True)]
