"""Copying the results of a model that fxdp has placed to the first device, where the script expects them.

A plain copy of a result that the model has used further, as it does a hidden state, would not lie on the way of that
work's gradient, and a hook on it would miss that share. Such results are linked into the history instead.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from fxdp import _torch
from fxdp.costs import cost_model
from fxdp.devices.links import send
from fxdp.runtime.conditions import Conditions
from fxdp.runtime.copies.record import CopyRecord, join_parts, run_recording_copies
from fxdp.runtime.pipeline.intermediates import link_results
from fxdp.runtime.pipeline.stage import Findings, Results
from fxdp.runtime.shards import Shards


def bring_home(results: Sequence[Tensor], devices: Sequence[torch.device], model: nn.Module) -> dict[int, Tensor]:
    """What the user gets in place of some of these distinct results of ``model``, by their ``id``."""
    home = devices[0]
    followed = sorted((own for own in results if own.grad_fn), key=lambda own: _torch.age_rank(own.grad_fn))
    groups = [own for own in _related(list(itertools.dropwhile(lambda t: t.device == home, followed))) if len(own) > 1]
    linked = list(itertools.chain(*groups))
    plain = [own for own in results if own.device != home and not any(own is other for other in linked)]

    def join(parts: Shards) -> Tensor:
        # Without a view on either side, the hook that follows later edits would count as the user's hook on a result.
        part = parts[0].view_as(parts[0])
        return join_parts(
            [part], lambda one: send(one[0], home) if part.device != home else one[0].view_as(part), _whole
        )

    def bring() -> list[Tensor]:
        copies = [join([own]) for own in plain]
        for group in groups:
            edges, weights = list(map(get_gradient_edge, group)), _torch.weights_of_module(model)
            chain = Results([[own] for own in group], edges.copy, Findings(), weights)
            copies += link_results(chain, [(number, join) for number in range(len(group))])[0]
        return copies

    record = CopyRecord(devices, cost_model(home), is_opened=False)
    copies = run_recording_copies(bring, (), record, Conditions.now(devices))
    return dict(zip(map(id, [*plain, *linked]), copies, strict=True))


def _whole(result: Tensor) -> Shards:
    return [result]


def _related(results: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group results, which come in the order of their making, so that no result leads to one of another group."""
    labels: list[int] = []
    for position, result in enumerate(results):
        labels.append(position)
        for earlier in reversed(range(position)):
            if (label := labels[earlier]) != position and _leads_to(results[earlier], result):
                labels = [position if own == label else own for own in labels]
    return [[own for own, at in zip(results, labels, strict=True) if at == label] for label in sorted(set(labels))]


def _leads_to(earlier: Tensor, later: Tensor) -> bool:
    """Whether a backward from the ``later`` tensor reaches the node of the ``earlier`` one."""
    target: Any = earlier.grad_fn
    rank, seen, pending = _torch.age_rank(target), set[Any](), list[Any]([later.grad_fn])
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is target:
                return True
            if node is not None and node not in seen and _torch.age_rank(node) > rank:
                seen.add(node)
                pending.append(node)
    return False
