"""Inputs and targets that may suit a model, for when the user gives none."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import tree
from fxdp.cli.target.inputs import Inputs, sample

_SPATIAL_SIZES: dict[Any, list[tuple[int, ...]]] = {
    nn.Conv1d: [(64,), (16000,)],
    nn.Conv2d: [(size, size) for size in (224, 32, 28, 64, 256, 299, 384)],
    nn.Conv3d: [(16, 32, 32)],
}
_SEQUENCE_LENGTH = 16


def guess_inputs(model: nn.Module, rows: int) -> Iterator[Inputs]:
    """Tensors that suit the first layer with weights, likeliest first; then no argument, if ``forward`` needs none."""
    layers = (item for item in model.named_modules() if not any(item[1].children()) and [*item[1].parameters()])
    name, layer = next(layers, ("", None))
    origin = f"guessed from the {type(layer).__name__} layer {name}".rstrip()
    if isinstance(layer, nn.Embedding):
        yield Inputs(origin, (torch.randint(layer.num_embeddings, (rows, _SEQUENCE_LENGTH)),))
    elif layer is not None:
        for shape in _row_shapes(layer):
            yield Inputs(origin, (sample((rows, *shape), next(layer.parameters()).dtype),))
    if _needs_no_argument(model):
        yield Inputs("as forward needs none")


def _row_shapes(layer: Any) -> list[tuple[int, ...]]:
    for kind, choices in _SPATIAL_SIZES.items():
        if isinstance(layer, kind):
            return [(layer.in_channels or 3, *sizes) for sizes in choices]  # a lazy layer has no size yet
    if isinstance(layer, nn.Linear):
        width = layer.in_features or _SEQUENCE_LENGTH
        return [(width,), (_SEQUENCE_LENGTH, width)]
    if isinstance(layer, nn.RNNBase):
        return [(_SEQUENCE_LENGTH, layer.input_size)]
    return []


def _needs_no_argument(model: nn.Module) -> bool:
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except (TypeError, ValueError):
        return False
    return all(parameter.default not in (parameter.empty, None) for parameter in parameters)


def guess_targets(output: Any) -> Iterator[Tensor]:
    """Classes for an output of scores, then values of the output's own shape."""
    for scores in tree.tensors(output)[:1]:
        for axis in (1, scores.dim() - 1) if scores.dim() > 1 else ():
            if scores.shape[axis] > 1:
                yield torch.randint(scores.shape[axis], scores.shape[:axis] + scores.shape[axis + 1 :])
        yield torch.rand(scores.shape, dtype=scores.dtype if scores.is_floating_point() else None)
