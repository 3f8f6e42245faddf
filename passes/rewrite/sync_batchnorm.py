"""Whole-batch BatchNorm: mark each layer as a collective, a node that takes all shards and returns all shards.

Under ``compile=True`` a layer is taken apart instead, so that most of its work lies within the stages.
"""

from typing import Any

import torch
from torch import fx

from fxdp.passes.meta import Meta
from fxdp.passes.program import Program, add_call, location
from fxdp.reporting import Row
from fxdp.runtime.ops import batchnorm_steps as steps
from fxdp.runtime.ops.batchnorm import training_arguments

NAME = "sync batchnorm"

_TENSORS = ("input", "weight", "bias", "running_mean", "running_var")


def sync_batchnorm(program: Program) -> list[Row]:
    rows = []
    for node in list(program.graph.nodes):
        given = training_arguments(node.target, node.args, node.kwargs)
        if given is None:
            continue
        if given.get("group") is not None:
            Meta(node).collective = Meta(node).across_processes = True
            rows.append(Row(NAME, location(node), "SyncBatchNorm", "uses the statistics of all processes' batches"))
        elif program.sync_batchnorm and len(program.devices) > 1 and program.has_batch_axis(given["input"]):
            rows.append(Row(NAME, location(node), "BatchNorm in training mode", "uses the whole batch's statistics"))
            if program.inductor and _is_usual(node, given):
                _take_apart(node, given)
            else:
                Meta(node).collective = True
    _widen_blocks(program)
    return rows


def _is_usual(node: fx.Node, given: dict[str, Any]) -> bool:
    """Whether the layer is outside any checkpoint, and has constant settings, valid types and a usual input."""
    x, *vectors = (own.meta["example_value"] for name in _TENSORS if (own := given.get(name)) is not None)
    is_constant = not any(isinstance(given[name], fx.Node) for name in ("momentum", "eps"))
    allowed = x.dtype, torch.promote_types(x.dtype, torch.float32)
    has_types = all(own.dtype in allowed for own in vectors)
    # For any other input, torch's kernels give a result in another layout than the formula does.
    strides = [_hint(stride) for stride in x.stride()]
    if x.dim() > 3 and strides[1] == 1:  # channels last
        strides.append(strides.pop(1))
    is_dense = strides == sorted(strides, reverse=True)
    return is_constant and all(map(_hint, x.shape)) and has_types and is_dense and Meta(node).block is None


def _hint(size: Any) -> int:
    """The value in the traced call, or zero if it depends on the data."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def _take_apart(node: fx.Node, given: dict[str, Any]) -> None:
    x, weight, bias, mean, variance = map(given.get, _TENSORS)
    table = add_call(node, steps.moments, x, given["eps"])
    if mean is not None:
        add_call(node, steps.update_running, table, mean, variance, given["momentum"], given["eps"])
    node.op, node.target, node.args, node.kwargs = "call_function", steps.normalize, (x, table, weight, bias), {}


def _widen_blocks(program: Program) -> None:
    """Have all devices together, not each replica, recompute a checkpointed block with a collective in it."""
    blocks = {Meta(node).block for node in program.graph.nodes if Meta(node).collective} - {None}
    for node in program.graph.nodes:
        if Meta(node).block in blocks:
            Meta(node).joint_block, Meta(node).block = Meta(node).block, None
