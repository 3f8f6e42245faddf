"""Finding the edits through ``.data`` that a script makes to a call's inputs and results before its backward.

Only a tensor's contents show such an edit. A large tensor is compared by its fingerprint, and a small one is simply
copied again.

An assignment to ``.data`` reaches the operators that have saved that very tensor as an input, but not those that have
saved a view of it, or saved it as their result. Assigning to the ``.data`` of its copies has just that effect.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.costs import CostModel
from fxdp.devices.links import copy_into, send
from fxdp.runtime.lazy.memory import Geometry
from fxdp.runtime.lazy.tensor import memory_of, plain, split_axis
from fxdp.runtime.weights.fingerprint import Fingerprinter
from fxdp.runtime.weights.store import SeenBackwards

# Gives the parts of a tensor that its copies were made from.
Cut = Callable[[Tensor], Sequence[Tensor]]


def overwrite(target: Tensor, value: Tensor) -> None:
    """Copy ``value`` into ``target`` without autograd seeing it. The target may be an expanded view."""
    once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    copy_into(target.data[once], value[once])


def rebind(target: Tensor, value: Tensor) -> None:
    """Give ``target`` new memory with the contents of ``value``."""
    target.data = send(value.detach(), target.device, copy=True)


def is_rebound(tensor: Tensor, earlier: Tensor) -> bool:
    """Whether ``tensor`` has been given other memory for the same shape since its alias ``earlier`` was made."""
    has_moved = tensor is not earlier and tensor.data_ptr() != earlier.data_ptr()
    return has_moved and (tensor.shape, tensor.dtype) == (earlier.shape, earlier.dtype)


class Copy(NamedTuple):
    """A copy of one part of a tensor.

    Attributes:
        if_saved: Gives its memory for as long as backward may read that.
        further: The copies that were made of it in turn.
        view: Gives it, if it is only a view of the tensor. That sees edits by itself, but no assignments.
    """

    if_saved: Callable[[], Tensor | None]
    further: list["CopyTree"]
    view: Callable[[], Tensor | None]


class CopyTree(NamedTuple):
    """The copies of the parts of one tensor, and the copies of those."""

    cut: Cut
    parts: list[Copy]

    @property
    def are_saved(self) -> bool:
        return any(part.if_saved() is not None or any(own.are_saved for own in part.further) for part in self.parts)

    def refill(self, source: Tensor, rebinds: bool = False) -> None:
        for value, (if_saved, further, view) in zip(self.cut(source), self.parts, strict=True):
            target = view() if rebinds and if_saved() is None else if_saved()
            if target is not None and (target.shape, target.dtype) == (value.shape, value.dtype):
                (rebind if rebinds else overwrite)(target, value)
            for copies in further:
                copies.refill(value, rebinds)


class Original:
    """A tensor of the user's, of which backward reads copies."""

    def __init__(self, tensor: Tensor, version: int, copies: CopyTree, costs: CostModel) -> None:
        self._known_version, self._copies, self.contents = version, copies, _Contents(costs.compared_bytes)
        self._data: Tensor | None = None
        # A tensor with a history may lead to the very node that holds this object, and would never be freed.
        self._tensor: Callable[[], Tensor | None] = (lambda: tensor) if tensor.is_leaf else weakref.ref(tensor)
        if split_axis(tensor) is None:
            self._versioned = self._data = plain(tensor.detach())
            self.contents.watch(self._data)
        else:  # nobody can edit it while it lies in shards, so those are not kept alive
            self._versioned = _torch.plain_alias(tensor)
            memory_of(tensor).on_gather.append(self._watch_gathered)  # type: ignore[arg-type]

    def _watch_gathered(self, whole: Tensor) -> None:
        self._data = whole.as_strided(*Geometry.of(self._versioned))
        self.contents.watch(whole)

    @property
    def is_due(self) -> bool:
        """Whether an edit would have to be passed on. One device refuses one that autograd has seen."""
        has_same_version = self._data is not None and _torch.versions([self._versioned]) == [self._known_version]
        return has_same_version and self._copies.are_saved

    def pass_on(self) -> None:
        """Refill the copies if the tensor may have been edited."""
        if self._data is not None and self.contents.have_changed():
            self._copies.refill(self._data)

    def follow_assignment(self) -> bool:
        """Rebind the copies if the script has assigned to the tensor's ``.data``. Returns whether it has."""
        tensor = None if self._data is None else plain(self._tensor())
        if has_moved := tensor is not None and is_rebound(tensor, self._data):  # type: ignore[arg-type]
            self._copies.refill(tensor, rebinds=True)  # type: ignore[arg-type]
        return has_moved


def pass_on_edits(originals: Sequence[Original], seen: SeenBackwards) -> None:
    """Refill the copies of each tensor that may have been edited. The host waits once, for all the fingerprints."""
    with torch.no_grad():
        due = [original for original in originals if original.is_due]
        flags = [original.contents.differ() for original in due if original.contents.are_compared]
        has_edits = any(flags)  # only now that all fingerprints have been started
        for original in due:  # in order, since one may be a view of another's copy
            if has_edits or not original.contents.are_compared:
                original.pass_on()
            seen.has_rebinding |= original.follow_assignment()


class _Contents:
    """Tells whether some memory has changed. Below ``compared_bytes`` it always says so, as copying is then faster."""

    def __init__(self, compared_bytes: int) -> None:
        self._compared_bytes = compared_bytes
        self._take: Any = None
        self._fingerprint: Any = None

    @property
    def are_compared(self) -> bool:
        return self._take is not None

    def watch(self, memory: Tensor) -> None:
        if memory.numel() and memory.nbytes >= self._compared_bytes:
            self._take = functools.partial(Fingerprinter(), [memory])
            self._fingerprint = self._take()

    def differ(self) -> Tensor:
        """A flag on the device, for which the host has not waited yet."""
        return (self._take() != self._fingerprint).any()

    def have_changed(self) -> bool:
        if not self.are_compared:
            return True
        earlier, self._fingerprint = self._fingerprint, self._take()
        return not torch.equal(earlier, self._fingerprint)
