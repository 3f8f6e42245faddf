"""Checks that fxdp computes what one device does, since the time of a wrong step means nothing."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.subjects import GridCell, loss_of
from benchmarks.workloads import Batch, criterion
from fxdp.checking.steps import relative_error

CALLS = 4  # the first compiles and a later one captures, so the last replays CUDA graphs
LOSS_TOLERANCE = 5e-3
OUTPUT_TOLERANCE = 2e-2
GRADIENT_TOLERANCE = 2e-2
WIDEST_GRADIENT_TOLERANCE = 0.3  # losing one replica of eight gives about 0.35


class DisagreementError(Exception):
    """fxdp's result is not one device's."""


class LossAndGradients(NamedTuple):
    loss: Tensor
    gradients: Tensor  # of all parameters, flat


def dropout_layers(model: nn.Module) -> list[nn.Dropout]:
    return [module for module in model.modules() if isinstance(module, nn.Dropout) and module.p > 0]


@contextlib.contextmanager
def dropout_off(model: nn.Module) -> Iterator[None]:
    """Switch dropout off for a while. Unlike ``eval()``, this leaves BatchNorm as it is timed."""
    rates = {layer: layer.p for layer in dropout_layers(model)}
    for layer in rates:
        layer.p = 0.0
    try:
        yield
    finally:
        for layer, rate in rates.items():
            layer.p = rate


def check(cell: GridCell, net: nn.Module, *, sync_batchnorm: bool) -> dict[str, float]:
    """Return the largest relative errors over a few batches, or raise ``DisagreementError``."""
    # Shard by shard, BatchNorm sees the statistics that a replica sees, and fp16 kernels round as they do there.
    shards = 1 if sync_batchnorm else cell.replicas
    worst = {"loss_error": 0.0, "gradient_error": 0.0, "gradient_tolerance": GRADIENT_TOLERANCE}
    for call in range(1, CALLS + 1):
        batch = cell.new_batch()  # a new one each time, or a replay of stale inputs would pass
        actual, expected = _parallel(cell, net, batch), _one_device(cell, batch, shards)
        loss_error = _relative_error(actual.loss, expected.loss)
        gradient_error = _relative_error(actual.gradients, expected.gradients)

        tolerance = GRADIENT_TOLERANCE
        if gradient_error > tolerance and cell.machine.half_precision:
            # A deep BatchNorm net at initialisation amplifies rounding, so allow what fp16 does to one device.
            exact = _one_device(cell, batch, shards, autocast=False)
            rounding = _relative_error(expected.gradients, exact.gradients)
            tolerance = min(tolerance + 2 * rounding, WIDEST_GRADIENT_TOLERANCE)

        if loss_error > LOSS_TOLERANCE or gradient_error > tolerance:
            raise DisagreementError(
                f"call {call} differs from one device by {loss_error:.2g} in the loss (limit {LOSS_TOLERANCE}) "
                f"and by {gradient_error:.2g} in the gradients (limit {tolerance:.2g})"
            )
        found = {"loss_error": loss_error, "gradient_error": gradient_error, "gradient_tolerance": tolerance}
        worst = {key: max(worst[key], found[key]) for key in worst}
    return worst


def check_outputs(cell: GridCell, net: nn.Module) -> dict[str, float]:
    """Like `check`, for inference, where there is neither loss nor gradient."""
    worst = 0.0
    for call in range(1, CALLS + 1):
        x, _ = cell.new_batch()
        with torch.no_grad(), cell.machine.autocast():
            actual, expected = net(x), torch.cat([cell.model(shard) for shard in x.chunk(cell.replicas)])
        error = _relative_error(actual.float(), expected.float())
        if error > OUTPUT_TOLERANCE:
            raise DisagreementError(
                f"call {call} differs from one device by {error:.2g} in the output (limit {OUTPUT_TOLERANCE})"
            )
        worst = max(worst, error)
    return {"output_error": worst}


def _parallel(cell: GridCell, net: nn.Module, batch: Batch) -> LossAndGradients:
    x, target = batch
    cell.model.zero_grad()
    with cell.machine.autocast():
        loss = loss_of(net, x, target)
    loss.backward()
    return LossAndGradients(loss.detach(), _flat_gradients(cell.model))


def _one_device(cell: GridCell, batch: Batch, shards: int, autocast: bool = True) -> LossAndGradients:
    cell.model.zero_grad()
    losses = []
    for x, target in zip(batch[0].chunk(shards), batch[1].chunk(shards), strict=True):
        with cell.machine.autocast() if autocast else contextlib.nullcontext():
            loss = criterion(cell.model(x), target) / shards
        loss.backward()
        losses.append(loss.detach())
    return LossAndGradients(torch.stack(losses).sum(), _flat_gradients(cell.model))


def _flat_gradients(model: nn.Module) -> Tensor:
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """The error in the 2-norm; infinite if one device's own result has overflowed or vanished."""
    return relative_error(actual, expected, norm=2) if expected.isfinite().all() and expected.any() else math.inf
