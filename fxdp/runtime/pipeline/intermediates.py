"""Gradients at results that a pipeline hands to the user and also uses further, such as a cache's keys.

If later work read the joined tensor, all shards would have to meet there, in forward and in backward. So it reads the
shards, and the joined tensors are only linked into the history: each on the way to the next, and to the stage's other
results that are made from it. A link usually passes no gradient. If backward finds that the user may see one there, it
takes a *detour*: each link lends the joined tensors before it what its own gradient will give their shards, and their
links take that out again once the user has seen it.

Under ``create_graph``, the gradients themselves depend on the shards. So they are linked too, where they leave the work
that follows an intermediate result.
"""

import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fxdp import _torch
from fxdp.runtime.given_results import GivenResult
from fxdp.runtime.history import Grads, is_differentiable, nodes_between
from fxdp.runtime.pipeline.stage import Findings, Results
from fxdp.runtime.shards import Shards, Split
from fxdp.runtime.unreached import skip_calls_with_none, skip_hooks

# Makes the user's tensor from the shards of a result, and likewise its gradient from theirs.
Join = Callable[[Shards], Tensor]


class _Linked(NamedTuple):
    """An intermediate result, with the positions and the shapes of its shards."""

    given: GivenResult
    positions: Sequence[int]
    shapes: Sequence[torch.Size]
    join: Join


class _Place(NamedTuple):
    """Where a link stands.

    Attributes:
        earlier: The intermediate results before it.
        positions: Those of its values in the history.
        is_intermediate: Its values are the shards of the intermediate result that follows the ``earlier`` ones.
        history: Takes the place of the stage's history, for a link of gradients.
    """

    links: "_Chain"
    earlier: Sequence[_Linked] = ()
    positions: Sequence[int] = ()
    is_intermediate: bool = False
    history: Sequence[Any] | None = None

    def link(self, values: Sequence[Tensor]) -> Shards:
        return _Link.apply(self, self.earlier[-1].given.alias if self.earlier else None, *values)

    def link_gradients(self, grads: Grads) -> list[Tensor | None]:
        """Link each of these gradients that has a history."""
        if not (values := [grad for grad in grads if grad is not None and grad.requires_grad]):
            return list(grads)
        history = [*(self.history or ()), *map(get_gradient_edge, values)]
        positions = range(len(history) - len(values), len(history))
        linked = iter(self._replace(positions=positions, is_intermediate=False, history=history).link(values))
        return [next(linked) if is_differentiable(grad) else grad for grad in grads]


@dataclass(eq=False)
class _Detour:
    """The state of one backward that leads the gradients through the user's tensors.

    Attributes:
        is_hooked: The user has a hook on an intermediate result, or retains its gradient.
        has_targets: The backward was asked for certain gradients. With neither, it only links its gradients.
        history: What `Results.history` gives, once a link has needed it.
        owed: For each intermediate result, by its number, the gradients of its shards that are still to be lent.
        lent: Those that have been sent to the joined tensor.
        inside: The nodes of the work that follows an intermediate result, as far as links have found them.
        linking: The place for the links of the gradients that leave that work.
    """

    is_hooked: bool = False
    has_targets: bool = False
    history: Sequence[Any] = ()
    owed: dict[int, list[Grads]] = field(default_factory=lambda: defaultdict(list))
    lent: dict[int, list[Grads]] = field(default_factory=lambda: defaultdict(list))
    inside: set[Any] = field(default_factory=set)
    linking: _Place | None = None


@dataclass
class _Chain:
    """What the links of one call have in common.

    Attributes:
        checked: The latest backward that has looked for hooks, and on how many intermediate results.
        number: Is higher for a chain that was made later. The copies of a placed model's results have such a chain.
    """

    history: Callable[[], Sequence[Any]]
    findings: Findings
    state: Sequence[Tensor]
    detours: weakref.WeakValueDictionary[int, _Detour] = field(default_factory=weakref.WeakValueDictionary)
    checked: tuple[int, int] = (-1, 0)
    number: int = field(default_factory=itertools.count().__next__)

    def detour(self, earlier: Sequence[_Linked]) -> _Detour | None:
        """This backward's detour, if it needs one. A link decides for those before it."""
        number = _torch.backward_id()
        if earlier and (self.checked[0] != number or self.checked[1] < len(earlier)):
            for weight in self.state if self.checked[0] != number else ():
                # The links may lead to weights that one device's backward does not reach.
                skip_hooks(weight if weight.requires_grad and weight.is_leaf else None)
            self.checked, is_hooked = (number, len(earlier)), any(own.given.is_watched for own in earlier)
            for own in earlier:
                skip_calls_with_none(own.given.hooks)
            has_targets = _torch.backward_has_targets()
            self.findings.is_watched |= is_hooked or has_targets
            if is_hooked or has_targets or torch.is_grad_enabled():
                detour = self.detours.setdefault(number, _Detour(has_targets=has_targets))
                detour.is_hooked |= is_hooked
                _torch.after_backward(lambda: detour)  # its only owner, so that an error frees it too
        return self.detours.get(number)


# The detours that link gradients, outermost first, each with the number of its backward.
_LINKING = weakref.WeakKeyDictionary[_Detour, int]()
# For each backward that a link is running to find what it lends, the number of its chain.
_LENDING: dict[int, int] = {}


def hand_over(
    split: Split, results: Results, intermediates: Sequence[tuple[int, dict[str, Any]]], follows: Sequence[int]
) -> tuple[list[Tensor], list[Shards]]:
    """Join a stage's ``intermediates``, each a position among its ``results`` with the options of `Split.gather`.

    ``follows`` says for each result how many of those come before it. Returns the joined tensors, and the shards of
    all results for the later work.
    """
    if len(split.sizes) == 1 or not intermediates:  # the later work has read the very tensor that the user gets
        return [results.shards[number][0] for number, _ in intermediates], results.shards
    joins: list[tuple[int, Join]] = [(number, partial(split.gather, **options)) for number, options in intermediates]
    return link_results(results, joins, follows)


def link_results(
    results: Results, intermediates: Sequence[tuple[int, Join]], follows: Sequence[int] = ()
) -> tuple[list[Tensor], list[Shards]]:
    """As `hand_over`, with a function that joins each intermediate result. They come in the order of their making."""
    count, flat = len(results.shards[0]), list(itertools.chain(*results.shards))
    links, wholes = _Chain(results.history, results.findings, results.state), list[Tensor]()
    linked: list[tuple[_Linked, ...]] = [()]  # after each intermediate result, those so far that have a gradient
    for number, join in intermediates:
        positions, shards = range(number * count, (number + 1) * count), results.shards[number]
        place = _Place(links, linked[-1], positions, is_intermediate=True)
        wholes.append(whole := join(place.link(shards) if shards[0].requires_grad else shards))
        own = [_Linked(GivenResult(whole, {}), positions, [s.shape for s in shards], join)] if whole.grad_fn else []
        linked.append((*linked[-1], *own))
    for before in sorted(set(follows)):
        followed = [at for at, shard in enumerate(flat) if shard.requires_grad and follows[at // count] == before]
        if followed and linked[before]:
            shards = _Place(links, linked[before], followed).link([flat[position] for position in followed])
            for position, shard in zip(followed, shards, strict=True):
                flat[position] = shard
    return wholes, [flat[start : start + count] for start in range(0, len(flat), count)]


class _Link(torch.autograd.Function):
    """Passes some shards on unchanged, as if they were made from the intermediate result before them."""

    @staticmethod
    def forward(ctx: Any, place: _Place, previous: Tensor | None, *values: Tensor) -> Shards:
        ctx.place = place
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if (place := ctx.place) is None:  # the nodes behind it refuse a second backward
            return None, None, *given
        # Each link lends for the work up to the next link of its chain, and the other chains lend for themselves.
        if (lender := _LENDING.get(_torch.backward_id(), math.inf)) <= place.links.number:
            return None, None, *(given if lender < place.links.number else [None] * len(given))
        ctx.place = place if _torch.backward_keeps_graph() else None  # or a kept loss would keep them alive
        if (detour := place.links.detour(place.earlier)) is None:
            return None, None, *given
        grads: Grads = given
        for lent in detour.lent.pop(len(place.earlier), ()) if place.is_intermediate else ():
            grads = _sum(grads, [None if own is None else -own for own in lent])  # the later work gives it directly
        if torch.is_grad_enabled():  # so that a link of gradients does not lend what this one will
            grads = _Place(place.links).link_gradients(grads)
        return None, _lend(detour, place, grads) if place.earlier else None, *grads


def _sum(first: Grads, second: Grads) -> Grads:
    return [b if a is None else a if b is None else a + b for a, b in zip(first, second, strict=True)]


def _lend(detour: _Detour, place: _Place, grads: Grads) -> Tensor | None:
    """Note what these gradients will give each earlier result. Returns all that the latest of those is owed."""
    # There is a link for each weight's gradient, so those lend only while the user can still ask for the result's.
    may_be_asked = (
        place.history is None or _torch.backward_id() in _LENDING or any(own.given.is_held for own in place.earlier)
    )
    is_seen = detour.is_hooked or (detour.has_targets and may_be_asked)
    if place.history is None:
        detour.history = detour.history or place.links.history()
        place = place._replace(history=detour.history)
    if roots := [(at, grad) for at, grad in zip(place.positions, grads, strict=True) if grad is not None]:
        for number, found in enumerate(_gradients_of_earlier(place, roots) if is_seen else ()):
            detour.owed[number].append(place.link_gradients(found))
        if torch.is_grad_enabled():
            _link_exits(detour, place)
    number, previous = len(place.earlier) - 1, place.earlier[-1]
    nothing: Grads = [None] * len(previous.shapes)
    total = reduce(_sum, detour.owed.pop(number, ()), nothing)
    if (like := next((grad for grad in total if grad is not None), None)) is None:
        return None
    detour.lent[number].append(total)
    pairs = zip(previous.shapes, total, strict=True)
    return previous.join([like.new_zeros(size) if grad is None else grad for size, grad in pairs])


def _gradients_of_earlier(place: _Place, roots: Sequence[tuple[int, Tensor]]) -> list[Grads]:
    """For each earlier result, what its shards get from these gradients, each at a position in the history."""
    history: Any = place.history
    edges = [history[position] for position, _ in roots]
    shards = [history[position] for own in place.earlier for position in own.positions]

    def note_backward(_: Grads) -> None:
        _LENDING[number := _torch.backward_id()] = place.links.number
        stack.callback(_LENDING.pop, number, None)

    with ExitStack() as stack:
        for node in {edge.node for edge in edges}:
            stack.enter_context(node.register_prehook(note_backward))
        seeds = [grad for _, grad in roots]
        found = iter(torch.autograd.grad(edges, shards, seeds, True, torch.is_grad_enabled(), allow_unused=True))
    return [[next(found) for _ in own.positions] for own in place.earlier]


def _link_exits(detour: _Detour, place: _Place) -> None:
    """Have this backward link each gradient that leaves the work between the earlier results and this link."""
    history: Any = place.history
    number = _LINKING.setdefault(detour, _torch.backward_id())
    last = [history[position].node for position in place.positions]
    if detour.linking is None or len(detour.linking.earlier) < len(place.earlier):
        detour.linking = place
    elif detour.inside.issuperset(last):
        return
    inside = nodes_between([history[position].node for own in place.earlier for position in own.positions], last)
    for node in inside - detour.inside:
        if any(are_exits := [target is not None and target not in inside for target, _ in node.next_functions]):
            _torch.after_backward(node.register_hook(partial(_link_at_exit, number, are_exits)).remove)
    detour.inside |= inside


def _link_at_exit(backward: int, are_exits: Sequence[bool], grads: Grads, _: Grads) -> Grads:
    """The copies of a placed model's results have a chain around the stage's, and each chain needs its own links."""
    leaving: Grads = [grad if is_exit else None for grad, is_exit in zip(grads, are_exits, strict=True)]
    for detour in reversed([detour for detour, number in list(_LINKING.items()) if number == backward]):
        leaving = detour.linking.link_gradients(leaving) if detour.linking else leaving
    return tuple(new if is_exit else old for old, new, is_exit in zip(grads, leaving, are_exits, strict=True))
