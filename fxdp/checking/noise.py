"""Taking the noise out of a model, as replicas draw other random numbers than one device does.

Dropout rates that are attributes are set to zero. Any other draw from torch gets numbers that are the same for every
sample, so that it does not matter where a batch is cut.
"""

import math
import pickle
import random
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.concurrency.variables import Assigned
from fxdp.devices.randomness import generator_of

aten = torch.ops.aten

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
# Fused attention and cuDNN's RNNs draw inside their kernels, where nothing can be put in their way.
_RATE_NAME = re.compile(r"((attn|attention|attention_probs)_)?(drop|dropout)(_p|_prob|_rate)?|layerdrop")
_STEPS, _STRIDE, _FIRST = 65536, 40503, 29491  # golden-ratio steps from 0.45, at which most masks keep a sample

_current: ContextVar["FixedNoise | None"] = ContextVar("fxdp_fixed_noise", default=None)


def switch_dropout_off(model: nn.Module) -> int:
    """Set the model's dropout rates to zero, and count them. Unlike ``eval()``, this changes nothing else."""
    count = 0
    for module in model.modules():
        for name, value in list(vars(module).items()):
            is_rate = _RATE_NAME.fullmatch(name) or (name == "p" and isinstance(module, _DROPOUTS))
            if is_rate and isinstance(value, float) and 0 < value < 1:
                vars(module)[name] = 0.0
                count += 1
    return count


class FixedNoise:
    """Stands in for torch's random numbers, on this thread and on the replicas' threads.

    The numbers vary along a tensor's last axis that is longer than one, unless that is its first.

    Attributes:
        is_flat: Have them vary along no axis, for a model that has its batch there.
        is_used: Whether anything was drawn.
        axes: The rank, position and length of each axis that they varied along.
    """

    def __init__(self, is_flat: bool = False) -> None:
        self.is_flat, self.is_used = is_flat, False
        self.axes: set[tuple[int, int, int]] = set()

    @contextmanager
    def applied(self) -> Iterator[None]:
        kernels = {op: _while_current(kernel) for op, kernel in _KERNELS.items()}
        # Checkpointed blocks draw again in backward, which must therefore stay on this thread.
        with Assigned(_current, self), _torch.intercepted(kernels), torch.autograd.set_multithreading_enabled(False):
            yield

    def uniform(self, like: Tensor) -> Tensor:
        """Numbers between 0 and 1 that broadcast to ``like``, and are the same on every type of device."""
        self.is_used, shape = True, [1] * like.dim()
        varied = [] if self.is_flat else [axis for axis in range(1, like.dim()) if like.shape[axis] > 1]
        for axis in varied[-1:]:
            shape[axis] = like.shape[axis]
            self.axes.add((like.dim(), axis, shape[axis]))
        steps = (torch.arange(math.prod(shape), device=like.device) * _STRIDE + _FIRST) % _STEPS
        return ((steps.float() + 0.5) / _STEPS).view(shape)

    def normal(self, like: Tensor) -> Tensor:
        return math.sqrt(2) * (2 * self.uniform(like) - 1).erfinv()


def _while_current(kernel: Callable) -> Callable:
    def call(*args: Any, generator: Any = None, **kwargs: Any) -> Any:
        noise = _current.get()
        return NotImplemented if noise is None else kernel(noise, *args, **kwargs)

    return call


def _dropout(noise: FixedNoise, x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not 0 < p < 1:
        return NotImplemented
    mask = torch.empty_like(x, dtype=torch.bool).copy_(noise.uniform(x) < 1 - p)
    return x * mask / (1 - p), mask


def _bernoulli(noise: FixedNoise, out: Tensor, p: Any = 0.5) -> Tensor:
    return out.copy_(noise.uniform(out) < (p.to(out.device) if isinstance(p, Tensor) else p))


def _integers(noise: FixedNoise, out: Tensor, low: int, high: int | None) -> Any:
    if high is None or high - low > _STEPS**2:  # a seed
        return NotImplemented
    return out.copy_(low + (noise.uniform(out).double() * (high - low)).long())


def _normal(noise: FixedNoise, mean: Any, std: Any) -> Tensor:
    like = torch.broadcast_tensors(*(part for part in (mean, std) if isinstance(part, Tensor)))[0]
    return like.new_empty(like.shape).copy_(mean + std * noise.normal(like))


def _permutation(noise: FixedNoise, length: int, *, out: Tensor) -> Tensor:
    noise.is_used = True
    return out.resize_(length).copy_(torch.arange(length, device=out.device).roll(1))


def _leaky_slopes(
    noise: FixedNoise, x: Tensor, slopes: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False
) -> Any:
    if not training:
        return NotImplemented
    return x * slopes.copy_(torch.where(x > 0, 1.0, low + (high - low) * noise.uniform(x)))


_KERNELS: dict[Any, Callable] = {
    aten.native_dropout.default: _dropout,
    aten.bernoulli_.float: _bernoulli,
    aten.bernoulli_.Tensor: _bernoulli,
    aten.uniform_.default: lambda noise, out, low=0.0, high=1.0: out.copy_(low + (high - low) * noise.uniform(out)),
    aten.normal_.default: lambda noise, out, mean=0.0, std=1.0: out.copy_(mean + std * noise.normal(out)),
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.float_Tensor: _normal,
    aten.normal.Tensor_float: lambda noise, mean, std=1.0: _normal(noise, mean, std),
    aten.exponential_.default: lambda noise, out, rate=1.0: out.copy_(-noise.uniform(out).log() / rate),
    getattr(aten.random_, "from"): _integers,
    aten.random_.to: lambda noise, out, high: _integers(noise, out, 0, high),
    aten.randperm.generator_out: _permutation,
    aten.rrelu_with_noise.default: _leaky_slopes,
}


class RandomState:
    """The generators of torch, of ``devices``, of Python and of NumPy, as they are now."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        if any(device.type == "cuda" for device in devices):
            torch.cuda.init()  # until then it has no generators
        self._generators = list(dict.fromkeys([torch.default_generator, *map(generator_of, devices)]))
        self._numpy = getattr(sys.modules.get("numpy"), "random", None)
        self._saved = self._read()

    def _read(self) -> tuple[list[Tensor], Any, Any]:
        states = [generator.get_state() for generator in self._generators]
        return states, random.getstate(), self._numpy and self._numpy.get_state()

    def has_advanced(self) -> bool:
        (states, *others), (saved_states, *saved_others) = self._read(), self._saved
        return not all(map(torch.equal, states, saved_states)) or pickle.dumps(others) != pickle.dumps(saved_others)

    def restore(self) -> None:
        states, python, numpy = self._saved
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
        random.setstate(python)
        if self._numpy:
            self._numpy.set_state(numpy)

    def seed(self, seed: int) -> None:
        for generator in self._generators:
            generator.manual_seed(seed)
        random.seed(seed)
        if self._numpy:
            self._numpy.seed(seed)
