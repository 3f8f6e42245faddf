"""Gathering many results out of static memory at once, as a cache of keys and values needs.

One gather after another would cost the host a copy for each shard of each result. Here all the shards on one device
are copied together first. Each result must then go through `Split.gather`, which gives it its history.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.links import send
from fxdp.runtime.lazy.memory import memory_order
from fxdp.runtime.profiling import profiled
from fxdp.runtime.shards import Shards, Split


def copy_for_gathers(split: Split, results: Sequence[tuple[Shards, Mapping[str, Any]]]) -> list[Shards | None]:
    """The ``copies`` for `Split.gather` of each result, which is given as its shards and that method's options.

    A result gets none if it has an empty shard, or several blocks on its batch axis. It is then gathered by itself.
    """
    copies: list[Any] = [
        list(shards) if options.get("outer", 1) == 1 and all(map(Tensor.numel, shards)) else None
        for shards, options in results
    ]
    groups = defaultdict[tuple, list[tuple[list[Tensor], int]]](list)
    for own, (shards, options) in zip(copies, results, strict=True):
        stays = own and options.get("lazy") and split.is_lazy(shards, options["dim"])
        for number, shard in enumerate(own or ()):
            if stays or shard.device != split.home:
                groups[stays, shard.device, shard.dtype].append((own, number))
    with profiled("gather"), torch.no_grad():
        for (stays, _, _), places in groups.items():
            shards = [own[number] for own, number in places]
            copied = _clone_all(shards) if stays else _send_all(shards, split.home)
            for (own, number), copy in zip(places, copied, strict=True):
                own[number] = copy
    return copies


def _clone_all(tensors: Shards) -> Shards:
    copies = list(map(torch.empty_like, tensors))
    _torch.copy_all(copies, tensors)
    return copies


def _send_all(tensors: Shards, device: torch.device) -> Shards:
    """Views of one buffer on ``device``. Each has the order in memory of its original."""
    orders = [[] if tensor.is_contiguous() else memory_order(tensor) for tensor in tensors]
    dense = [tensor.permute(order) if order else tensor for tensor, order in zip(tensors, orders, strict=True)]
    copies = _torch.unflatten_tensors(send(_torch.flatten_tensors(dense), device), dense)
    return [copy.movedim(sorted(order), order) if order else copy for copy, order in zip(copies, orders, strict=True)]
