"""Telling whether the user can see the gradient of a result from the middle of a program."""

import weakref
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch


class GivenResult:
    """An intermediate result as the user got it. It does not hold that tensor, to which a later one may be added.

    Attributes:
        alias: Leads to the node that made it, whatever is done to it in place. It has its shape, but not its values.
    """

    def __init__(self, whole: Tensor, options: dict[str, Any]) -> None:
        self.alias, self.options = _torch.apply_directly(_Alias, whole), options
        self._whole, self._node = weakref.ref(whole), whole.grad_fn
        with whole.register_hook(lambda _: None) as handle:  # later hooks join its table
            self.hooks = handle.hooks_dict_ref()

    @property
    def is_held(self) -> bool:
        """Whether the user may still have it, and so may ask for its gradient."""
        return self._whole() is not None

    @property
    def is_watched(self) -> bool:
        is_retained = (whole := self._whole()) is not None and whole.retains_grad
        return bool(is_retained or self.hooks or _has_hooks(self._node))


class _Alias(torch.autograd.Function):
    """Passes a gradient on. A view would do the same, but that of a lazy tensor costs the host far more."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.empty_strided(whole.shape, (0,) * whole.dim(), dtype=whole.dtype, device=whole.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


def _has_hooks(node: Any) -> bool:
    with node.register_prehook(lambda _: None) as before, node.register_hook(lambda *_: None) as after:
        return len(before.hooks_dict_ref()) + len(after.hooks_dict_ref()) > 2
