"""Inputs for a model: from the command line, from its file, or guessed."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fxdp.cli.errors import UsageError
from fxdp.cli.loading import ModelFile

_SPATIAL_SIZES = {nn.Conv1d: (64,), nn.Conv2d: (224, 224), nn.Conv3d: (16, 32, 32)}
_SEQUENCE_LENGTH = 16


@dataclass(frozen=True)
class Inputs:
    origin: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    criterion: Callable[..., Any] | None = None  # takes kwargs["target"]

    def __str__(self) -> str:
        values = [*map(_describe, self.args), *(f"{name}={_describe(value)}" for name, value in self.kwargs.items())]
        return f"{', '.join(values) or 'no arguments'} ({self.origin})"

    @property
    def model_kwargs(self) -> dict[str, Any]:
        return {name: value for name, value in self.kwargs.items() if self.criterion is None or name != "target"}


def parse_inputs(specs: Sequence[str]) -> Inputs | None:
    return Inputs("from --input", tuple(map(_parse_tensor, specs))) if specs else None


def inputs_in(file: ModelFile) -> Inputs | None:
    examples, origin = file.names.get("example_inputs"), "from example_inputs"
    if examples is None:
        return None
    if isinstance(examples, torch.Tensor):
        return Inputs(origin, (examples,))
    if isinstance(examples, (tuple, list)):
        return Inputs(origin, tuple(examples))
    if not isinstance(examples, Mapping):
        raise UsageError(
            f"example_inputs in {file.path.name} is a {type(examples).__name__}.\n"
            "Make it a tuple of positional arguments or a dict of keyword arguments."
        )
    criterion = file.names.get("criterion") if "target" in examples else None
    if criterion is not None and not callable(criterion):
        raise UsageError(
            f"criterion in {file.path.name} is a {type(criterion).__name__}, which cannot be called.\n"
            "Make it a module or a function of (output, target)."
        )
    return Inputs(origin if criterion is None else f"{origin}, with criterion", (), dict(examples), criterion)


def guess_inputs(model: nn.Module, rows: int) -> Inputs | None:
    """One tensor that suits the first layer with weights, if that is of a known kind."""
    for name, layer in model.named_modules():
        weight = next(layer.parameters(), None)
        if weight is None or any(layer.children()):
            continue
        shape = _shape_for(layer, rows)
        if shape is None:
            return None
        dtype = torch.int64 if isinstance(layer, nn.Embedding) else weight.dtype
        return Inputs(f"guessed from the {type(layer).__name__} layer {name}".rstrip(), (_sample(shape, dtype),))
    return None


def _shape_for(layer: Any, rows: int) -> tuple[int, ...] | None:
    for kind, sizes in _SPATIAL_SIZES.items():
        if isinstance(layer, kind):
            return rows, layer.in_channels, *sizes
    if isinstance(layer, nn.Linear):
        return rows, layer.in_features
    if isinstance(layer, nn.Embedding):
        return rows, _SEQUENCE_LENGTH
    if isinstance(layer, nn.RNNBase):
        return rows, _SEQUENCE_LENGTH, layer.input_size
    return None


def _parse_tensor(spec: str) -> torch.Tensor:
    shape, colon, dtype_name = spec.partition(":")
    if not re.fullmatch(r"[1-9][0-9]*(x[1-9][0-9]*)*", shape):
        raise UsageError(f"--input {spec}: {shape!r} is not a shape.\nJoin positive sizes with x, as in 8x3x224x224.")
    dtype = vars(torch).get(dtype_name) if colon else torch.float32
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"--input {spec}: {dtype_name!r} is not a dtype.\nUse one such as float32, int64 or bool.")
    try:
        return _sample([int(size) for size in shape.split("x")], dtype)
    except (RuntimeError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"--input {spec}: cannot make it: {reason}\nUse a smaller shape or a common dtype.") from error


def _sample(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype)
    return torch.ones(shape, dtype=dtype)  # valid as a token, as a class and as a mask


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{'x'.join(map(str, value.shape)) or 'scalar'}:{str(value.dtype).removeprefix('torch.')}"
    return repr(value) if value is None or isinstance(value, (int, float)) else type(value).__name__
