"""The two kinds of BatchNorm that Dynamo cannot trace: ``momentum=None``, and ``nn.SyncBatchNorm`` under DDP."""

import operator
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import fx, nn

from fxdp import _torch
from fxdp._torch import TracedCall, Variable
from fxdp.passes.meta import Meta
from fxdp.passes.program import operator_name
from fxdp.runtime.ops.batchnorm import batch_norm, named_arguments

_ARGUMENTS = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
_CONVERSIONS = ("item", "float", "sym_float")


def process_group_name() -> str | None:
    """The name of the default process group, if there is one."""
    return dist.group.WORLD.group_name if dist.is_available() and dist.is_initialized() else None  # type: ignore[union-attr]


def rewrite_batch_norm(call: TracedCall) -> Variable | None:
    """The result of ``call``, if it belongs to a BatchNorm that Dynamo cannot trace."""
    layer = call.caller(nn.SyncBatchNorm.forward)
    if layer is not None and dist.is_available() and call.function is dist.is_initialized:
        return call.constant(False)  # it then calls F.batch_norm, which gets the group below
    if call.function is not F.batch_norm:
        return None
    given = named_arguments(F.batch_norm, call.args, call.kwargs) or {}
    args = {name: given[name] if _torch.is_variable(given[name]) else call.constant(given[name]) for name in _ARGUMENTS}
    counter, group = _counter_behind(_torch.node_of(args["momentum"])), _group_of(layer)
    if counter is None and group is None:
        return None
    if counter is not None:
        args["momentum"] = call.variable_for(counter)
    return call.add_node(batch_norm, *args.values(), call.constant(group))


def _group_of(layer: Any) -> str | None:
    if layer is None or not layer.training or process_group_name() is None:
        return None
    group: Any = layer.process_group or dist.group.WORLD
    return group.group_name if dist.get_world_size(group) > 1 else None


def _counter_behind(momentum: fx.Node | None) -> fx.Node | None:
    """The tensor ``n``, if the momentum is ``1 / n``."""
    if momentum is None or momentum.target is not operator.truediv or momentum.args[0] != 1:
        return None
    node: Any = momentum.args[1]
    steps = []
    while isinstance(node, fx.Node) and node.op.startswith("call") and operator_name(node) in _CONVERSIONS:
        steps.append(node)
        node = node.args[0]
    if not any(step.target == "item" for step in steps):
        return None
    for step in (momentum, *steps):
        Meta(step).replaced = True
    return node
