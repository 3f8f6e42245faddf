"""Sending the rows of a plain tensor, such as a dense target, to the shards of the lazy tensors that it meets."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.costs import CostModel
from fxdp.devices.links import send
from fxdp.runtime.weights.fingerprint import Fingerprinter

Placement = Sequence[tuple[torch.device, int]]  # each shard's device and length


class _Kept(NamedTuple):
    """The copies of one tensor's rows, with ``None`` for those that are read where they lie."""

    copies: list[Tensor | None]
    fingerprinter: Fingerprinter
    fingerprint: Tensor
    watcher: weakref.ref


class SentOperands:
    """Keeps the copies of the latest large tensors, until those are freed, so that each is sent only once.

    No flag on the host shows an edit through ``.data``, so a tensor's fingerprint is compared at each further use.
    """

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._kept: dict[tuple, _Kept] = {}  # the oldest first

    def shards(self, value: Tensor, axis: int, placement: Placement) -> list[Tensor]:
        """The parts of a plain tensor on their devices, without history. They may only be read."""
        devices, lengths = zip(*placement, strict=True)
        parts = value.detach().split(lengths, axis)
        if not self._is_worth_keeping(value, devices):
            return list(map(send, parts, devices))
        geometry = value.storage_offset(), value.shape, value.stride(), value.dtype, axis % value.dim()
        key = _torch.storage_id(value), *geometry, *placement, torch.is_inference_mode_enabled()
        kept = self._kept.pop(key, None)
        if kept is None and _torch.is_in_backward():  # a gradient is used only once
            return list(map(send, parts, devices))
        if kept is None or not torch.equal(kept.fingerprint, kept.fingerprinter([value])):
            copies = [
                None if own == value.device else send(part, own) for part, own in zip(parts, devices, strict=True)
            ]
            watcher = weakref.ref(value.untyped_storage(), functools.partial(_drop, weakref.ref(self), key))
            kept = _Kept(copies, fingerprinter := Fingerprinter(), fingerprinter([value]), watcher)
        self._kept[key] = kept
        for oldest in list(self._kept)[: -self._costs.kept_operands]:
            self._kept.pop(oldest, None)
        return [part if copy is None else copy for part, copy in zip(parts, kept.copies, strict=True)]

    def forget(self, storage: int) -> None:
        """Keep no copy of the tensors in the storage with this id."""
        for key in [key for key in list(self._kept) if key[0] == storage]:
            self._kept.pop(key, None)

    def _is_worth_keeping(self, value: Tensor, devices: Sequence[torch.device]) -> bool:
        """A fingerprint reads all the memory between the first entry and the last, so that must have no gaps."""
        if value.nbytes < max(self._costs.compared_bytes, self._costs.plain_bytes) or set(devices) == {value.device}:
            return False
        is_dense = value.permute(sorted(range(value.dim()), key=value.stride, reverse=True)).is_contiguous()
        return is_dense and not (value.is_conj() or value.is_neg())


def _drop(operands: Callable[[], SentOperands | None], key: tuple, _: object) -> None:
    if (own := operands()) is not None:
        own._kept.pop(key, None)
