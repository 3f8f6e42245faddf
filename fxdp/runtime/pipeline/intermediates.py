"""Gradients at results that a pipeline hands to the user and also uses further, such as a cache's keys.

If later work read the joined tensor, all shards would have to meet there, in forward and in backward. So it reads the
shards, and the joined tensors are only linked into the history: each on the way to the next, and the last on the way to
the stage's other results. A link usually passes no gradient. If backward finds that the user may see one there, the
link computes what the later work contributes, and the link before it takes that out again once the user has seen it.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fxdp import _torch
from fxdp.errors import FxdpError
from fxdp.runtime.given_results import GivenResult
from fxdp.runtime.history import Grads
from fxdp.runtime.modes import ProgramPart
from fxdp.runtime.shards import Shards, Split
from fxdp.runtime.unreached import skip_calls_with_none


class _Linked(NamedTuple):
    given: GivenResult
    shards: Shards


@dataclass(eq=False)
class _Detour:
    """The state of one backward that leads the gradients through the user's tensors.

    Attributes:
        roots: The gradients that the links have passed on so far, each with its place.
        lent: What the latest link has sent to the result before it, by shard.
    """

    roots: list[tuple[GradientEdge, Tensor]] = field(default_factory=list)
    lent: Grads = ()


@dataclass
class _Chain:
    """What the links of one call have in common."""

    owner: "HandOver"
    split: Split
    detours: weakref.WeakValueDictionary[int, _Detour] = field(default_factory=weakref.WeakValueDictionary)
    checked_in: int = -1

    def detour(self, earlier: Sequence[_Linked]) -> _Detour | None:
        """This backward's detour, if it needs one. The first link that it reaches decides for those before it."""
        number = _torch.backward_id()
        if earlier and self.checked_in != number:
            self.checked_in, is_hooked = number, any(own.given.is_watched for own in earlier)
            if is_hooked or _torch.backward_has_targets():
                self.owner.is_watched = True
                if is_hooked and torch.is_grad_enabled():
                    raise FxdpError(_SECOND_DERIVATIVE)
                detour = self.detours[number] = _Detour()
                _torch.after_backward(lambda: detour)  # its only owner, so that an error frees it too
        return self.detours.get(number)


_SECOND_DERIVATIVE = (
    "A pipeline with several shards cannot give second derivatives to a hook on a result from the middle of the model. "
    "Pass microbatches=1, or repeat this step, as fxdp now uses one shard."
)


class HandOver(ProgramPart):
    """Joins a stage's intermediate results for the user.

    Attributes:
        is_watched: A backward has needed a detour. That is slow, so later calls should have a single shard.
    """

    is_watched = False

    def forward(
        self, split: Split, intermediates: Sequence[tuple[Shards, dict[str, Any]]], results: Sequence[Shards]
    ) -> tuple[list[Tensor], list[Shards]]:
        """Returns the joined ``intermediates``, and the shards of the stage's ``results`` for all later work."""
        chain, wholes, earlier = _Chain(self, split), list[Tensor](), list[_Linked]()
        for shards, options in intermediates:
            wholes.append(whole := split.gather(_link(chain, earlier, shards), **options))
            if whole.requires_grad:
                earlier.append(_Linked(GivenResult(whole, options), shards))
        followed = [shard for shards in results for shard in shards if shard.requires_grad]
        linked = iter(_link(chain, earlier, followed) if earlier else followed)
        return wholes, [[next(linked) if shard.requires_grad else shard for shard in shards] for shards in results]


def _link(chain: _Chain, earlier: Sequence[_Linked], values: Shards) -> Shards:
    if not (values and values[0].requires_grad):
        return values
    place = chain, tuple(earlier), list(map(get_gradient_edge, values))
    return _Link.apply(place, earlier[-1].given.alias if earlier else None, *values)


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
        chain, earlier, edges = ctx.place
        ctx.place = ctx.place if _torch.backward_keeps_graph() else None  # or a kept loss would keep the shards alive
        if (detour := chain.detour(earlier)) is None:
            return None, None, *grads
        if detour.lent:  # the shards get this much directly from the later work
            grads = tuple(grad if lent is None else grad - lent for grad, lent in zip(grads, detour.lent, strict=True))
        detour.roots += [(edge, grad) for edge, grad in zip(edges, grads, strict=True) if grad is not None]
        return None, _lend(detour, chain.split, earlier[-1]) if earlier else None, *grads


def _lend(detour: _Detour, split: Split, previous: _Linked) -> Tensor | None:
    """The gradient that the work after an intermediate result gives it."""
    found: Grads = ()
    if detour.roots:
        edges, grads = zip(*detour.roots, strict=True)
        options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "allow_unused": True}
        found = torch.autograd.grad(edges, previous.shards, grads, **options)
    skip_calls_with_none(previous.given.hooks)
    if all(grad is None for grad in found):
        detour.lent = ()
        return None
    detour.lent = found
    filled = [torch.zeros_like(own) if grad is None else grad for own, grad in zip(previous.shards, found, strict=True)]
    return split.gather(filled, **previous.given.options)
