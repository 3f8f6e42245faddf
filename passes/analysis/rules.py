"""Along which axes each ATen operator treats the entries independently.

Shapes do half of the work: a result counts as per-sample only if exactly one of its axes depends on the batch size,
and an operand that is not split has no such axis. So a contraction over the batch, or an outer product of it with
itself, needs no rule. An operator without a rule or a decomposition mixes.

To add an operator, name it (as `operator_family` does) above the rule that fits it, or write a rule beside these.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fxdp import _torch
from fxdp.passes.analysis.facts import Batch, Layout, Op, Size, Value, operator_family, quotient, values_in


@dataclass(frozen=True)
class OpCall:
    """An operator, with the layout of each operand that is split."""

    op: Op
    layouts: dict[int, Layout]
    batch: Batch

    def __getitem__(self, name: str) -> Any:
        return self.op.args.get(name)

    def layout(self, value: Value | None) -> Layout | None:
        return self.layouts.get(value.key) if value else None

    @property
    def split(self) -> list[tuple[str, Value, Layout]]:
        return [(name, value, self.layouts[value.key]) for name, value in self.op.operands if value.key in self.layouts]

    def only(self, *names: str) -> bool:
        return all(name in names for name, _, _ in self.split)

    def all_split(self) -> bool:
        return len(self.split) == len(self.op.operands)


Rule = Callable[[OpCall], bool]
Resize = Callable[[OpCall, Value, int], Size | None]  # (call, result, its batch axis) -> its number of blocks

INDEPENDENT: dict[str, Rule] = {}
RESIZING: dict[str, Resize] = {}


def _applies_to(names: str, table: dict = INDEPENDENT) -> Callable:
    def register(rule: Callable) -> Callable:
        table.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def rule_for(op: _torch.OpOverload) -> Rule | None:
    rule = INDEPENDENT.get(operator_family(op))
    if rule is None and op.namespace == "aten":
        return _anywhere if torch.Tag.pointwise in op.tags else _along_dim if torch.Tag.reduction in op.tags else None
    return rule


def dims_of(given: Any, rank: int) -> tuple[int, ...]:
    """A ``dim`` argument as non-negative axes; ``None`` and the empty list mean all."""
    dims = [given] if isinstance(given, int) else given or range(rank)
    return tuple(dim % max(rank, 1) for dim in dims)


# Operators that hand on their operand's values, so that row numbers stay row numbers.
MOVES = "alias clone detach _to_copy lift_fresh permute t transpose unsqueeze"


@_applies_to(MOVES)
@_applies_to("copy fill zero masked_fill floor_divide _prelu_kernel log_sigmoid_forward hardswish complex polar")
@_applies_to("empty_like zeros_like ones_like full_like rand_like randn_like randint_like view_as_real view_as_complex")
@_applies_to("native_dropout bernoulli normal uniform exponential random poisson gelu _conj __and__ __or__ __iand__")
@_applies_to("mm bmm mv addmm baddbmm addmv __ior__ leaky_relu _conj_physical")
def _anywhere(call: OpCall) -> bool:
    return True


@_applies_to("_softmax _log_softmax _safe_softmax cumsum cumprod cummax cummin logcumsumexp sort topk kthvalue")
@_applies_to("median nanmedian mode glu select unbind linalg_cross _fft_r2c _fft_c2r _fft_c2c flip roll unfold")
def _along_dim(call: OpCall) -> bool:
    given = next((call[name] for name in ("dim", "dims", "dimension") if name in call.op.args), None)
    return all(layout.dim not in dims_of(given, value.rank) for _, value, layout in call.split)


@_applies_to("squeeze")
def _squeeze(call: OpCall) -> bool:
    """Independent along the other axes. On a shard of one row, the batch axis would be squeezed too."""
    return call["dim"] == [] or _along_dim(call)


@_applies_to("stack")
def _all_split_alike(call: OpCall) -> bool:
    return call.all_split() and len({layout.dim for _, _, layout in call.split}) == 1


@_applies_to("diagonal")
def _diagonal(call: OpCall) -> bool:
    ((_, value, layout),) = call.split
    return layout.dim not in dims_of([call["dim1"], call["dim2"]], value.rank)


def _leading(names: str, trailing: int) -> None:
    """Add the rule for operators that work on the last ``trailing`` axes of their first operand."""

    @_applies_to(names)
    def rule(call: OpCall) -> bool:
        first = call.op.operands[0][0]
        return call.only(first) and all(layout.dim < value.rank - trailing for _, value, layout in call.split)


_leading("reflection_pad1d replication_pad1d multinomial", 1)
_leading("upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d", 1)
_leading("reflection_pad2d replication_pad2d tril triu", 2)
_leading("avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices adaptive_max_pool2d col2im", 2)
_leading("upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d", 2)
_leading("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", 2)
_leading("linalg_inv_ex linalg_cholesky_ex cholesky cholesky_inverse _linalg_det _linalg_slogdet linalg_matrix_exp", 2)
_leading("_linalg_eigh linalg_eig _linalg_eigvals linalg_eigvals _linalg_svd linalg_qr geqrf linalg_pinv", 2)
_leading("linalg_lu linalg_lu_factor_ex linalg_ldl_factor_ex", 2)
_leading("reflection_pad3d replication_pad3d pixel_shuffle pixel_unshuffle im2col", 3)
_leading("avg_pool3d _adaptive_avg_pool3d max_pool3d_with_indices adaptive_max_pool3d", 3)
_leading("upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d", 3)


@_applies_to("_linalg_solve_ex linalg_solve_triangular triangular_solve cholesky_solve _cholesky_solve_helper")
@_applies_to("linalg_lu_solve linalg_ldl_solve lu_unpack linalg_householder_product linalg_lstsq")
def _matrices(call: OpCall) -> bool:
    """Independent along a stack of matrices or, in an operand with one axis less than the first, of vectors."""
    (_, first), *others = call.op.operands
    own = call.layout(first)
    for _, value in others:
        layout = call.layout(value)
        if value.rank == first.rank - 1 and not (layout and own and layout.dim == own.dim):
            # Solvers tell vectors from matrices by their shape, which a shard's size may come to match.
            if layout or (own and value.rank > 1):
                return False
        elif layout and value.rank != first.rank - 1 and layout.dim >= value.rank - 2:
            return False
    return own is None or own.dim < first.rank - 2


@_applies_to("convolution native_group_norm channel_shuffle")
def _first_axis(call: OpCall) -> bool:
    return call.only("input", "self") and all(layout.dim == 0 for _, _, layout in call.split)


@_applies_to("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler max_unpool2d max_unpool3d")
def _first_axis_of_all(call: OpCall) -> bool:
    return call.all_split() and all(layout.dim == 0 and value.rank > 3 for _, value, layout in call.split)


@_applies_to("_cdist_forward _euclidean_dist")
def _rows_of_both(call: OpCall) -> bool:
    return all(layout.dim < value.rank - 1 for _, value, layout in call.split)


@_applies_to("native_layer_norm _fused_rms_norm")
def _layer_norm(call: OpCall) -> bool:
    free = call["input"].rank - len(call["normalized_shape"])
    return call.only("input") and all(layout.dim < free for _, _, layout in call.split)


@_applies_to("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm")
def _batch_norm(call: OpCall) -> bool:
    """Independent along channels, which is how instance norm is computed; along samples only in eval mode."""
    layout = call.layout(call["input"])
    return layout is not None and (layout.dim == 1 or not call["training"])


@_applies_to("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu")
@_applies_to("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _attention(call: OpCall) -> bool:
    layout = call.layout(call["query"])
    if layout is None or any(lay.dim >= value.rank - 2 for _, value, lay in call.split):
        return False
    # With grouped queries, which shared head a query reads depends on its place in the whole batch.
    return all(call.layout(call[name]) or call[name].shape[layout.dim] == 1 for name in ("key", "value"))


@_applies_to("constant_pad_nd")
def _pad(call: OpCall) -> bool:
    ((_, value, layout),) = call.split
    start = 2 * (value.rank - 1 - layout.dim)
    return all(amount == 0 for amount in call["pad"][start : start + 2])


@_applies_to("embedding")
def _embedding(call: OpCall) -> bool:
    return call.only("indices") and not call["scale_grad_by_freq"]


@_applies_to("mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy")
@_applies_to("binary_cross_entropy_with_logits")
def _unreduced(call: OpCall) -> bool:
    return call["reduction"] == 0


@_applies_to("nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward")
def _unreduced_over_classes(call: OpCall) -> bool:
    layout = call.layout(call["self"])
    is_class_axis = layout is None or layout.dim == min(1, call["self"].rank - 1)
    return _unreduced(call) and call.only("self", "target") and not is_class_axis


@_applies_to("bucketize")
def _bucketize(call: OpCall) -> bool:
    return call.only("self")


@_applies_to("index_select")
def _index_select(call: OpCall) -> bool:
    return call.only("index") or (call.only("self") and _along_dim(call))


@_applies_to("index_fill")
def _index_fill(call: OpCall) -> bool:
    return call.layout(call["self"]) is not None and call.layout(call["index"]) is None and _along_dim(call)


@_applies_to("index_add index_copy index_reduce")
def _index_update(call: OpCall) -> bool:
    return _index_fill(call) and call.layout(call["source"]) == call.layout(call["self"])


@_applies_to("gather")
def _gather(call: OpCall) -> bool:
    if call.only("index"):
        return not _along_dim(call)  # a look-up in a table; along another axis, row i would read the table's row i
    return _scatter(call)


@_applies_to("scatter scatter_add scatter_reduce")
def _scatter(call: OpCall) -> bool:
    return _all_split_alike(call) and _along_dim(call)


def row_index(call: OpCall) -> Value | None:
    """The index tensor that an indexing operator applies to the batch axis."""
    layout = call.layout(call["self"]) if call["indices"] and isinstance(call["indices"], list) else None
    return call["indices"][layout.dim] if layout and layout.dim < len(call["indices"]) else None


@_applies_to("index _unsafe_index")
def _index(call: OpCall) -> bool:
    indices = list(values_in(call["indices"]))
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        return False
    rows, own = row_index(call), call.layout(call["self"])
    if own is None:
        return True
    if rows is None:
        return not any(map(call.layout, indices))
    # Each shard will count its rows from zero, so the numbers must serve no other purpose here.
    counting = [index for index in indices if (layout := call.layout(index)) and layout.counts_rows]
    return counting == [rows] and call["self"].shape[own.dim] == call.batch.symbol


@_applies_to("index_put _index_put_impl")
def _index_put(call: OpCall) -> bool:
    own, (mask, *others) = call.layout(call["self"]), call["indices"]
    if own and mask and mask.dtype == torch.bool and not others:
        fills_one_value = all(size == 1 for size in call["values"].shape)
        return fills_one_value and (call.layout(mask) is not None or own.dim >= mask.rank)
    values = call.layout(call["values"])
    return own is not None and _index(call) and not (values and values.counts_rows)


# --- Operators that take sizes, and may change the length of the batch axis ---


def _source(call: OpCall) -> tuple[Value, Layout | None]:
    return call["self"], call.layout(call["self"])


@_applies_to("empty zeros ones full rand randn randint new_empty new_zeros new_ones new_full", RESIZING)
def _factory(call: OpCall, result: Value, axis: int) -> Size | None:
    return 1


@_applies_to("view _unsafe_view _reshape_alias", RESIZING)
def _view(call: OpCall, result: Value, axis: int) -> Size | None:
    """The blocks of a view: as many precede the batch in row-major order as before."""
    source, layout = _source(call)
    if layout is None:
        return None
    return quotient(math.prod(source.shape[: layout.dim]) * layout.outer, math.prod(result.shape[:axis]))


@_applies_to("expand", RESIZING)
def _expand(call: OpCall, result: Value, axis: int) -> Size | None:
    _, layout = _source(call)
    return layout.outer if layout else 1


@_applies_to("repeat", RESIZING)
def _repeat(call: OpCall, result: Value, axis: int) -> Size | None:
    _, layout = _source(call)
    times = call["repeats"][axis]
    return 1 if layout is None else None if times == 0 or call.batch.affects(times) else layout.outer * times


@_applies_to("cat", RESIZING)
def _cat(call: OpCall, result: Value, axis: int) -> Size | None:
    parts = [(value, call.layout(value)) for value in call["tensors"] if value.shape != (0,)]
    blocks = {layout and (layout.dim, quotient(value.shape[layout.dim], layout.outer)) for value, layout in parts}
    if len(blocks) > 1 or None in blocks:
        return None
    return quotient(result.shape[axis], blocks.pop()[1])  # type: ignore[index]


@_applies_to("slice split split_with_sizes unsafe_split", RESIZING)
def _slice(call: OpCall, result: Value, axis: int) -> Size | None:
    """The blocks of a slice. Along the batch axis, only whole blocks may be cut out."""
    source, layout = _source(call)
    if layout is None:
        return None
    cuts = [call["start"] or 0, call["split_size"] or 0, *(call["split_sizes"] or ())]
    if dims_of(call["dim"], source.rank) != (layout.dim,):
        return None if call.batch.affects([*cuts, call["end"], call["step"]]) else layout.outer
    block = quotient(source.shape[axis], layout.outer)
    if call["step"] not in (None, 1) or any(quotient(cut, block) is None for cut in cuts):
        return None
    if call.batch.affects(call["end"]):
        if quotient(call["end"], block) is None:  # it may lie beyond the batch, and yet inside a shard
            return None
    elif call["end"] is not None and result.shape != source.shape:
        return None
    return quotient(result.shape[axis], block)
