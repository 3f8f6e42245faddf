"""Whole-batch BatchNorm: mark each layer as a collective, a node that takes all shards and returns all shards."""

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
            node.meta["collective"] = node.meta["across_processes"] = True
            rows.append(Row(NAME, location(node), "SyncBatchNorm", "uses the statistics of all processes' batches"))
        elif program.sync_batchnorm and len(program.devices) > 1 and program.has_batch_axis(given["input"]):
            node.meta["collective"] = True
            rows.append(Row(NAME, location(node), "BatchNorm in training mode", "uses the whole batch's statistics"))
    _widen_blocks(program)
    return rows


def _widen_blocks(program: Program) -> None:
    """A checkpointed block with a collective in it is recomputed by all devices together, not by each replica."""
    blocks = {node.meta["block"] for node in program.graph.nodes if "block" in node.meta and "collective" in node.meta}
    for node in program.graph.nodes:
        if node.meta.get("block") in blocks:
            node.meta["joint_block"] = node.meta.pop("block")
