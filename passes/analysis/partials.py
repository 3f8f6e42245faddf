"""Recognising the reductions over the batch that each shard can do a part of."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxdp.passes.analysis.facts import Layout, Op, Trace, symbols_in
from fxdp.passes.analysis.rules import dims_of
from fxdp.runtime.ops import batchnorm_steps
from fxdp.runtime.ops import reductions as r


@dataclass(frozen=True)
class Reduction:
    """A node as ``finish(combine(stack(partial(shard.to(cast), dims, ...)), ...), dropped, ...)``."""

    cast: torch.dtype | None
    dims: r.Dims
    dropped: r.Dims
    partial: Callable
    partial_options: tuple
    combine: Callable
    combine_options: tuple


def recognise(node: fx.Node, trace: Trace, layout: Layout, may_be_empty: bool) -> Reduction | None:
    """The partial result and the combine for a node that only reduces its one input over the batch."""
    if node.target is batchnorm_steps.moments and layout.dim != 1 and not may_be_empty:
        return Reduction(None, (), (), batchnorm_steps.partial_moments, node.args[1:], batchnorm_steps.all_entries, ())
    ops = [op for op in trace.ops if op.name != "_to_copy"]  # autocast adds casts
    if len(ops) != 1 or len(trace.inputs) != 1 or trace.written or not trace.results:
        return None
    (op,), (given,) = ops, trace.inputs.values()
    source = op.args.get("self")
    if source is None or len(op.operands) != 1 or source.dtype.is_complex:
        return None
    if any(value.device != given.device for value in trace.results):
        return None
    if symbols_in([value for name, value in op.args.items() if name != "self"]):
        return None
    steps = None if may_be_empty and op.name not in ("sum", "mean", "any", "all") else _steps(op, layout)
    dims = dims_of(op.args.get("dim"), source.rank) if steps else ()
    if steps is None or layout.dim not in dims or (op.name in ("any", "all") and op.args.get("dim") == []):
        return None
    dtype = op.args.get("dtype") or source.dtype
    return Reduction(None if dtype == given.dtype else dtype, dims, () if op.args.get("keepdim") else dims, *steps)


def _steps(op: Op, layout: Layout) -> tuple[Callable, tuple, Callable, tuple] | None:
    name = op.name
    plain: dict[str, Any] = {
        "sum": (r.partial_sum, r.combine_sum),
        "nansum": (r.partial_nansum, r.combine_sum),
        "mean": (r.partial_mean, r.combine_mean),
        "count_nonzero": (r.partial_count, r.combine_sum),
        "any": (r.partial_count, r.combine_any),
        "all": (r.partial_count_zeros, r.combine_none),
    }
    if name in plain:
        return plain[name][0], (), plain[name][1], ()
    moments = {
        "var": r.combine_var,
        "std": r.combine_std,
        "var_mean": r.combine_var_mean,
        "std_mean": r.combine_std_mean,
    }
    if name in moments:
        correction = op.args.get("correction")
        return r.partial_moments, (), moments[name], (1 if correction is None else correction,)
    if name in ("amax", "amin", "max", "min"):
        largest = ("max" in name,)
        if len(op.results) == 1:
            return r.partial_extreme, largest, r.combine_extreme, largest
        return (r.partial_arg_extreme, largest, r.combine_arg_extreme, largest) if layout.outer == 1 else None
    if name == "linalg_vector_norm" and 1 <= op.args["ord"] < math.inf:
        return r.partial_norm, (op.args["ord"],), r.combine_norm, (op.args["ord"],)
    return None
