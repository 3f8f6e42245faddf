"""Passing edits through ``.data`` on to the replicas' copies, so that backward sees them as it does on one device."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.runtime.links import copy_into

# Gives the parts of a tensor that its copies were made from.
Cut = Callable[[Tensor], Sequence[Tensor]]


class DataEdits:
    """The copies that the islands of one call have made, and the tensors whose ``.data`` its plain code has used."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[weakref.ref, Cut, Sequence[Tensor]]] = {}
        self._numbers = itertools.count()
        self._touched: set[int] = set()

    def touch(self, tensor: Tensor) -> None:
        if self._copies and tensor.layout == torch.strided:
            self._touched.add(_torch.storage_id(tensor))

    def add(self, source: Tensor, cut: Cut, copies: Sequence[Tensor]) -> None:
        """The copies are let go with their source, which nobody can edit then."""
        number, table = next(self._numbers), self._copies
        table[number] = weakref.ref(source, lambda _: table.pop(number, None)), cut, copies

    def finish(self) -> None:
        """Copy again whatever may have been edited."""
        entries = list(self._copies.values()) if self._touched else []
        self._copies.clear()
        for reference, cut, copies in entries:
            source = reference()
            if source is None or source.layout != torch.strided or _torch.storage_id(source) not in self._touched:
                continue
            for part, copy in zip(cut(source.data), copies, strict=True):
                if part.shape == copy.shape:
                    copy_into(copy.data, part)
                    self._touched.add(_torch.storage_id(copy))  # it may have been copied in turn


current_edits: ContextVar[DataEdits | None] = ContextVar("current_edits", default=None)


def follow_edits(source: Tensor, copies: Sequence[Tensor], cut: Cut | None = None) -> None:
    """Within an island, note that backward may read ``copies`` in place of ``source``, or of its parts by ``cut``."""
    if (edits := current_edits.get()) is not None and torch.is_grad_enabled():
        edits.add(source, cut or (lambda whole: [whole] * len(copies)), copies)
