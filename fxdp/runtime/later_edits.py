"""Passing on the edits through ``.data`` that a script makes to a call's inputs and results before its backward."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.concurrency.locks import ForkSafeLock
from fxdp.devices.links import copy_into
from fxdp.devices.streams import CallerStreams
from fxdp.runtime.fingerprint import Fingerprinter
from fxdp.runtime.lazy.tensor import memory_of, plain, split_axis
from fxdp.runtime.weight_store import is_worth_comparing

# Gives the parts of a tensor that its copies were made from.
Cut = Callable[[Tensor], Sequence[Tensor]]

_UPDATING = ForkSafeLock()  # each device's backward has its own thread


def overwrite(target: Tensor, value: Tensor) -> None:
    """Copy past autograd, also into an expanded view."""
    once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    copy_into(target.data[once], value[once])


class Copy(NamedTuple):
    """A copy of one part of a tensor.

    Attributes:
        if_saved: Gives its memory for as long as backward may read that.
        further: The copies that were made of it in turn.
    """

    if_saved: Callable[[], Tensor | None]
    further: list["Copies"]


class Copies(NamedTuple):
    cut: Cut
    parts: list[Copy]

    @property
    def are_saved(self) -> bool:
        return any(part.if_saved() is not None or any(own.are_saved for own in part.further) for part in self.parts)

    def refill(self, source: Tensor) -> None:
        for value, (if_saved, further) in zip(self.cut(source), self.parts, strict=True):
            if (target := if_saved()) is not None and (target.shape, target.dtype) == (value.shape, value.dtype):
                overwrite(target, value)
            for copies in further:
                copies.refill(value)


class Original:
    """A tensor of which backward reads copies. Only its contents can show an edit through ``.data``."""

    def __init__(self, tensor: Tensor, version: int, copies: Copies) -> None:
        self._tensor, self._known_version, self._copies = tensor.detach(), version, copies
        self._contents = _Contents()
        self._checked_in: int | None = None
        if split_axis(tensor) is None:
            self._contents.watch(plain(self._tensor))
        else:  # nobody can edit it while it lies in shards
            memory_of(tensor).on_gather.append(self._contents.watch)  # type: ignore[arg-type]

    def pass_on(self, backward: int) -> None:
        """Refill the copies, unless it is unchanged or was overwritten openly, which one device's backward refuses."""
        is_due, self._checked_in = self._checked_in != backward, backward
        may_differ = (
            is_due and split_axis(self._tensor) is None and _torch.versions([self._tensor]) == [self._known_version]
        )
        if may_differ and self._copies.are_saved and self._contents.have_changed():
            self._copies.refill(plain(self._tensor))


class _Contents:
    """Tells whether some memory has changed. Little is sooner sent than compared, and always counts as changed."""

    def __init__(self) -> None:
        self._take: Callable[[], Tensor] | None = None
        self._fingerprint: Any = None

    def watch(self, memory: Tensor) -> None:
        if memory.numel() and is_worth_comparing(memory.nbytes, memory.device):
            self._take = functools.partial(Fingerprinter(), [memory])
            self._fingerprint = self._take()

    def have_changed(self) -> bool:
        if self._take is None:
            return True
        earlier, self._fingerprint = self._fingerprint, self._take()
        return not torch.equal(earlier, self._fingerprint)


def guard(originals: Sequence[Original], nodes: Iterable[Any], devices: Iterable[torch.device]) -> None:
    """Pass edits on when backward reaches any of ``nodes``."""
    streams = CallerStreams(devices)
    for node in nodes:
        node.register_prehook(functools.partial(_pass_on, list(originals), streams))


def _pass_on(originals: list[Original], streams: CallerStreams, _: Any) -> None:
    with _UPDATING.current, streams.fenced(), torch.no_grad(), _torch.without_torch_function():
        for original in originals:
            original.pass_on(_torch.backward_id())
        if not _torch.backward_keeps_graph():
            originals.clear()  # or a loss that the script keeps would keep them alive
