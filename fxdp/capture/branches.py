"""Branches on a random number that can go only one way, as layerdrop's does at a probability of zero."""

import operator
import random
from typing import Any

import torch
from torch import fx

from fxdp import _torch
from fxdp.passes.program import operator_name

_SWAPPED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


def known_outcome(condition: fx.Node, draws: list[_torch.Draw]) -> bool | None:
    """The value of ``condition``, if it compares a draw from [0, 1) with a number that no draw can cross."""
    name = operator_name(condition)
    if not condition.op.startswith("call") or name not in _SWAPPED or len(condition.args) != 2:
        return None
    left, right = condition.args
    for comparison, draw, other in ((name, left, right), (_SWAPPED[name], right, left)):
        if _is_unit_draw(draw, draws) and (bound := _number(other)) is not None:
            compare = getattr(operator, comparison)
            if bound >= 1 or bound < 0 or (comparison in ("lt", "ge") and bound == 0):
                return compare(0.5, 2 if bound >= 1 else -1)
    return None


def _number(value: Any) -> Any:
    """The number behind ``value``, if it has one. Comparing a symbolic number adds a guard."""
    value = value.meta.get("example_value") if isinstance(value, fx.Node) else value
    is_known = isinstance(value, torch.SymFloat) and value.node.hint is not None
    return value if is_known or isinstance(value, (int, float)) else None


def _is_unit_draw(node: Any, draws: list[_torch.Draw]) -> bool:
    if not isinstance(node, fx.Node) or any(operator_name(user).endswith("_") for user in node.users):
        return False
    if node.op == "placeholder":
        index = _torch.python_draw_index(node)
        function, args, kwargs = (None, (), {}) if index is None else draws[index]
        return function == random.random or (function == random.uniform and tuple(args) == (0, 1) and not kwargs)
    if node.target == "item" or (node.target is operator.getitem and node.args[1] == 0):
        return _is_unit_draw(node.args[0], draws)
    return node.target is torch.rand and _torch.statically_known_true(node.meta["example_value"].numel() == 1)
