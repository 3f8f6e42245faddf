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
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map_only

import fxdp
from benchmarks.architectures import ROWS, Architecture, Inputs
from fxdp.checking.steps import TOLERANCES, StepResult, largest_differences, train_step, with_mean_losses
from fxdp.virtual import products

SAME, WARNS, SILENT, RAISES = VERDICTS = ("same", "differs with a warning", "differs silently", "raises")
STEPS = 2  # the second has a new batch, and meets whatever the first one cached
STOCK_SCALAR_NOTICE = "Was asked to gather along dimension 0"  # about the shape of a loss, not its value

Result = dict[str, Any]


class UnrepeatableError(Exception):
    """One device disagrees with itself, so no verdict would mean anything."""


def examine(architecture: Architecture, devices: Sequence[torch.device]) -> Result:
    with _default_dtype(architecture.dtype):
        trial = Trial(architecture, devices)
        result = {
            "library": architecture.library,
            "dtype": str(architecture.dtype).removeprefix("torch."),
            "has_batchnorm": any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in trial.model.modules()),
            "fxdp": trial.under_fxdp(),
            "stock": trial.judge(trial.stock),
            "symbolic_trace": trial.judge(trial.symbolic_trace),
        }
    torch.compiler.reset()  # its caches would keep every model alive
    gc.collect()
    return result


class Trial:
    """A model, its batches, and what one device makes of them."""

    def __init__(self, architecture: Architecture, devices: Sequence[torch.device]) -> None:
        self.architecture, self.devices = architecture, devices
        torch.manual_seed(0)
        self.model = architecture.build()
        self.batches = [architecture.inputs() for _ in range(STEPS)]
        self.products: Counter[int] = Counter()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.expected = self._train(lambda model: model)
        self.own_warnings = {str(warning.message) for warning in caught}
        if (again := self.judge(lambda model: model))["verdict"] != SAME:
            raise UnrepeatableError(f"two runs on one device disagree; is a random layer still on? {again}")

    def judge(self, wrap: Callable[[nn.Module], Callable[..., Any]], category: type[Warning] = UserWarning) -> Result:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                actual = self._train(wrap)
            except Exception as error:
                return {"verdict": RAISES, "error": f"{type(error).__name__}: {error}"}
        said = {str(warning.message) for warning in caught if issubclass(warning.category, category)}
        said = {message for message in said - self.own_warnings if not message.startswith(STOCK_SCALAR_NOTICE)}
        differences = largest_differences(actual, self.expected)
        differing = [part for part, found in differences.items() if found.error > TOLERANCES[self.architecture.dtype]]
        return {
            "verdict": (WARNS if said else SILENT) if differing else SAME,
            "differs_in": differing,
            "largest_errors": {  # null, where the types or shapes differ: JSON has no infinity
                part: {"error": error if math.isfinite(error) else None, "where": where}
                for part, (error, where) in differences.items()
            },
            "warnings": sorted(said),
        }

    def under_fxdp(self) -> Result:
        nets = []

        def parallelize(model: nn.Module) -> nn.Module:
            nets.append(
                fxdp.parallelize(
                    model,
                    self.devices,
                )
            )
            return nets[0]

        result = self.judge(parallelize, fxdp.FxdpWarning)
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
            "mixing": [f"{row.location}: {row.found}" for row in report.rows if "may mix samples" in row.found],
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
            args, kwargs = _arguments(tree_map_only(Tensor, lambda x: x.to(self.devices[0]), batch))

            def forward() -> Any:
                before = products.copy()
                output = net(*args, **kwargs)
                self.products = products - before
                return output

            return train_step(model, forward)

        return [step(batch) for batch in self.batches]

    def _measured_spread(self) -> float:
        """Work that runs once runs on the first device, so the last does only its rows' part of what is spread."""
        last_share = (ROWS // len(self.devices)) / ROWS
        return self.products[self.devices[-1].index] / last_share / self.products.total()


class _GivenArgumentsOnly(nn.Module):
    """Traced directly, a model would get a proxy for each optional argument too, and few would survive that."""

    def __init__(self, model: nn.Module, args: tuple, kwargs: Inputs) -> None:
        super().__init__()
        self.model, self.count, self.names = model, len(args), list(kwargs)

    def forward(self, args: tuple, kwargs: Inputs) -> Any:
        return self.model(*(args[i] for i in range(self.count)), **{name: kwargs[name] for name in self.names})


def _arguments(batch: Inputs) -> tuple[tuple, Inputs]:
    """A lone input goes by position, since not every model calls it ``x``."""
    return (tuple(batch.values()), {}) if len(batch) == 1 else ((), batch)


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
