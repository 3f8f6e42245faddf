"""transformers: leaving out a mask that is merely causal, as the plain model does.

In a trace, transformers builds the mask unless it can tell without reading a tensor that it is not needed. Attention
with a mask cannot skip the later keys, and takes up to three times as long.
"""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor, fx
from transformers import masking_utils

from fxdp import _torch
from fxdp.declared.registry import replace
from fxdp.passes.program import operator_name


def _is_only_causal(
    padding_mask: Tensor | None,
    q_length: int,
    kv_length: int,
    q_offset: Any,
    kv_offset: Any,
    local_attention_size: Any = None,
) -> Any:
    has_no_offset = isinstance(q_offset, int) and isinstance(kv_offset, int) and q_offset == 0 and kv_offset == 0
    is_whole = padding_mask is None and local_attention_size is None
    return True if is_whole and has_no_offset and q_length == kv_length else NotImplemented


def _counts_up(node: Any) -> bool:
    """Whether ``node`` is a range in steps of one, or rows that each are that range."""
    if not isinstance(node, fx.Node) or not node.op.startswith("call") or any(map(_may_write, node.users)):
        return False
    if node.target is torch.arange:
        return len(node.args) in (1, 2) and node.kwargs.keys() <= {"device"} and _is_long(node)
    if node.target in (operator.add, "add"):
        return not node.kwargs and isinstance(node.args[1], int) and _counts_up(node.args[0])
    name = node.target if node.op == "call_method" else None
    keeps_rows = name in ("expand", "to") or (name == "unsqueeze" and node.args[1:] == (0,))
    return keeps_rows and _is_long(node) and _has_length_of(node, node.args[0]) and _counts_up(node.args[0])


def _may_write(user: fx.Node) -> bool:
    """Whether it changes its operand, or gives a view of it through which other code may."""
    name, value = operator_name(user), user.meta.get("example_value")
    is_writer = name.endswith("_") or name in ("setitem", "setattr") or "out" in user.kwargs
    is_augmented = getattr(user.target, "__module__", None) == "_operator" and name.startswith("i")
    memory = {own.meta["example_value"].untyped_storage() for own in user.all_input_nodes if _is_tensor(own)}
    is_view = isinstance(value, (tuple, list)) or (isinstance(value, Tensor) and value.untyped_storage() in memory)
    return is_writer or is_augmented or (is_view and any(map(_may_write, user.users)))


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), Tensor)


def _is_long(node: fx.Node) -> bool:
    return node.meta["example_value"].dtype == torch.int64


def _has_length_of(node: fx.Node, source: Any) -> bool:
    return _torch.statically_known_true(node.meta["example_value"].shape[-1] == source.meta["example_value"].shape[-1])


def _has_parameters(function: Any, names: list[str]) -> bool:
    """Another release may give the function other arguments, and another meaning."""
    return inspect.isfunction(function) and list(inspect.signature(function).parameters) == names


def _no_packed_sequences(position_ids: Tensor) -> None:
    return None


_ignore = getattr(masking_utils, "_ignore_causal_mask_sdpa", None)
if _has_parameters(_ignore, list(inspect.signature(_is_only_causal).parameters)):
    replace(_ignore, _is_only_causal)
if _has_parameters(_find := getattr(masking_utils, "find_packed_sequence_indices", None), ["position_ids"]):
    replace(_find, _no_packed_sequences, applies_to=_counts_up)
