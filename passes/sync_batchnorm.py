"""Synchronised BatchNorm: spell out the statistics, so that the analysis reduces them over the whole batch."""

import operator
from typing import Any

import torch

from fxdp.passes.open_blocks import substitute
from fxdp.passes.program import Program, add_call, location
from fxdp.reporting import Row
from fxdp.runtime.batchnorm import normalize, statistics_dims, training_arguments, update_running
from fxdp.runtime.reductions import widen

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
    dims = statistics_dims(x.meta["example_value"].dim())
    moments = add_call(node, torch.var_mean, add_call(node, widen, x), dims, correction=0, keepdim=True)
    variance, mean = (add_call(node, operator.getitem, moments, index) for index in range(2))
    if given["running_mean"] is not None:
        count = add_call(node, operator.floordiv, add_call(node, "numel", x), add_call(node, "size", x, 1))
        running = given["running_mean"], given["running_var"]
        add_call(node, update_running, *running, mean, variance, count, given["momentum"])
    result = add_call(node, normalize, x, mean, variance, given["weight"], given["bias"], given["eps"])
    result.meta["example_value"] = node.meta["example_value"]
    substitute(node, result)
