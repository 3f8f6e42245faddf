"""Walking the autograd history."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_behind(roots: Iterable[Tensor], stop: Iterable[Tensor] = ()) -> Iterator[Any]:
    """The nodes that backward from ``roots`` reaches, short of those that made the tensors in ``stop``."""
    pending: list[Any] = [root.grad_fn for root in roots]
    seen: set[Any] = {None, *(tensor.grad_fn for tensor in stop)}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            yield node
