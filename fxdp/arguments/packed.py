"""Cutting and joining a ``PackedSequence`` by sequence."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence, pad_packed_sequence, unpack_sequence

from fxdp.devices.links import send


def split_packed(packed: PackedSequence, sizes: Sequence[int]) -> list[PackedSequence]:
    padded, lengths = pad_packed_sequence(packed)
    shards = zip(padded.split(list(sizes), 1), lengths.split(list(sizes)), strict=True)
    return [pack_padded_sequence(*shard, enforce_sorted=packed.sorted_indices is None) for shard in shards]


def join_packed(shards: Sequence[PackedSequence], device: torch.device) -> PackedSequence:
    sequences = [send(sequence, device) for shard in shards for sequence in unpack_sequence(shard)]
    return pack_sequence(sequences, enforce_sorted=shards[0].sorted_indices is None)
