"""One forward and backward of a model, and where it first differs from another."""

import functools
import random
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fxdp.runtime import tree
from fxdp.virtual import traffic

_TOLERANCE = 1e-3  # of a tensor's norm; rounding flips a few activations in a deep model
_SMALLEST_SCALE = 1e-2  # of the largest gradient: some are zero but for rounding, as a bias before a norm


class Step:
    """Runs forward at once, and backward only when the gradients are asked for.

    Attributes:
        draws: Whether forward drew random numbers.
        state: The model's buffers, and the tensors and counters among its attributes, after forward.
    """

    def __init__(
        self, model: nn.Module, forward: Callable[[], Any], context: Callable[[], AbstractContextManager] = nullcontext
    ) -> None:
        self._model, self._context = model, context
        seeds, before = _random_state(), traffic.total()
        with context():
            output = forward()
        self.draws = _random_state() != seeds
        self.outputs = {tree.describe(path): leaf for path, leaf in tree.leaves(output, ("the output",))}
        self.state = dict(model.named_buffers()) | {
            f"{path}.{name}".lstrip("."): value
            for path, module in model.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, (Tensor, int)) and not name.startswith("_")
        }
        self._forward_bytes = traffic.total() - before
        self.bytes: int | None = None  # known after backward

    def backward(self) -> None:
        """Of a fixed random weighting of the outputs: under a plain sum, a norm has no gradient."""
        if self.bytes is not None:
            return
        generator, before = torch.Generator().manual_seed(0), traffic.total()
        roots = [value for value in self.outputs.values() if isinstance(value, Tensor) and value.requires_grad]
        weights = [(torch.rand(root.shape, generator=generator) + 0.5).to(root) for root in roots]
        self._model.zero_grad()
        with self._context():
            torch.autograd.backward(roots, weights)
        self.bytes = self._forward_bytes + traffic.total() - before

    @functools.cached_property
    def gradients(self) -> dict[str, Tensor]:
        """Zeros for a parameter without one. Empty where backward fails, as in a model made for inference only."""
        try:
            self.backward()
        except RuntimeError:
            return {}
        return {
            f"the gradient of {name}": torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for name, parameter in self._model.named_parameters()
        }


def _random_state() -> tuple:
    numpy = sys.modules.get("numpy")
    drawn = numpy and [numpy.asarray(part).tobytes() for part in numpy.random.get_state()]
    return torch.get_rng_state().tolist(), random.getstate(), drawn


def first_difference(actual: Step, expected: Step, compare_values: bool = True) -> str | None:
    """In outputs, then in state, then in gradients. Without ``compare_values``, in the outputs' shapes alone."""
    if found := _first(actual.outputs, expected.outputs, compare_values):
        return found
    if not compare_values:
        return None
    if found := _first(actual.state, expected.state):
        return found
    if not expected.gradients:
        return None
    actual.backward()
    floor = _SMALLEST_SCALE * max(_norm(gradient) for gradient in expected.gradients.values())
    return _first(actual.gradients, expected.gradients, floor=floor)


def _first(actual: dict[str, Any], expected: dict[str, Any], values: bool = True, floor: float = 0) -> str | None:
    for name, right in expected.items():
        if name not in actual:
            return f"{name} is missing"
        if found := _difference(actual[name], right, values, floor):
            return f"{name} {found}"
    return None


def _difference(value: Any, right: Any, values: bool, floor: float) -> str | None:
    if not isinstance(right, Tensor):
        if isinstance(right, float) and isinstance(value, float) and abs(value - right) <= _TOLERANCE * abs(right):
            return None
        is_plain = values and isinstance(right, (int, float, str, type(None)))
        return f"is {value!r:.40} instead of {right!r:.40}" if is_plain and repr(value) != repr(right) else None
    if not isinstance(value, Tensor):
        return f"is a {type(value).__name__} instead of a tensor"
    if value.shape != right.shape:
        return f"has shape {list(value.shape)} instead of {list(right.shape)}"
    if not values:
        return None
    value, right = value.detach().cpu(), right.detach().cpu()
    if not (right.is_floating_point() or right.is_complex()):
        return None if torch.equal(value, right) else "has other values"
    if not torch.equal(value.isfinite(), right.isfinite()):
        return "is not finite in the same places"
    error, scale = _norm(value - right), max(_norm(right), floor)
    if error <= max(_TOLERANCE, 4 * torch.finfo(right.dtype).eps) * scale:
        return None
    return f"is off by {100 * error / scale:.3g}%" if error < scale else "is off by 100% or more"


def _norm(tensor: Tensor) -> float:
    magnitudes = tensor.detach().cpu().to_dense().abs()
    return magnitudes.to(torch.promote_types(tensor.dtype.to_real(), torch.float32)).nan_to_num(0, 0).norm().item()
