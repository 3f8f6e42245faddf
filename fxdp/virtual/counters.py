"""Work and transfers per virtual device, so that a test can tell whether a program really spreads."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

products: Counter[int] = Counter()
"""Multiply-adds in matrix products and forward convolutions, by device index."""

traffic: Counter[int] = Counter()
"""Bytes copied from one virtual device to another, by the index of the target."""

_LEFT_FACTOR = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1}


def count_products(operator: str, args: Sequence[Any], result: Any, index: int) -> None:
    if operator in _LEFT_FACTOR:
        products[index] += result.numel() * args[_LEFT_FACTOR[operator]].shape[-1]
    elif operator == "aten::convolution":
        products[index] += result.numel() * args[1].shape[1:].numel()
