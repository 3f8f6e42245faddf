"""Gradients at results that a region hands to the user and also uses further, such as a cache's keys.

The region is replayed in one piece, so these gradients do not leave its CUDA graph. In the autograd history the results
still lie on the way to the later ones. If backward finds that the user may see or change a gradient there, it runs the
region again with a cut at each of them, and passes their gradients on one by one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.runtime.cuda_graphs.bulk_gather import copy_for_gathers
from fxdp.runtime.given_results import GivenResult
from fxdp.runtime.history import SECOND_BACKWARD, differentiate
from fxdp.runtime.shards import Shards, Split
from fxdp.runtime.unreached import skip_calls_with_none

# Given an intermediate result's number and shards, it gives the shards that the region goes on with.
Intercept = Callable[[int, Shards], Shards]


class Intermediate(NamedTuple):
    """One such result, as a region's body returns it. ``options`` are those of `Split.gather`."""

    shards: Shards
    options: dict[str, Any]


@dataclass(eq=False)
class CutRun:
    """A region's second run, for one backward.

    Attributes:
        sources: What stands for the region's weights and inputs.
        cuts: By number, what stands for each intermediate result in the work after it.
        grads: The outputs' gradients, as far as they have arrived.
    """

    sources: Sequence[Any]
    outputs: Sequence[Tensor]
    cuts: dict[int, Tensor]
    grads: list[Tensor | None]


def hand_over(replay: Any, split: Split, outputs: list[Tensor]) -> list[Tensor]:
    """Gather the intermediate results among the ``outputs`` of a region's `Replay`, and return them.

    In the autograd history, each seems to be made from the one before it, and the other outputs from the last one.
    """
    rest = {position for position, output in enumerate(outputs) if output.requires_grad}
    wholes, given = list[Tensor](), list[GivenResult | None]()

    def link(positions: Sequence[int]) -> Shards:
        values, earlier = [outputs[position] for position in positions], tuple(given)
        last = next(filter(None, reversed(earlier)), None)
        if not (last and values and values[0].requires_grad):
            return values
        return _torch.apply_directly(_Link, (replay, positions, earlier), last.alias, *values)

    with _torch.without_torch_function():
        results = replay.recorded.intermediates
        static = [([outputs[position] for position in positions], options) for positions, options in results]
        for (positions, options), copies in zip(results, copy_for_gathers(split, static), strict=True):
            rest.difference_update(positions)
            wholes.append(whole := split.gather(link(positions), **options, copies=copies))
            given.append(GivenResult(whole, options) if whole.requires_grad else None)
        for position, output in zip(sorted(rest), link(sorted(rest)), strict=True):
            outputs[position] = output
    return wholes


class _Link(torch.autograd.Function):
    """Passes some outputs on unchanged, as if they were made from the intermediate result before them."""

    @staticmethod
    def forward(ctx: Any, place: tuple, previous: Tensor, *values: Tensor) -> Shards:
        ctx.place, ctx.earlier = place, place[-1]
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.place is None or not ctx.place[0].is_intact:
            # Only the region's own node can serve or refuse this backward, and it gives the results no gradients.
            if any(grad is not None for grad in grads) and any(map(_may_be_seen, filter(None, ctx.earlier))):
                raise RuntimeError(SECOND_BACKWARD)
            return None, None, *grads
        replay, positions, earlier = ctx.place
        ctx.place = ctx.place if _torch.backward_keeps_graph() else None  # or a kept loss would keep them alive
        if (run := _cut_run(replay, earlier)) is None:
            return None, None, *grads
        for position, grad in zip(positions, grads, strict=True):
            run.grads[position] = grad
        cut = run.cuts[max(number for number, given in enumerate(earlier) if given)]
        with replay.streams.fenced():
            (found,) = differentiate(
                run.outputs, run.grads, [cut], retain_graph=True, create_graph=torch.is_grad_enabled()
            )
        return None, found, *grads


def _may_be_seen(given: GivenResult) -> bool:
    """Whether this backward may show the user the gradient of an intermediate result."""
    with _torch.without_torch_function():
        return given.is_watched or (given.is_held and _torch.backward_has_targets())


def _cut_run(replay: Any, earlier: Sequence[GivenResult | None]) -> CutRun | None:
    """This backward's second run, if it needs one. The first link that it reaches decides for those before it."""
    number = _torch.backward_id()
    if replay.checked_in != number and number not in replay.cut_runs:
        replay.checked_in = number
        with _torch.without_torch_function():
            is_watched = any(given.is_watched for given in earlier if given)
        if is_watched or torch.is_grad_enabled() or _torch.backward_has_targets():
            cuts: dict[int, Tensor] = {}
            recording = replay.step.recording
            recording.plan.is_watched, recording.stages = True, []  # later calls end their regions at these results
            with replay.streams.fenced():
                sources, outputs = replay.rerun(intercept=partial(_cut, replay.launch.split, earlier, cuts))
            run = replay.cut_runs[number] = CutRun(sources, outputs, cuts, [None] * len(outputs))
            _torch.after_backward(lambda: run)  # its only owner, so that an error frees it too
    return replay.cut_runs.get(number)


def _cut(
    split: Split, earlier: Sequence[GivenResult | None], cuts: dict[int, Tensor], number: int, shards: Shards
) -> Shards:
    """Shards with the values of ``shards``, whose history leads to the user's tensor, as second derivatives need."""
    if number >= len(earlier) or (given := earlier[number]) is None:
        return shards
    skip_calls_with_none(given.hooks)  # a link may be all that leads to it
    options = {name: value for name, value in given.options.items() if name != "lazy"}
    cuts[number] = given.alias.clone()
    cuts[number].data.copy_(split.gather([shard.detach() for shard in shards], **options))
    return split.scatter(cuts[number], options["dim"], options.get("outer", 1))
