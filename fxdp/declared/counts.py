"""The multiply-adds of operators from outside ATen, and of declared code."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fxdp import _torch

# By namespace, the operators that have multiply-adds. The others of a listed namespace have none.
_COUNTS: dict[str, Mapping[str, Callable]] = {
    name: {} for name in ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "c10d_functional")
}


def count_operators(namespace: str, counts: Mapping[str, Callable]) -> None:
    """Say which operators of a library have multiply-adds. Each function reads the shapes of positional arguments."""
    _COUNTS[namespace] = counts


def operator_work(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The multiply-adds of one call; ``None`` if they are not known. ATen's are counted elsewhere."""
    if overload.namespace not in _COUNTS:
        return None if any(isinstance(arg, (Tensor, list, tuple)) for arg in (*args, *kwargs.values())) else 0
    count = _COUNTS[overload.namespace].get(overload.overloadpacket.__name__)
    named = (kwargs.get(argument.name) for argument in _torch.schema(overload).arguments[len(args) :])
    return count(*args, *named) if count else 0


def estimated_factors(first: Tensor, axis: int, whole: Sequence[Tensor]) -> tuple[Any, ...]:
    """The work of declared code as a product, if each row of ``first`` is multiplied by each matrix given whole."""
    matrices = [math.prod(weight.shape) for weight in whole if weight.dim() > 1]
    if not matrices:
        return tuple(first.shape)
    return *(first.shape if axis == first.dim() - 1 else first.shape[:-1]), sum(matrices)
