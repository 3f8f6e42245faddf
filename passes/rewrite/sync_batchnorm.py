"""Whole-batch BatchNorm: mark each layer as a collective, a node that takes all shards and returns all shards."""

from fxdp.passes.meta import Meta
from fxdp.passes.program import Program, location
from fxdp.reporting import Row
from fxdp.runtime.ops.batchnorm import training_arguments

NAME = "sync batchnorm"


def sync_batchnorm(program: Program) -> list[Row]:
    rows = []
    for node in program.graph.nodes:
        given = training_arguments(node.target, node.args, node.kwargs)
        if given is None:
            continue
        if given.get("group") is not None:
            Meta(node).collective = Meta(node).across_processes = True
            rows.append(Row(NAME, location(node), "SyncBatchNorm", "uses the statistics of all processes' batches"))
        elif program.sync_batchnorm and len(program.devices) > 1 and program.has_batch_axis(given["input"]):
            Meta(node).collective = True
            rows.append(Row(NAME, location(node), "BatchNorm in training mode", "uses the whole batch's statistics"))
    _widen_blocks(program)
    return rows


def _widen_blocks(program: Program) -> None:
    """Have all devices together, not each replica, recompute a checkpointed block with a collective in it."""
    blocks = {Meta(node).block for node in program.graph.nodes if Meta(node).collective} - {None}
    for node in program.graph.nodes:
        if Meta(node).block in blocks:
            Meta(node).joint_block, Meta(node).block = Meta(node).block, None
