"""What the examples share: run a model on one device, under stock DataParallel and under fxdp, and compare."""

import contextlib
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import fxdp

STEPS = 5
TOLERANCE = 1e-4

Criterion = Callable[[Any, Tensor], Tensor]


@contextlib.contextmanager
def two_devices() -> Iterator[list[torch.device]]:
    """Two GPUs where there are two, else two virtual devices."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus == 1:
        # Virtual devices cannot share a process with a GPU, and only a new process can be kept from seeing it.
        hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": "-1"}
        sys.exit(subprocess.call([sys.executable, *sys.argv], env=hidden))
    if gpus:
        print("Devices: two GPUs")
        torch.backends.cudnn.allow_tf32 = False  # it rounds far above the tolerance
        yield [torch.device("cuda", 0), torch.device("cuda", 1)]
    else:
        print("Devices: two virtual ones, as there are not two GPUs")
        with fxdp.virtual_devices(2) as devices:
            yield devices


def compare(
    build: Callable[[], nn.Module],
    inputs: Sequence[Any],
    devices: list[torch.device],
    criterion: Criterion | None = None,
    target: Tensor | None = None,
) -> None:
    """Print how stock fails and how fxdp trains. Exits with an error unless both happen."""

    def fresh_model() -> nn.Module:
        torch.manual_seed(0)
        return build().to(devices[0])

    def on_one_device(model: nn.Module) -> nn.Module:
        return model if criterion is None else WithCriterion(model, criterion)

    args = [value.to(devices[0]) if isinstance(value, Tensor) else value for value in inputs]
    kwargs = {} if target is None else {"target": target.to(devices[0])}

    print(f"\n{build.__name__} under nn.DataParallel")
    stock = nn.DataParallel(on_one_device(fresh_model()), devices)
    failure = stock_failure(stock, args, kwargs)
    if failure is None:
        sys.exit("nn.DataParallel was expected to fail on this model, but it matches one device")
    print(f"  {failure}")

    print(f"\n{build.__name__} under fxdp")
    single = on_one_device(fresh_model())
    parallel = fxdp.parallelize(fresh_model(), devices=devices, criterion=criterion)
    losses = zip(train(single, args, kwargs), train(parallel, args, kwargs), strict=True)
    for step, (expected, actual) in enumerate(losses, 1):
        print(f"  step {step}: loss {actual.item():.6f}, on one device {expected.item():.6f}")
        if not agree(actual, expected):
            sys.exit(f"fxdp's loss differs from one device's at step {step}")
    if not all(agree(*pair) for pair in zip(parallel.parameters(), single.parameters(), strict=True)):
        sys.exit("fxdp's weights differ from one device's after training")
    print(f"  agrees with one device in losses and weights ({fxdp.report(parallel).form} form)")


class WithCriterion(nn.Module):
    """The usual way to have stock DataParallel apply a criterion on each device."""

    def __init__(self, model: nn.Module, criterion: Criterion) -> None:
        super().__init__()
        self.model, self.criterion = model, criterion

    def forward(self, *args: Any, target: Tensor) -> Tensor:
        return self.criterion(self.model(*args), target)


def stock_failure(stock: nn.DataParallel, args: list[Any], kwargs: dict[str, Tensor]) -> str | None:
    expected = stock.module(*args, **kwargs)
    try:
        with warnings.catch_warnings(action="ignore"):  # it warns of gathering scalars
            actual = stock(*args, **kwargs)
    except RuntimeError as error:
        return f"crashes: {str(error).strip().splitlines()[-1]}"
    if expected.dim() == 0:
        actual = actual.mean()  # the customary way to join the devices' losses
    if actual.shape != expected.shape:
        return f"is wrong: shape {tuple(actual.shape)}, on one device {tuple(expected.shape)}"
    if not agree(actual, expected):
        return f"is wrong: {actual.mean().item():.6f}, on one device {expected.mean().item():.6f}"
    return None


def train(net: nn.Module, args: list[Any], kwargs: dict[str, Tensor]) -> Iterator[Tensor]:
    """Yield each step's loss. Without a target, the outputs are pulled towards one."""
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    for _ in range(STEPS):
        optimizer.zero_grad()
        output = net(*args, **kwargs)
        loss = output if "target" in kwargs else (output - 1).square().mean()
        loss.backward()
        optimizer.step()
        yield loss.detach()


def agree(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE)
