"""Gradients at results that a pipeline hands to the user and also uses further, such as a cache's keys.

If later work read the joined tensor, all shards would have to meet there, in forward and in backward. So it reads the
shards, and the joined tensors are only linked into the history: each on the way to the next, and the last on the way to
the stage's other results. A link usually passes no gradient. If backward finds that the user may see one there, the
link computes what the later work contributes, and the link before it takes that out again once the user has seen it.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.errors import FxdpError
from fxdp.runtime.given_results import GivenResult
from fxdp.runtime.history import Grads
from fxdp.runtime.pipeline.stage import Findings, Results
from fxdp.runtime.shards import Shards, Split
from fxdp.runtime.unreached import skip_calls_with_none, skip_hooks

_SECOND_DERIVATIVE = (
    "A pipeline cannot give second derivatives to a hook on a result that the model also uses further. Pass "
    "microbatches=1, and take that tensor from a forward hook on its layer."
)

# Makes the user's tensor from the shards of a result, and likewise its gradient from theirs.
Join = Callable[[Shards], Tensor]


class _Linked(NamedTuple):
    """An intermediate result, with the positions and the shapes of its shards."""

    given: GivenResult
    positions: Sequence[int]
    shapes: Sequence[torch.Size]
    join: Join


@dataclass(eq=False)
class _Detour:
    """The state of one backward that leads the gradients through the user's tensors.

    Attributes:
        places: What `Results.history` gives.
        roots: The gradients that the links have passed on so far, each with its place.
        lent: What the latest link has sent to the result before it, by shard.
    """

    places: Sequence[Any]
    roots: list[tuple[Any, Tensor]] = field(default_factory=list)
    lent: Grads = ()


@dataclass
class _Chain:
    """What the links of one call have in common."""

    history: Callable[[], Sequence[Any]]
    findings: Findings
    state: Sequence[Tensor]
    detours: weakref.WeakValueDictionary[int, _Detour] = field(default_factory=weakref.WeakValueDictionary)
    checked_in: int = -1

    def detour(self, earlier: Sequence[_Linked]) -> _Detour | None:
        """This backward's detour, if it needs one. The first link that it reaches decides for those before it."""
        number = _torch.backward_id()
        if earlier and self.checked_in != number:
            self.checked_in, is_hooked = number, any(own.given.is_watched for own in earlier)
            for weight in self.state:  # the links may lead to weights that one device's backward does not reach
                skip_hooks(weight if weight.requires_grad and weight.is_leaf else None)
            if is_hooked or _torch.backward_has_targets():
                self.findings.is_watched = True
                if is_hooked and torch.is_grad_enabled():
                    raise FxdpError(_SECOND_DERIVATIVE)
                detour = self.detours[number] = _Detour(self.history())
                _torch.after_backward(lambda: detour)  # its only owner, so that an error frees it too
        return self.detours.get(number)


def hand_over(
    split: Split, results: Results, intermediates: Sequence[tuple[int, dict[str, Any]]]
) -> tuple[list[Tensor], list[Shards]]:
    """Join a stage's ``intermediates``, each a position among its ``results`` with the options of `Split.gather`.

    Returns the joined tensors, and the shards of all results for the later work.
    """
    if len(split.sizes) == 1 or not intermediates:  # the later work has read the very tensor that the user gets
        return [results.shards[number][0] for number, _ in intermediates], results.shards
    return link_results(results, [(number, partial(split.gather, **options)) for number, options in intermediates])


def link_results(results: Results, intermediates: Sequence[tuple[int, Join]]) -> tuple[list[Tensor], list[Shards]]:
    """As `hand_over`, with a function that joins each intermediate result. They come in the order of their making."""
    count, flat = len(results.shards[0]), list(chain(*results.shards))
    links, wholes, earlier = _Chain(results.history, results.findings, results.state), list[Tensor](), list[_Linked]()

    def link(positions: Sequence[int]) -> Shards:
        values, previous = [flat[position] for position in positions], earlier[-1].given.alias if earlier else None
        is_followed = values and values[0].requires_grad
        return _Link.apply((links, tuple(earlier), positions), previous, *values) if is_followed else values

    for number, join in intermediates:
        positions = range(number * count, (number + 1) * count)
        wholes.append(whole := join(link(positions)))
        if whole.requires_grad:
            earlier.append(_Linked(GivenResult(whole, {}), positions, [flat[at].shape for at in positions], join))
    followed = [position for position, shard in enumerate(flat) if shard.requires_grad]
    for position, shard in zip(followed, link(followed), strict=True):
        flat[position] = shard
    return wholes, [flat[start : start + count] for start in range(0, len(flat), count)]


class _Link(torch.autograd.Function):
    """Passes some shards on unchanged, as if they were made from the intermediate result before them."""

    @staticmethod
    def forward(ctx: Any, place: tuple, previous: Tensor | None, *values: Tensor) -> Shards:
        ctx.place = place
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.place is None:  # the nodes behind it refuse a second backward
            return None, None, *grads
        links, earlier, positions = ctx.place
        ctx.place = ctx.place if _torch.backward_keeps_graph() else None  # or a kept loss would keep them alive
        if (detour := links.detour(earlier)) is None:
            return None, None, *grads
        if detour.lent:  # the shards get this much directly from the later work
            grads = tuple(grad if lent is None else grad - lent for grad, lent in zip(grads, detour.lent, strict=True))
        pairs = zip(positions, grads, strict=True)
        detour.roots += [(detour.places[position], grad) for position, grad in pairs if grad is not None]
        return None, _lend(detour, earlier[-1]) if earlier else None, *grads


def _lend(detour: _Detour, previous: _Linked) -> Tensor | None:
    """The gradient that the work after an intermediate result gives it."""
    found: Grads = ()
    if detour.roots:
        places, grads = zip(*detour.roots, strict=True)
        shards, builds_graph = [detour.places[position] for position in previous.positions], torch.is_grad_enabled()
        found = torch.autograd.grad(places, shards, grads, True, builds_graph, allow_unused=True)
    skip_calls_with_none(previous.given.hooks)
    if (like := next((grad for grad in found if grad is not None), None)) is None:
        detour.lent = ()
        return None
    detour.lent, pairs = found, zip(previous.shapes, found, strict=True)
    return previous.join([like.new_zeros(size) if grad is None else grad for size, grad in pairs])
