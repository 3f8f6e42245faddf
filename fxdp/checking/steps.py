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
Key = tuple[int, str, str]  # the call, the part of its step and the value's name
# From a part's name and its values on one device, the floor and the norm for `relative_error`.
Scale = Callable[[str, Values], tuple[float, float]]


class StepResult(NamedTuple):
    """What one training step gave: values by name, on the host."""

    outputs: Values
    gradients: Values
    buffers: Values


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = _Absent()


def train_step(model: nn.Module, forward: Callable[[], Any]) -> StepResult:
    model.zero_grad()
    outputs = dict(leaves(forward()))
    backpropagate(outputs)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return StepResult(on_host(outputs), on_host(gradients), on_host(dict(model.named_buffers())))


def backpropagate(outputs: Values) -> None:
    """Run backward from a fixed, uneven weighting of all the outputs: under a plain sum, a norm has no gradient."""
    roots = [_dense(value) for value in outputs.values() if isinstance(value, Tensor) and value.requires_grad]
    if roots:
        with _torch.without_autocast():
            torch.autograd.backward(roots, [_weights(root, number) for number, root in enumerate(roots)])


def _weights(like: Tensor, start: int) -> Tensor:
    """Uneven weights over the root of the size, which keeps half-precision gradients within their range."""
    angles = torch.arange(start, start + like.numel(), dtype=torch.float64, device=CPU).square()
    return ((1 + angles.sin() / 2) / math.sqrt(like.numel() or 1)).view(like.shape).to(like.dtype).to(like.device)


def leaves(value: Any, name: str = "output") -> Iterator[tuple[str, Any]]:
    for path, leaf in tree.leaves(value, (name,)):
        if isinstance(leaf, PackedSequence):
            yield from leaves(leaf._asdict(), tree.describe(path))
        else:
            yield tree.describe(path), leaf


def with_mean_losses(output: Any, expected: Values) -> Any:
    """Average each scalar that ``nn.DataParallel`` has returned once per replica, as is the custom."""
    scalars = {
        id(leaf)
        for name, leaf in leaves(output)
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and getattr(expected.get(name), "ndim", None) == 0
    }
    return tree.map_leaves(lambda leaf: leaf.mean() if id(leaf) in scalars else leaf, output)


def on_host(values: Mapping[str, Any]) -> Values:
    return {name: _kept(value) for name, value in values.items()}


def _kept(value: Any) -> Any:
    """A copy of ``value`` that can be compared later. Of an object with no value to speak of, that is its type."""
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


def errors(actual: Sequence[StepResult], expected: Sequence[StepResult], scale: Scale) -> dict[Key, float]:
    """The `relative_error` of every value, in the calls that both sides made."""
    found = {}
    for call, steps in enumerate(zip(actual, expected, strict=False)):
        for part, ours, theirs in zip(StepResult._fields, *steps, strict=True):
            floor, norm = scale(part, theirs)
            for name in theirs | ours:
                found[call, part, name] = relative_error(ours.get(name, ABSENT), theirs.get(name, ABSENT), floor, norm)
    return found


def by_largest_entry(part: str, expected: Values) -> tuple[float, float]:
    """The scale for a fixed tolerance, which suits a model that is known not to amplify rounding."""
    return _SMALLEST_SCALE * max(map(magnitude, expected.values()), default=0.0), math.inf


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor
