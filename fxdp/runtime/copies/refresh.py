"""Bringing copies up to date when backward is about to read them.

However many nodes a `Refresh` is tied to, it runs once in each backward, before the first of them.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.concurrency.locks import ForkSafeLock
from fxdp.devices.streams import CallerStreams

_REFRESHING = ForkSafeLock()  # each device's backward has its own thread


class Refresh:
    """Some work that a backward must do first. ``tasks`` may grow until the call ends."""

    def __init__(self) -> None:
        self.tasks: list[Callable[[], None]] = []
        self.is_scheduled = False
        self._done_in: int | None = None

    def run_once(self, streams: CallerStreams) -> None:
        if self.tasks and self._done_in != _torch.backward_id():
            with streams.fenced(), _torch.without_torch_function():
                for task in self.tasks:
                    task()
            self._done_in = _torch.backward_id()


def refresh_before(results: Iterable[Tensor], refreshes: Sequence[Refresh], streams: CallerStreams) -> None:
    """Run ``refreshes`` when a backward reaches any of ``results``, each of which may have a backward of its own."""
    for node in {result.grad_fn for result in results} - {None}:
        node.register_prehook(functools.partial(_run, list(refreshes), streams))  # type: ignore[union-attr]
        for refresh in refreshes:
            refresh.is_scheduled = True


def _run(refreshes: list[Refresh], streams: CallerStreams, _: Any) -> None:
    with _REFRESHING.current:
        for refresh in refreshes:
            refresh.run_once(streams)
        if not _torch.backward_keeps_graph():
            refreshes.clear()  # or a loss that the script keeps would keep the copies alive


Rearrange = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def call_on_copies(
    function: Callable[[Sequence[Tensor]], Sequence[Tensor]],
    sources: Sequence[Tensor],
    copy: Rearrange,
    are_equal: bool = False,
) -> Sequence[Tensor]:
    """Return ``function(copy(sources))``, for a kernel that needs its operands in another layout on the same device.

    The copies are made again as part of the backward itself, so this also works within a CUDA graph. If the copies
    ``are_equal`` to their sources and only lie differently in memory, backward fills them without calling ``copy``.
    """
    results = function(copies := copy(sources))
    if not any(result.requires_grad for result in results) or _torch.is_being_watched():
        return results
    again = list if are_equal else copy
    return _CopyAgain.apply(again, [own.data for own in copies], [source.data for source in sources], *results)


class _CopyAgain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, copy: Rearrange, copies: list[Tensor], sources: list[Tensor], *results: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*copies, *sources)
        ctx.set_materialize_grads(False)
        ctx.copy, ctx.count = copy, len(copies)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = [tensor.data for tensor in ctx.saved_tensors]
        _torch.copy_all(saved[: ctx.count], list(ctx.copy(saved[ctx.count :])))
        return None, None, None, *grads
