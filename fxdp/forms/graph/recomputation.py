"""Checkpoints run a block again in backward. It must then be split as it was, so that it draws and saves the same."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

from fxdp import _torch
from fxdp.concurrency.variables import Assigned

Context = Callable[[], AbstractContextManager]

UNRECORDED: Any = object()

_replaying: ContextVar[dict[Hashable, Iterator] | None] = ContextVar("replaying", default=None)


class _Recomputation:
    """Takes the place of one checkpoint's recomputing function, and repeats the choices made in its forward."""

    def __init__(self, function: Callable) -> None:
        self.function = function
        self.choices: dict[Hashable, list] = defaultdict(list)
        self.context: Context = nullcontext

    def __call__(self, *args: Any) -> Any:
        with Assigned(_replaying, {key: iter(choices) for key, choices in self.choices.items()}), self.context():
            return self.function(*args)


def _recomputation_of(frame: Any) -> _Recomputation:
    if not isinstance(frame.recompute_fn, _Recomputation):
        frame.recompute_fn = _Recomputation(frame.recompute_fn)
    return frame.recompute_fn


def recall(key: Hashable) -> Any:
    """In a recomputation, what was chosen in forward at the same point; otherwise `UNRECORDED`."""
    choices = _replaying.get()
    return UNRECORDED if choices is None else next(choices.get(key, iter(())), UNRECORDED)


def record(key: Hashable, choice: Any) -> None:
    """Have each checkpoint that this call stands in `recall` the choice."""
    if _torch.saved_tensor_hooks() is not None and _replaying.get() is None:
        for frame in filter(None, map(_torch.checkpoint_of, _torch.saving_hooks())):
            _recomputation_of(frame).choices[key].append(choice)


def is_checkpointed() -> bool:
    return _torch.saved_tensor_hooks() is not None and any(map(_torch.checkpoint_of, _torch.saving_hooks()))


def resume_in_backward(context: Context, outer_hooks: int, replaces: bool = True) -> bool:
    """Have the blocks that this call stands in enter ``context`` when they run again.

    The first ``outer_hooks`` saved-tensor hooks are left out. Unless it ``replaces``, a block keeps a context that it
    has been given before. Returns false if an unknown hook may recompute.
    """
    if _torch.saved_tensor_hooks() is None or _replaying.get() is not None:
        return True
    hooks = [pack for pack in _torch.saving_hooks()[outer_hooks:] if not _only_stores(pack)]
    frames = list(map(_torch.checkpoint_of, hooks))
    for frame in filter(None, frames):
        if replaces or _recomputation_of(frame).context is nullcontext:
            _recomputation_of(frame).context = context
    return all(frames)


def _only_stores(pack: Callable) -> bool:
    return getattr(pack, "__qualname__", "").startswith("save_on_cpu.")


def resume_in_functions(context: Context) -> bool:
    """Have the ``backward`` of each custom autograd function around this call enter ``context``.

    Returns whether the call is part of such a function, as under ``use_reentrant=True``.
    """
    nodes = _torch.enclosing_functions()
    for node in filter(None, nodes):
        _torch.wrap_backward(node, context)
    return bool(nodes) or _torch.is_in_backward()
