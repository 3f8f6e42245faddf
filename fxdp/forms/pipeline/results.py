"""Copying the results of a model that fxdp has placed to the first device, where the script expects them.

A plain copy of a result that the model has used further, as it does a hidden state, would not lie on the way of that
work's gradient, and a hook on it would miss that share. Such results are linked into the history instead.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fxdp import _torch
from fxdp.costs import cost_model
from fxdp.devices.links import send
from fxdp.runtime.conditions import Conditions
from fxdp.runtime.copies.record import CopyRecord, join_parts, run_recording_copies
from fxdp.runtime.pipeline.intermediates import link_results
from fxdp.runtime.pipeline.stage import Findings, Results
from fxdp.runtime.shards import Shards


def bring_home(results: Sequence[Tensor], devices: Sequence[torch.device]) -> dict[int, Tensor]:
    """What the user gets in place of some of these distinct tensors, by their ``id``."""
    home = devices[0]
    followed = sorted((own for own in results if own.grad_fn), key=lambda own: _torch.age_rank(own.grad_fn))
    followed = list(itertools.dropwhile(lambda own: own.device == home, followed))
    is_chain = len(followed) > 1 and all(_leads_to(*pair) for pair in itertools.pairwise(followed))
    # Results that branch cannot be linked in a row. Those that were used further stay where they are, and so are exact.
    used = followed if is_chain else [own for at, own in enumerate(followed) if _leads_to(own, *followed[at + 1 :])]
    plain = [own for own in results if own.device != home and not any(own is other for other in used)]

    def join(parts: Shards) -> Tensor:
        # Without the view, the hook that follows later edits would count as the user's hook on this result.
        return join_parts([parts[0].view_as(parts[0])], lambda one: send(one[0], home), lambda whole: [whole])

    def bring() -> list[Tensor]:
        copies = [join([own]) for own in plain]
        if not is_chain:
            return copies
        chain = Results([[own] for own in followed], list(map(get_gradient_edge, followed)).copy, Findings(), ())
        return copies + link_results(chain, [(number, join) for number in range(len(followed))])[0]

    record = CopyRecord(devices, cost_model(home), is_opened=False)
    copies = run_recording_copies(bring, (), record, Conditions.now(devices))
    return dict(zip(map(id, [*plain, *followed * is_chain]), copies, strict=True))


def _leads_to(earlier: Tensor, *later: Tensor) -> bool:
    """Whether a backward from any of the ``later`` tensors reaches the node of the ``earlier`` one."""
    target: Any = earlier.grad_fn
    rank, seen, pending = _torch.age_rank(target), set[Any](), list[Any](own.grad_fn for own in later)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is target:
                return True
            if node is not None and node not in seen and _torch.age_rank(node) > rank:
                seen.add(node)
                pending.append(node)
    return False
