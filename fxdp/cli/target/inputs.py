"""Inputs for a model, from the command line or from its file."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fxdp.cli.errors import UsageError
from fxdp.cli.memory import require_room
from fxdp.cli.target.loading import ModelFile

TARGET = "target"
ROWS_PER_DEVICE = 2  # of the inputs that fxdp makes up
IGNORED = -100  # the label that torch's losses skip by default
_MOST_LISTED = 8
_COPIES = 4  # of an input: the original, the first device's, the shards, and the first layer's result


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
        return {name: value for name, value in self.kwargs.items() if self.criterion is None or name != TARGET}


class Spec(NamedTuple):
    name: str | None
    shape: list[int]
    dtype: torch.dtype


def with_criterion(model: Callable, criterion: Callable | None) -> Callable:
    """A function that takes the arguments of ``parallelize(model, criterion=criterion)``."""

    def call(*args: Any, **kwargs: Any) -> Any:
        assert criterion is not None
        labels = kwargs.pop(TARGET)
        return criterion(model(*args, **kwargs), labels)

    return model if criterion is None else call


def parse_inputs(texts: Sequence[str]) -> list[Spec]:
    specs = [_parse(text) for text in texts]
    names = [spec.name for spec in specs if spec.name]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise UsageError(f"--input names {min(repeated)} twice.\nGive each input once.")
    size = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)
    require_room(_COPIES * size, f"--input {' '.join(texts)}")
    return specs


def filled(specs: list[Spec]) -> list[Inputs]:
    """Ways to fill the tensors, best first: rows that differ, then integers that are all one."""
    has_integers = any(not (spec.dtype.is_floating_point or spec.dtype.is_complex) for spec in specs)
    return [_filled(specs, varied) for varied in (True, False)[: 1 + has_integers]]


def _parse(text: str) -> Spec:
    name, equals, rest = text.rpartition("=")
    shape, colon, dtype_name = rest.partition(":")
    if equals and not name.isidentifier():
        raise UsageError(f"--input {text}: {name!r} is not an argument's name.\nWrite it as in input_ids=8x128:int64.")
    if not re.fullmatch(r"[1-9][0-9]{0,18}(x[1-9][0-9]{0,18})*", shape):
        raise UsageError(f"--input {text}: {shape!r} is not a shape.\nJoin positive sizes with x, as in 8x3x224x224.")
    dtype = vars(torch).get(dtype_name.removeprefix("torch.")) if colon else torch.float32
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"--input {text}: {dtype_name!r} is not a dtype.\nUse one such as float32, int64 or bool.")
    return Spec(name or None, [int(size) for size in shape.split("x")], dtype)


def _filled(specs: list[Spec], varied: bool) -> Inputs:
    try:
        values = [(spec.name, sample(spec.shape, spec.dtype, varied)) for spec in specs]
    except (RuntimeError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"--input: cannot make it: {reason}\nUse a smaller shape or a common dtype.") from error
    args = tuple(value for name, value in values if name is None)
    return Inputs("from --input", args, {name: value for name, value in values if name})


def sample(shape: Sequence[int], dtype: torch.dtype, varied: bool = True) -> torch.Tensor:
    """A random tensor. Integers are 0 or 1, which are valid as tokens, as classes and as a mask."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype)
    if not varied:
        return torch.ones(shape, dtype=dtype)
    values = torch.randint(2, tuple(shape), dtype=dtype)
    if values.dim() > 1 and shape[-1] > 1:
        values[..., 0] = 1  # a mask must leave something of each row
    return values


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
            f"example_inputs in {file.label} is a {type(examples).__name__}.\n"
            "Make it a tuple of positional arguments or a dict of keyword arguments."
        )
    return Inputs(origin, (), dict(examples))


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{'x'.join(map(str, value.shape)) or 'scalar'}:{str(value.dtype).removeprefix('torch.')}"
    if isinstance(value, Mapping) and len(value) <= _MOST_LISTED:
        return "{" + ", ".join(f"{key}: {_describe(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return f"{type(value).__name__} of {len(value)}"
    return repr(value) if value is None or isinstance(value, (int, float)) else type(value).__name__
