"""Telling whether the user can see the gradient of a result from the middle of a program."""

import weakref
from typing import Any

from torch import Tensor

from fxdp import _torch


class GivenResult:
    """An intermediate result as the user got it. It does not hold that tensor, to which a later one may be added.

    Attributes:
        alias: Leads to the node that made it, whatever is done to it in place.
    """

    def __init__(self, whole: Tensor, options: dict[str, Any]) -> None:
        self.alias, self.options = _torch.UNSAFE_VIEW(whole, whole.shape), options
        self._whole, self._node = weakref.ref(whole), whole.grad_fn
        with whole.register_hook(lambda _: None) as handle:  # later hooks join its table
            self.hooks = handle.hooks_dict_ref()

    @property
    def is_watched(self) -> bool:
        is_retained = (whole := self._whole()) is not None and whole.retains_grad
        return bool(is_retained or self.hooks or _has_hooks(self._node))


def _has_hooks(node: Any) -> bool:
    with node.register_prehook(lambda _: None) as before, node.register_hook(lambda *_: None) as after:
        return len(before.hooks_dict_ref()) + len(after.hooks_dict_ref()) > 2
