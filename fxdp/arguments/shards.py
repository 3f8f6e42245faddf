"""Reading arguments that the caller has already cut into shards, as `DataParallel`'s ``scatter`` does."""

from typing import Any

from torch import Tensor

from fxdp import tree
from fxdp.arguments.call import Call, Slot
from fxdp.runtime.shards import has_axis


def read_shard(args: Any, kwargs: dict[str, Any], dim: int) -> Call:
    """One replica's call. Its rows are those of its first tensor that has the axis ``dim``, or else one."""
    args = args if isinstance(args, (list, tuple)) else (args,)
    values = {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
    slots = [Slot(path, leaf, None) for name, value in values.items() for path, leaf in tree.leaves(value, (name,))]
    sizes = (leaf.shape[dim] for _, leaf, _ in slots if isinstance(leaf, Tensor) and has_axis(leaf, dim))
    return Call(values, len(args), slots, next(sizes, 1), None)
