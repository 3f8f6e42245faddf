"""What a training step leaves behind, and how far that is from what another one left."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fxdp import _torch, tree
from fxdp.devices.naming import CPU

# The relative error that needs no explanation. Many float64 models take a softmax, a norm or the loss in float32.
TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Some gradients are zero but for rounding (a bias before a norm), so no scale is under this share of the largest.
_SMALLEST_SCALE = 1e-3
_SMALLEST_SENTINEL = 1e4  # as in masked_fill(mask, -1e4)

Values = dict[str, Any]


class StepResult(NamedTuple):
    """Values by name, on the host."""

    outputs: Values
    gradients: Values
    buffers: Values


class Difference(NamedTuple):
    error: float
    where: str


def train_step(model: nn.Module, forward: Callable[[], Any]) -> StepResult:
    model.zero_grad()
    outputs = dict(leaves(forward()))
    backpropagate(outputs)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return StepResult(on_host(outputs), on_host(gradients), on_host(dict(model.named_buffers())))


def backpropagate(outputs: Values) -> None:
    """From a fixed, uneven weighting of all the outputs: under a plain sum, a norm has no gradient."""
    roots = [_dense(value) for value in outputs.values() if isinstance(value, Tensor) and value.requires_grad]
    if roots:
        with _torch.without_autocast():
            torch.autograd.backward(roots, [_weights(root, number) for number, root in enumerate(roots)])


def _weights(like: Tensor, start: int) -> Tensor:
    """Over the root of the size, which keeps half-precision gradients from both underflow and overflow."""
    angles = torch.arange(start, start + like.numel(), dtype=torch.float64, device=CPU).square()
    return ((1 + angles.sin() / 2) / math.sqrt(like.numel() or 1)).view(like.shape).to(like.dtype).to(like.device)


def leaves(value: Any, name: str = "output") -> Iterator[tuple[str, Any]]:
    for path, leaf in tree.leaves(value, (name,)):
        if isinstance(leaf, PackedSequence):
            yield from leaves(leaf._asdict(), tree.describe(path))
        else:
            yield tree.describe(path), leaf


def with_mean_losses(output: Any, expected: Values) -> Any:
    """``nn.DataParallel`` returns one value per replica for a scalar, and the custom is to take their mean."""
    scalars = {
        id(leaf)
        for name, leaf in leaves(output)
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and getattr(expected.get(name), "ndim", None) == 0
    }
    return tree.map_leaves(lambda leaf: leaf.mean() if id(leaf) in scalars else leaf, output)


def on_host(values: Mapping[str, Any]) -> Values:
    return {name: _kept(value) for name, value in values.items()}


def _kept(value: Any) -> Any:
    """What can be compared later. Of an object that has no value to speak of, that is its type."""
    if isinstance(value, Tensor):
        return _dense(value.detach().to(CPU, copy=True))
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64, device=CPU)
    if hasattr(type(value), "__array_interface__"):
        return torch.tensor(value.copy(), device=CPU) if value.dtype.kind in "biufc" else value.tolist()
    return value if isinstance(value, (type(None), int, complex, str, bytes, torch.Size)) else type(value)


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def magnitude(value: Any, norm: float = math.inf) -> float:
    """The largest finite entry or, with ``norm=2``, the root mean square."""
    if not is_inexact(value) or not value.numel():
        return 0.0
    sizes = _widened(value).abs().nan_to_num(0.0, 0.0)
    return sizes.max().item() if norm == math.inf else sizes.double().square().mean().sqrt().item()


def mismatch(actual: Any, expected: Any) -> str | None:
    """How two values differ, if it is in more than the entries of two tensors."""
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        is_same = type(actual) is type(expected) and actual == expected
    else:
        is_same = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return None if is_same else f"{_describe(actual)}, but {_describe(expected)} on one device"


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"{value!r:.40}"


def relative_error(actual: Any, expected: Any, floor: float = 0.0, norm: float = math.inf) -> float:
    """The `magnitude` of the difference over that of ``expected``, or over ``floor`` if that is larger.

    For integers it is the share of entries that differ. For values that are not alike in kind it is infinite.
    """
    if mismatch(actual, expected):
        return math.inf
    if not isinstance(expected, Tensor) or torch.equal(actual, expected):
        return 0.0
    if not is_inexact(expected):
        return (actual != expected).sum().item() / expected.numel()
    actual, expected = _widened(actual), _widened(expected)
    # Masked entries that agree must not set the scale, or they would hide any error in the others.
    masked = (actual == expected) & (expected.abs() >= _SMALLEST_SENTINEL) | (actual.isnan() & expected.isnan())
    actual, expected = actual.masked_fill(masked, 0), expected.masked_fill(masked, 0)
    difference = actual - expected
    if not difference.isfinite().all():
        return math.inf
    error, scale = magnitude(difference, norm), max(magnitude(expected, norm), floor)
    return error / scale if scale else math.inf if error else 0.0


def largest_differences(actual: Sequence[StepResult], expected: Sequence[StepResult]) -> dict[str, Difference]:
    """By part of a step, the largest relative error in any one tensor."""
    return {
        part: max(_largest(getattr(a, part), getattr(e, part)) for a, e in zip(actual, expected, strict=True))
        for part in StepResult._fields
    }


def _largest(actual: Values, expected: Values) -> Difference:
    if unmatched := actual.keys() ^ expected.keys():
        return Difference(math.inf, min(unmatched))
    floor = _SMALLEST_SCALE * max(map(magnitude, expected.values()), default=0.0)
    differences = (Difference(relative_error(actual[name], expected[name], floor), name) for name in expected)
    return max(differences, default=Difference(0.0, ""))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor
