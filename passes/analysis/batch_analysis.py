"""Batch analysis: which nodes are shared, per sample or mixing."""

from collections import Counter

import torch
from torch import fx, nn

from fxdp.declared.call import DeclaredCall
from fxdp.devices.subclasses import has_own_class
from fxdp.passes.analysis import Analysis
from fxdp.passes.analysis.bottleneck import find_bottleneck
from fxdp.passes.analysis.placement import Where
from fxdp.passes.program import Program, location, operator_name
from fxdp.reporting import Row
from fxdp.runtime.weights.buckets import is_plain

NAME = "batch analysis"


def analyse_batch(program: Program) -> list[Row]:
    analysis = program.analysis = Analysis(program)
    program.held_in_place = {node for node in program.state if _is_held_in_place(program, node)}
    rows = []
    for node, placement in analysis.placements.items():
        name = node.target.declaration.name if isinstance(node.target, DeclaredCall) else operator_name(node)
        place = location(node)
        if (argument := program.arguments.get(node)) and argument.axis is not None:
            rows.append(Row(NAME, argument.name, f"input with the batch on axis {argument.axis}", "scattered"))
        elif argument:
            rows.append(Row(NAME, argument.name, "input without a batch axis", f"goes whole to every {program.unit}"))
        elif placement.mixes:
            rows.append(Row(NAME, place, f"{name} may mix samples", "runs once, on the gathered batch"))
        elif isinstance(node.target, DeclaredCall) and placement.where is Where.SPREAD:
            rows.append(Row(NAME, place, f"{name} is declared per sample", "runs as it is on each shard"))
        elif placement.where is Where.REDUCED:
            done = f"a partial result per {'shard' if program.is_pipeline else 'device'}, then combined"
            rows.append(Row(NAME, place, f"{name} over the batch", done))
        elif node in analysis.shard_statistics:
            hint = "; sync_batchnorm=True uses the whole batch's" if len(program.devices) > 1 else ""
            rows.append(Row(NAME, "model", "BatchNorm in training mode", f"uses each shard's statistics{hint}"))
        if node in analysis.gathered and node in program.results:
            done = "gathered, and scattered again where needed, so that gradients pass through it"
            rows.append(Row(NAME, place, f"{name} is kept or returned, and used further", done))
    uncounted = analysis.uncounted  # which any figure would hide
    if not uncounted and (bottleneck := find_bottleneck(analysis)):
        node, share = bottleneck
        where = "on the whole batch" if program.is_pipeline else "on the first device"
        done = f"keeps {share:.0%} of the multiply-adds {where}"
        rows.append(Row(NAME, location(node), f"{operator_name(node)} is not split by sample", done))
    counts = Counter(analysis.where(node) for node, trace in analysis.traces.items() if trace.ops)
    found = (
        f"{counts[Where.SPREAD]} per-sample, {counts[Where.SHARED]} shared and {counts[Where.ONCE]} other operations"
    )
    done = (
        f"{analysis.spread_share:.0%} of the multiply-adds are {'cut into shards' if program.is_pipeline else 'spread'}"
    )
    return [*rows, Row(NAME, "model", found, f"the work of {', '.join(uncounted)} is not known" if uncounted else done)]


def _is_held_in_place(program: Program, node: fx.Node) -> bool:
    """Whether a tensor of the model keeps its address from call to call, and is dense."""
    tensor = program.examples[node]
    if program.analysis.is_changed(node):
        return True
    is_quantized = has_own_class(tensor) and not tensor.requires_grad  # the trace has inlined what its class does
    if not (is_plain(tensor) or is_quantized) or tensor.device.type != program.devices[0].type:
        return False
    if not tensor.is_contiguous() and torch.empty_like(tensor, device="meta").stride() != tensor.stride():
        return False  # a view with gaps or repeats
    # A declaration of fxdp's own takes tensors that belong to a weight, such as the scales of a quantized one.
    targets = (user.target for user in node.users)
    if tensor in program.references and any(isinstance(own, DeclaredCall) and own.declaration.fake for own in targets):
        return True
    return isinstance(tensor, nn.Parameter) or program.references.is_registered(tensor)
