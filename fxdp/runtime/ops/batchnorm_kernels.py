"""The steps of training-mode BatchNorm between which the shards' statistics meet: fused on CUDA, else a formula.

Statistics are vectors with one entry per channel, in at least single precision.
"""

import torch
from torch import Tensor

from fxdp.runtime.ops.reductions import combine_var_mean, widen

Running = tuple[Tensor, Tensor, float | Tensor] | None  # the running mean and variance, and the momentum


def update_running(running: Running, mean: Tensor, variance: Tensor, count: int | Tensor) -> None:
    if running is not None:
        *buffers, momentum = running
        with torch.no_grad():
            for buffer, value in zip(buffers, (mean, variance * (count / (count - 1))), strict=True):
                buffer.copy_(widen(buffer) * (1 - momentum) + value * momentum)


def _other_dims(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.dim()))


def along_channels(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    return [vector.view(-1, *[1] * (x.dim() - 2)) for vector in vectors]


def shifted(x: Tensor, mean: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """``x`` centred, scaled and shifted by these vectors, in its own type."""
    mean, gain, shift = along_channels(x, mean, gain, shift)
    return ((widen(x) - mean) * gain + shift).to(x.dtype)


class Formula:
    """The steps in ordinary operators, so that they run anywhere and have derivatives of every order."""

    @staticmethod
    def moments(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """One shard's mean and inverse standard deviation. They are finite for an empty shard, which has no weight."""
        if not x.numel():
            return (zeros := widen(x).new_zeros(x.shape[1])), zeros + 1
        variance, mean = torch.var_mean(widen(x), _other_dims(x), correction=0)
        return mean, (variance + eps).rsqrt()

    @staticmethod
    def pool(means: Tensor, scales: Tensor, counts: Tensor, eps: float, running: Running) -> tuple[Tensor, Tensor]:
        """The `moments` of all shards together, from a row for each."""
        partials = torch.stack([scales**-2 - eps, means, counts[:, None].expand_as(means)], 1)
        variance, mean = combine_var_mean(partials, 0)
        update_running(running, mean, variance.clamp(min=0), counts.sum())
        return mean, (variance + eps).rsqrt()

    @staticmethod
    def normalize(x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return shifted(x, mean, scale * weight, bias)

    @staticmethod
    def gradient_sums(grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """One shard's sums of the gradient, and of its product with the centred input."""
        grad, (mean,) = widen(grad), along_channels(x, mean)
        return grad.sum(_other_dims(x)), (grad * (x - mean)).sum(_other_dims(x))

    @staticmethod
    def input_gradient(
        grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor, averages: Tensor
    ) -> Tensor:
        """One shard's input gradient. ``averages`` holds the whole batch's two `gradient_sums` per value."""
        mean, gain, shift, slope = along_channels(x, mean, scale * weight, averages[0], averages[1] * scale.square())
        return ((grad - shift - (x - mean) * slope) * gain).to(x.dtype)


class Fused(Formula):
    """The CUDA kernels of ``nn.SyncBatchNorm``."""

    @staticmethod
    def moments(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return torch.batch_norm_stats(x, eps)

    @staticmethod
    def pool(means: Tensor, scales: Tensor, counts: Tensor, eps: float, running: Running) -> tuple[Tensor, Tensor]:
        # The kernel takes a constant momentum, and would count in the buffers' own precision.
        if running is not None and (isinstance(running[2], Tensor) or running[0].dtype != means.dtype):
            return Formula.pool(means, scales, counts, eps, running)
        mean, variance, momentum = running or (None, None, 0.0)
        return torch.batch_norm_gather_stats_with_counts(
            means, means, scales, mean, variance, float(momentum), eps, counts
        )

    @staticmethod
    def normalize(x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return torch.batch_norm_elemt(x, weight, bias, mean, scale, eps)

    @staticmethod
    def gradient_sums(grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return torch.batch_norm_backward_reduce(grad, x, mean, scale, weight, True, False, False)[:2]

    @staticmethod
    def input_gradient(
        grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor, averages: Tensor
    ) -> Tensor:
        one = torch.ones(1, dtype=torch.int32, device=x.device)
        return torch.batch_norm_backward_elemt(grad, x, mean, scale, weight, averages[0], averages[1], one)
