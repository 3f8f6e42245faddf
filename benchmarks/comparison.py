"""What training steps leave behind, and how far that is from what they leave on one device."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Many float64 models take a softmax, a norm or the loss in float32.
TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-4}
# Some gradients are zero but for rounding (a bias before a norm), so no scale is under this share of the largest.
SMALLEST_SCALE = 1e-3

Values = dict[str, Any]


class Step(NamedTuple):
    outputs: Values
    gradients: Values
    buffers: Values


class Difference(NamedTuple):
    error: float
    where: str


def train_step(model: nn.Module, forward: Callable[[], Any]) -> Step:
    """Backpropagate a fixed random weighting of all the outputs: under a plain sum, a norm has no gradient."""
    model.zero_grad()
    outputs = dict(leaves(forward()))
    generator = torch.Generator().manual_seed(0)
    terms = [
        (value * (torch.rand(value.shape, generator=generator) + 0.5).to(value)).mean()
        for value in outputs.values()
        if isinstance(value, Tensor) and value.requires_grad and value.numel()
    ]
    torch.autograd.backward(terms)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return Step(_copied(outputs), _copied(gradients), _copied(dict(model.named_buffers())))


def leaves(value: Any, path: str = "output") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        children = value.items()
    elif isinstance(value, (list, tuple)):
        children = enumerate(value)
    elif hasattr(value, "__dict__") and not isinstance(value, (Tensor, type)):  # such as a cache of keys and values
        children = vars(value).items()
    else:
        yield path, value
        return
    for key, child in children:
        yield from leaves(child, f"{path}.{key}")


def largest_differences(actual: Sequence[Step], expected: Sequence[Step]) -> dict[str, Difference]:
    """By part of a step, the largest relative error in any one tensor."""
    return {
        part: max(_largest(getattr(a, part), getattr(e, part)) for a, e in zip(actual, expected, strict=True))
        for part in Step._fields
    }


def _copied(values: Values) -> Values:
    return {name: v.detach().to("cpu", copy=True) if isinstance(v, Tensor) else v for name, v in values.items()}


def _largest(actual: Values, expected: Values) -> Difference:
    if unmatched := actual.keys() ^ expected.keys():
        return Difference(math.inf, min(unmatched))
    floor = SMALLEST_SCALE * max(map(_magnitude, expected.values()), default=0.0)
    differences = (Difference(_relative_error(actual[name], expected[name], floor), name) for name in expected)
    return max(differences, default=Difference(0.0, ""))


def _magnitude(value: Any) -> float:
    is_measurable = isinstance(value, Tensor) and value.is_floating_point() and value.numel()
    return value.abs().max().item() if is_measurable else 0.0


def _relative_error(actual: Any, expected: Any, floor: float) -> float:
    if isinstance(actual, Tensor) != isinstance(expected, Tensor):
        return math.inf
    if not isinstance(expected, Tensor):
        return 0.0 if actual == expected else math.inf
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if torch.equal(actual, expected):
        return 0.0
    scale = max(_magnitude(expected), floor)
    if not (expected.is_floating_point() and scale):
        return math.inf
    error = _magnitude(actual - expected) / scale
    return math.inf if math.isnan(error) else error
