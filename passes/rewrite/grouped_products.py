"""Grouped matrix products: give each row its group in place of the groups' offsets, so that the rows can be split."""

from typing import Any

import torch

from fxdp.passes.program import Program, add_call, location, substitute
from fxdp.reporting import Row
from fxdp.runtime.ops.grouped import grouped_product, groups_of_rows, is_grouped_mm

NAME = "grouped products"


def split_grouped_products(program: Program) -> list[Row]:
    rows = []
    for node in list(program.graph.nodes):
        if (operands := _operands(node)) and _pays(program, *operands[:2]):
            x, matrices, offsets = operands
            groups = add_call(node, groups_of_rows, offsets, add_call(node, "size", x, 0))
            rows.append(Row(NAME, location(node), "rows that are sorted by group", "split in that order"))
            product = add_call(node, grouped_product, x, matrices, groups)
            product.meta["example_value"] = node.meta["example_value"]
            substitute(node, product)
    return rows


def _operands(node: Any) -> list[Any] | None:
    """The rows, the matrices and the offsets, if it is such a product and has no further option."""
    if not (node.op == "call_function" and is_grouped_mm(node.target)):
        return None
    given = [value for value in (*node.args, *node.kwargs.values()) if value is not None]
    is_usual = len(node.args) >= 2 and len(given) == 3 and (node.kwargs.get("offs") or node.args[2:3] == (given[2],))
    return given if is_usual and [value.meta["example_value"].dim() for value in given] == [2, 3, 1] else None


def _pays(program: Program, x: Any, matrices: Any) -> bool:
    if len(program.devices) < 2 or not program.has_batch_axis(x) or program.has_batch_axis(matrices):
        return False
    sizes = [node.meta["example_value"].shape[0] for node in (x, matrices)]
    hints: list[Any] = [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]
    least = program.costs.rows_per_matrix * len(program.devices)
    return None not in hints and hints[0] >= least * hints[1]
