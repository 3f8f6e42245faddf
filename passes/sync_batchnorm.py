"""Synchronised BatchNorm: spell out the statistics, so that the analysis reduces them over the whole batch."""

import operator
from typing import Any

import torch

from fxdp.passes.open_blocks import substitute
from fxdp.passes.program import Program, add_call, location
from fxdp.reporting import Row
from fxdp.runtime.batchnorm import normalize_by_sums, row_moments, training_arguments, update_from_sums

NAME = "sync batchnorm"


def sync_batchnorm(program: Program) -> list[Row]:
    rows = []
    for node in list(program.graph.nodes) if program.sync_batchnorm else []:
        given = training_arguments(node.target, node.args, node.kwargs)
        if given and program.has_batch_axis(given["input"]):
            rows.append(Row(NAME, location(node), "BatchNorm in training mode", "uses the whole batch's statistics"))
            _spell_out(node, given)
    return rows


def _spell_out(node: torch.fx.Node, given: dict[str, Any]) -> None:
    x = given["input"]
    sums = add_call(node, torch.sum, add_call(node, row_moments, x), 0, keepdim=True)
    if given["running_mean"] is not None:
        count = add_call(node, operator.floordiv, add_call(node, "numel", x), add_call(node, "size", x, 1))
        running = given["running_mean"], given["running_var"]
        add_call(node, update_from_sums, *running, sums, count, given["momentum"])
    result = add_call(node, normalize_by_sums, x, sums, given["weight"], given["bias"], given["eps"])
    result.meta["example_value"] = node.meta["example_value"]
    substitute(node, result)
