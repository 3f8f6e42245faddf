"""The criterion: write each standard loss as a per-sample term, a sum and its true denominator."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fxdp.passes.meta import Meta
from fxdp.passes.program import Program, add_call, location, operator_name, substitute
from fxdp.reporting import Row
from fxdp.runtime.ops.losses import target_weights
from fxdp.runtime.ops.reductions import widen

NAME = "criterion"
CRITERION_FRAME = "apply_criterion"  # the traced function through which the criterion is called

# Losses whose mean is known: that of their terms, but for the denominators in `_mean`.
_KNOWN = """
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy ctc_loss
    gaussian_nll_loss hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss
    triplet_margin_loss triplet_margin_with_distance_loss
"""
_LOSSES = {getattr(F, name) for name in _KNOWN.split()}


def split_criterion(program: Program) -> list[Row]:
    """Mark the criterion's nodes, and rewrite the losses there and in the model alike.

    The batch analysis then turns the sums into partial results, so only scalars leave a device.
    """
    in_criterion = False
    for node in program.graph.nodes:
        in_criterion = in_criterion or (node.op.startswith("call") and CRITERION_FRAME in (node.stack_trace or ""))
        Meta(node).criterion = in_criterion and node.op.startswith("call")
    rows = [_rewrite(program, node) for node in list(program.graph.nodes) if _is_loss(node.target)]
    if in_criterion:
        rows[:0] = [Row(NAME, "criterion", "applied to the model's output", "traced with the model and split with it")]
    return [row for row in rows if row]


def _is_loss(target: Any) -> bool:
    return inspect.isfunction(target) and target in _LOSSES


def _rewrite(program: Program, node: Any) -> Row | None:
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    reduction, first = given["reduction"], next(iter(given.values()))
    is_legacy = given.get("size_average") is not None or given.get("reduce") is not None
    if reduction == "none" or is_legacy or not program.has_batch_axis(first):
        return None

    def call(target: Callable | str, /, *args: Any, **kwargs: Any) -> fx.Node:
        return add_call(node, target, *args, **kwargs)

    unreduced = call(node.target, **{**given, "reduction": "none"})
    Meta(unreduced).loss_terms = True
    terms = call(widen, unreduced)
    if reduction == "sum":
        loss, divisor = call(torch.sum, terms), ""
    elif reduction == "batchmean":
        loss, divisor = call(operator.truediv, call(torch.sum, terms), call("size", first, 0)), "the batch size"
    else:
        loss, divisor = _mean(call, node.target, given, terms)
    done = "summed per device" + (divisor and f", divided by {divisor}")
    row = Row(NAME, location(node), f"{operator_name(node)} with reduction={reduction!r}", done)
    substitute(node, call("to", loss, node.meta["example_value"].dtype))
    return row


def _mean(call: Callable[..., fx.Node], loss: Callable, given: dict[str, Any], terms: fx.Node) -> tuple[fx.Node, str]:
    def divided_by(weights: fx.Node) -> fx.Node:
        return call(operator.truediv, call(torch.sum, terms), call(torch.sum, call(widen, weights)))

    if loss in (F.cross_entropy, F.nll_loss) and not given["target"].meta["example_value"].is_floating_point():
        weights = call(target_weights, given["target"], given["weight"], given["ignore_index"])
        return divided_by(weights), "the whole batch's count or weight of valid labels"
    if loss in (F.mse_loss, F.l1_loss) and given.get("weight") is not None:
        return divided_by(given["weight"]), "the whole batch's weight"
    if loss is F.ctc_loss:
        lengths = call(torch.as_tensor, given["target_lengths"], device=given["log_probs"].meta["example_value"].device)
        terms = call(operator.truediv, terms, call("clamp", lengths, min=1))
    return call(torch.mean, terms), "the whole batch's number of terms"
