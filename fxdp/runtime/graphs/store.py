"""The replicas' weights and gradients, at the fixed addresses that CUDA graphs need."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.runtime.buckets import plan_buckets


class WeightStore:
    """Flat buffers for one list of master weights, shared by the graphs of every input shape.

    The first replica reads the masters themselves, so their addresses must not have changed.
    """

    def __init__(self, masters: Sequence[Tensor], devices: Mapping[int, torch.device]) -> None:
        self._masters = [master.detach() for master in masters]
        self._buckets = plan_buckets(masters)
        self._trainable = [bucket for bucket in self._buckets if bucket.trainable]
        self._weights = {
            replica: [bucket.allocate(device) for bucket in self._buckets]
            for replica, device in devices.items()
            if replica
        }
        self._staging = [bucket.allocate(bucket.device) for bucket in self._buckets]
        self._staged = [bucket.views(flat) for bucket, flat in zip(self._buckets, self._staging, strict=True)]
        # The staging buffers are idle by the time of backward, so the first replica's gradients go there.
        pairs = zip(self._buckets, self._staging, strict=True)
        self._gradients = {0: [flat for bucket, flat in pairs if bucket.trainable]}
        self._devices = devices

    def _by_position(self, flats: Sequence[Tensor], trainable: bool = False) -> dict[int, Tensor]:
        pairs = zip(self._trainable if trainable else self._buckets, flats, strict=True)
        views = (zip(bucket.members, bucket.views(flat), strict=True) for bucket, flat in pairs)
        return dict(sorted(pair for pairs in views for pair in pairs))

    def weights(self, replica: int) -> list[Tensor]:
        return list(self._by_position(self._weights[replica]).values()) if replica else self._masters

    def refresh(self) -> None:
        """Copy the masters to the other replicas, every time: an edit through ``.data`` leaves no trace."""
        if not self._weights:
            return
        for bucket, staged in zip(self._buckets, self._staged, strict=True):
            _torch.copy_all(staged, [self._masters[position] for position in bucket.members])
        for flats in self._weights.values():
            for flat, packed in zip(flats, self._staging, strict=True):
                flat.copy_(packed)

    def gradient_slots(self, replica: int) -> dict[int, Tensor]:
        """Where ``replica`` leaves the gradient of each trainable weight."""
        if replica not in self._gradients:
            self._gradients[replica] = [bucket.allocate(self._devices[replica]) for bucket in self._trainable]
        return self._by_position(self._gradients[replica], trainable=True)

    def sum_gradients(self, replicas: Sequence[int]) -> dict[int, Tensor]:
        """The replicas' gradients, added in order into fresh memory."""
        totals = {}
        for number, bucket in enumerate(self._trainable):
            first, *others = (self._gradients[replica][number] for replica in replicas)
            if others:
                total = first.to(bucket.device) + others[0].to(bucket.device)
            else:
                total = first.to(bucket.device, copy=True)
            for other in others[1:]:
                total += other.to(bucket.device)
            totals.update(zip(bucket.members, bucket.views(total), strict=True))
        return totals
