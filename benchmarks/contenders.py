"""One architecture on one device, then under fxdp, stock DataParallel and ``symbolic_trace``."""

import contextlib
import copy
import gc
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

import fxdp
from benchmarks.architectures import ROWS, Architecture, Inputs
from fxdp import _torch
from fxdp.checking.steps import TOLERANCES, StepResult, by_largest_entry, errors, train_step, with_mean_losses
from fxdp.devices.links import send_all
from fxdp.virtual import products

SAME, DIFFERS, RAISES = VERDICTS = ("same", "differs", "raises")
STEPS = 2  # the second has a new batch, and meets whatever the first one cached

Result = dict[str, Any]


class UnrepeatableError(Exception):
    """One device disagrees with itself, so no verdict would mean anything."""


def examine(architecture: Architecture, devices: Sequence[torch.device]) -> Result:
    with _default_dtype(architecture.dtype), warnings.catch_warnings(action="ignore"):
        baseline = Baseline(architecture, devices)
        result = {
            "library": architecture.library,
            "dtype": str(architecture.dtype).removeprefix("torch."),
            "has_batchnorm": any(isinstance(m, _torch.BatchNorm) for m in baseline.model.modules()),
            "fxdp": baseline.under_fxdp(),
            "stock": baseline.judge(baseline.stock),
            "symbolic_trace": baseline.judge(baseline.symbolic_trace),
        }
    torch.compiler.reset()  # its caches would keep every model alive
    gc.collect()
    return result


class Baseline:
    """A model, its batches, and what one device makes of them."""

    def __init__(self, architecture: Architecture, devices: Sequence[torch.device]) -> None:
        self.architecture, self.devices = architecture, devices
        torch.manual_seed(0)
        self.model = architecture.build()
        self.batches = [architecture.inputs() for _ in range(STEPS)]
        self.products: Counter[int] = Counter()
        self.expected = self._train(lambda model: model)
        if (again := self.judge(lambda model: model))["verdict"] != SAME:
            raise UnrepeatableError(f"two runs on one device disagree; is a random layer still on? {again}")

    def judge(self, wrap: Callable[[nn.Module], Callable[..., Any]]) -> Result:
        """Train what ``wrap`` makes of a copy of the model, and compare that with one device."""
        try:
            actual = self._train(wrap)
        except Exception as error:
            return {"verdict": RAISES, "error": f"{type(error).__name__}: {error}"}
        largest = dict.fromkeys(StepResult._fields, (0.0, ""))
        for (_, part, name), error in errors(actual, self.expected, by_largest_entry).items():
            largest[part] = max(largest[part], (error, name))
        differing = [part for part, (error, _) in largest.items() if error > TOLERANCES[self.architecture.dtype]]
        return {
            "verdict": DIFFERS if differing else SAME,
            "differs_in": differing,
            "largest_errors": {  # null, where the types or shapes differ: JSON has no infinity
                part: {"error": error if math.isfinite(error) else None, "where": where}
                for part, (error, where) in largest.items()
            },
        }

    def under_fxdp(self) -> Result:
        nets = []

        def parallelize(model: nn.Module) -> nn.Module:
            nets.append(fxdp.parallelize(model, self.devices))
            return nets[0]

        result = self.judge(parallelize)
        if result["verdict"] == RAISES:
            return result
        report = fxdp.report(nets[0])
        return {
            **result,
            "form": report.form,
            "reason": report.reason,
            "spread": report.spread,
            "measured_spread": self._measured_spread(),
            "products": [self.products[device.index] for device in self.devices],
        }

    def stock(self, model: nn.Module) -> Callable[..., Any]:
        net = nn.DataParallel(model, [device.index for device in self.devices])
        return lambda *args, **kwargs: with_mean_losses(net(*args, **kwargs), self.expected[0].outputs)

    def symbolic_trace(self, model: nn.Module) -> Callable[..., Any]:
        traced = fx.symbolic_trace(_GivenArgumentsOnly(model, *_arguments(self.batches[0])))
        return lambda *args, **kwargs: traced(args, kwargs)

    def _train(self, wrap: Callable[[nn.Module], Callable[..., Any]]) -> list[StepResult]:
        model = copy.deepcopy(self.model).to(self.devices[0])
        net = wrap(model)

        def step(batch: Inputs) -> StepResult:
            args, kwargs = _arguments(send_all(batch, self.devices[0]))

            def forward() -> Any:
                before = products.copy()
                output = net(*args, **kwargs)
                self.products = products - before
                return output

            return train_step(model, forward)

        return [step(batch) for batch in self.batches]

    def _measured_spread(self) -> float:
        """The share of the work that was spread, from the last device's count, which has none that runs once."""
        last_share = (ROWS // len(self.devices)) / ROWS
        return self.products[self.devices[-1].index] / last_share / self.products.total()


class _GivenArgumentsOnly(nn.Module):
    """Hides a model's optional arguments, for each of which ``symbolic_trace`` would pass a proxy."""

    def __init__(self, model: nn.Module, args: tuple, kwargs: Inputs) -> None:
        super().__init__()
        self.model, self.count, self.names = model, len(args), list(kwargs)

    def forward(self, args: tuple, kwargs: Inputs) -> Any:
        return self.model(*(args[i] for i in range(self.count)), **{name: kwargs[name] for name in self.names})


def _arguments(batch: Inputs) -> tuple[tuple, Inputs]:
    """A batch as positional and keyword arguments. A lone input goes by position, as its name varies."""
    return (tuple(batch.values()), {}) if len(batch) == 1 else ((), batch)


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
