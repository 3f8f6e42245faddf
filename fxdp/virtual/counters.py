"""Work and transfers per virtual device, so that a test can tell whether a program really spreads."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

products: Counter[int] = Counter()
"""Multiply-adds in matrix products and forward convolutions, by device index."""

traffic: Counter[int] = Counter()
"""Bytes copied from one virtual device to another, by the index of the target."""

clocks: Counter[int] = Counter()
"""When each device would be done, in multiply-adds. As on GPUs, both devices of a copy wait for each other."""

_LEFT_FACTOR = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1}


def count_products(operator: str, args: Sequence[Any], result: Any, index: int) -> None:
    if operator in _LEFT_FACTOR:
        depth = args[_LEFT_FACTOR[operator]].shape[-1]
    elif operator in ("aten::convolution", "aten::_convolution"):
        depth = args[1].shape[1:].numel()
    else:
        return
    products[index] += result.numel() * depth
    clocks[index] += result.numel() * depth


def count_copy(nbytes: int, source: int, target: int) -> None:
    traffic[target] += nbytes
    clocks[source] = clocks[target] = max(clocks[source], clocks[target])
