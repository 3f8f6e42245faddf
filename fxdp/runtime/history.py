"""Walking and differentiating an autograd history.

Walking a history changes nothing, and `differentiate` returns its gradients without adding them to any ``.grad``.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch

Grads = Sequence[Tensor | None]

SECOND_BACKWARD = (
    "Trying to backward through the graph a second time, after its saved tensors have been freed. Specify "
    "retain_graph=True in the first backward if you need to backward through the graph a second time."
)


def is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def are_batched(grads: Grads) -> bool:
    """Whether backward was given a batch of gradients, as by ``is_grads_batched``. No prepared backward takes one."""
    return any(grad is not None and _torch.is_batched(grad) for grad in grads)


def unwanted(edges: Iterable[tuple[Any, int]]) -> set[int]:
    """The positions among a node's ``next_functions`` that this backward leaves out, as it has other targets."""
    if not _torch.backward_has_targets():
        return set()
    return {position for position, (node, _) in enumerate(edges) if node is not None and not _torch.is_wanted(node)}


def aliased(value: Any) -> Any:
    """An alias of a differentiable tensor. torch warns if a leaf gets its gradient straight from another device."""
    return torch.ops.aten.alias.default(value) if is_differentiable(value) else value


def nodes_behind(roots: Iterable[Tensor], stop: Iterable[Tensor] = ()) -> Iterator[Any]:
    """The nodes that backward from ``roots`` reaches, short of those that made the tensors in ``stop``."""
    return nodes_from([root.grad_fn for root in roots], [tensor.grad_fn for tensor in stop])


def nodes_from(first: Iterable[Any], stop: Iterable[Any] = ()) -> Iterator[Any]:
    """These autograd nodes, and all that lie behind them short of those in ``stop``."""
    pending, seen = list(first), {None, *stop}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            yield node


def nodes_between(first: Iterable[Any], last: Iterable[Any]) -> set[Any]:
    """The autograd nodes on the ways from those made ``last`` back to those made ``first``, with both ends."""
    users = defaultdict(list)
    for node in nodes_from(last):
        for child, _ in node.next_functions:
            users[child].append(node)
    found, pending = set[Any](), list(first)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += users[node]
    return found


def independent_outputs(outputs: Sequence[Tensor], reached: Sequence[bool], inputs: Sequence[Any] = ()) -> set[int]:
    """The positions of the other outputs that can still have a backward after one from the ``reached`` outputs.

    A backward frees the saved tensors of each node that it runs, so these outputs share no such node with it.
    """
    others, freed = _left_and_freed(outputs, reached, stop := list(filter(is_differentiable, inputs)))
    return {position for position in others if freed.isdisjoint(nodes_behind([outputs[position]], stop))}


def leaves_a_head(outputs: Sequence[Tensor], reached: Sequence[bool], inputs: Sequence[Any] = ()) -> bool:
    """Whether another output can still be differentiated by some weight or input, after such a backward."""
    others, freed = _left_and_freed(outputs, reached, stop := list(filter(is_differentiable, inputs)))
    ends = {tensor.grad_fn for tensor in stop}
    intact = nodes_from([outputs[position].grad_fn for position in others], freed)
    return any(node in ends or not node.next_functions for node in intact)


def _left_and_freed(outputs: Sequence[Tensor], reached: Sequence[bool], stop: list[Tensor]) -> tuple[list[int], set]:
    """The positions of the differentiable outputs that are not ``reached``, and if there are any, the freed nodes."""
    others = [position for position, flag in enumerate(reached) if not flag and outputs[position].requires_grad]
    roots = [output for output, flag in zip(outputs, reached, strict=True) if flag]
    return others, set(filter(_torch.saves_tensors, nodes_behind(roots, stop))) if others else set()


def differentiate(outputs: Sequence[Tensor], grads: Grads, sources: Sequence[Any], **options: bool) -> list:
    """For each source its gradient, or ``None``. Outputs whose entry in ``grads`` is ``None`` take no part."""
    pairs = [(out, grad) for out, grad in zip(outputs, grads, strict=True) if grad is not None and out.requires_grad]
    wanted = [source for source in sources if is_differentiable(source)]
    if not pairs or not wanted:
        return [None] * len(sources)
    roots, seeds = zip(*pairs, strict=True)
    # This runs in the calling thread, since cuBLAS would make a second workspace for another.
    with _torch.without_autocast(), torch.autograd.set_multithreading_enabled(False):
        found = iter(torch.autograd.grad(roots, wanted, seeds, allow_unused=True, **options))
    return [next(found) if is_differentiable(source) else None for source in sources]
