"""Skipping the hooks of tensors that get no gradient.

On one device, backward does not reach such a tensor. An autograd node that stands for many operators does reach it, and
autograd would then call its hooks with ``None``. So each such node calls `skip_hooks_of_leaves` with its results.
"""

from collections.abc import Callable, Iterable, MutableMapping
from functools import partial
from typing import Any

from torch import Tensor

from fxdp import _torch
from fxdp.runtime.history import nodes_from


def skip_hooks_of_leaves(node: Any, grads: Iterable[Tensor | None]) -> None:
    """Call `skip_hooks` for the leaves behind each input that gets no gradient from ``node``.

    ``grads`` has an entry for each tensor that the node was given.
    """
    missing = [position for position, grad in enumerate(grads) if grad is None]
    edges = node.next_functions if missing else ()
    behind = {edges[position][0] for position in missing} - {None}
    for own in nodes_from(behind):
        skip_hooks(getattr(own, "variable", None))


def skip_hooks(tensor: Tensor | None) -> None:
    """In this backward, call the hooks of ``tensor`` only if it gets a gradient from elsewhere."""
    if tensor is None:
        return
    with _torch.without_torch_function():
        on_gradient, after_accumulation = _torch.gradient_hook_tables(tensor)
        skip_calls_with_none(on_gradient)
        if after_accumulation:
            arrived: list[bool] = []
            _torch.after_backward(tensor.register_hook(lambda grad: arrived.append(grad is not None)).remove)
            _guard(after_accumulation, lambda _: all(arrived[-1:]))


def skip_calls_with_none(hooks: MutableMapping[int, Callable] | None) -> None:
    """In this backward, call the hooks in one tensor's table only with a real gradient."""
    _guard(hooks or {}, lambda grad: grad is not None)


def _guard(hooks: MutableMapping[int, Callable], is_due: Callable[[Any], bool]) -> None:
    for key, hook in hooks.items():
        # register_multi_grad_hook counts on a call for each node that runs.
        if getattr(hook, "__module__", None) != "torch.autograd.graph" and getattr(hook, "func", None) is not _call_if:
            hooks[key] = guarded = partial(_call_if, is_due, hook)
            _torch.after_backward(partial(_restore, hooks, key, guarded))


def _call_if(is_due: Callable[[Any], bool], hook: Callable, value: Any) -> Any:
    return hook(value) if is_due(value) else None


def _restore(hooks: MutableMapping[int, Callable], key: int, guarded: partial) -> None:
    if hooks.get(key) is guarded:
        hooks[key] = guarded.args[1]
