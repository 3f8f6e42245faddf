"""Finding the weights of which a stage reads nothing but autocast's copy."""

import inspect

import torch
from torch import fx

from fxdp.passes.analysis.placement import Where
from fxdp.passes.codegen.stage_body import StageBody
from fxdp.passes.codegen.stages import StagePlan
from fxdp.passes.meta import Meta
from fxdp.passes.program import Program

_HALVES = (torch.float16, torch.bfloat16)


def cast_types(program: Program, plan: StagePlan) -> tuple[torch.dtype | None, ...]:
    """For each of the stage's weights, the smaller type in which it could be given that weight, if any."""
    inside = set(plan.nodes)

    def is_product_elsewhere(node: fx.Node) -> bool:
        # Shared nodes are in no stage's list, and run in each stage that needs them.
        is_elsewhere = node not in inside and program.analysis.where(node) is not Where.SHARED
        return is_elsewhere and program.analysis.traces[node].multiply_adds > 0

    def common_type(weight: fx.Node) -> torch.dtype | None:
        users = [user for user in weight.users if not is_product_elsewhere(user)]
        # The gradients of several uses would be summed in the smaller type.
        return _cast_by(program, users[0], weight) if len(users) == 1 else None

    return tuple(map(common_type, plan.weights))


def cast_before_chunks(program: Program, plan: StagePlan, body: StageBody) -> None:
    """Cast those weights as they are fetched, so that compiled code gets one type, with or without CUDA graphs."""
    for weight, dtype in zip(plan.weights, cast_types(program, plan), strict=True):
        if dtype is not None:
            with body.graph.inserting_after(fetched := body.weights[weight]):
                cast = body.graph.call_method("to")
            fetched.replace_all_uses_with(cast)
            cast.args = fetched, dtype


def _cast_by(program: Program, user: fx.Node, weight: fx.Node) -> torch.dtype | None:
    trace, value = program.analysis.traces[user], program.analysis.traces[weight].result
    is_product = trace.multiply_adds and (user.op == "call_method" or not inspect.isfunction(user.target))
    # A checkpointed block casts again in backward, and so sees the weight as it is by then.
    if not is_product or Meta(user).block or Meta(user).joint_block or value.rank < 2 or value.dtype != torch.float32:
        return None
    readers = [op for op in trace.ops if any(operand.storage == value.storage for _, operand in op.operands)]
    is_only_cast = [op.name for op in readers] == ["_to_copy"] and readers[0].results[0].dtype in _HALVES
    return readers[0].results[0].dtype if is_only_cast else None
