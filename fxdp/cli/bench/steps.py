"""The steps that ``bench`` times."""

import argparse
import gc
import statistics
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from fxdp import tree
from fxdp.api import report
from fxdp.checking.twins import twin_of
from fxdp.cli import running
from fxdp.cli.bench.timing import FIRST_STEPS, StepTime, repeat, time_once
from fxdp.cli.errors import UsageError
from fxdp.cli.target import Target
from fxdp.cli.target.inputs import with_criterion
from fxdp.devices.links import send_all
from fxdp.devices.redirect import EagerRedirect
from fxdp.forms.pipeline.placement import accelerators_of
from fxdp.reporting import Report

FXDP, ONE_DEVICE, STOCK = "fxdp", "one device", "nn.DataParallel"
# fxdp in the way that the options did not choose, and a model that lies on several devices without fxdp.
AS_PIPELINE, AS_REPLICAS, PLAIN = "as a pipeline", "as replicas", "plain model"

_MOST_STEPS, _BUDGET_MS = 30, 3000


@dataclass
class Timing:
    """One contender's times in milliseconds, until the devices have finished, or its error.

    Attributes:
        host: The median time until the step's last launch.
        trained_bytes: The size of the weights that a training step changes.
    """

    warm_up: float = 0.0
    steps: list[float] = field(default_factory=list)
    host: float = 0.0
    trained_bytes: int = 0
    report: Report | None = None
    remark: str = ""
    error: Exception | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.steps)


class Bench:
    """Times the contenders. Each gets its own copy of the model, and the batch lies on the first device."""

    def __init__(self, target: Target, choice: running.DeviceChoice, options: argparse.Namespace) -> None:
        self._target, self._choice, self._options = target, choice, options
        self._home = choice.devices[0]
        self._arguments = send_all((target.args, target.kwargs), self._home)
        self._has_two_ways = choice.can_pipeline and options.capture != "eager" and options.pipeline is not False
        self._is_pipeline = False
        self.count = len(list(self.contenders()))

    def contenders(self) -> Iterator[str]:
        """Their names. Time each before asking for the next, since the second depends on the way that fxdp chose."""
        yield FXDP
        if self._has_two_ways:
            yield AS_REPLICAS if self._is_pipeline else AS_PIPELINE
        yield ONE_DEVICE
        # Stock comes last, since some of its failures leave CUDA unusable. It refuses a model on several devices.
        yield PLAIN if len(accelerators_of(self._target.model)) > 1 else STOCK

    def time(self, name: str) -> Timing:
        try:
            # Stock warns of every loss that it gathers. The model's own warnings have been shown by then.
            with warnings.catch_warnings(action="ignore" if name == STOCK else None):
                if name in (FXDP, AS_PIPELINE, AS_REPLICAS):
                    return self._time_fxdp(name)
                return self._time_as_placed() if name == PLAIN else self._time_plain(name)
        except Exception as error:
            if name == FXDP and isinstance(error, UsageError):
                raise
            traceback.clear_frames(error.__traceback__)  # their tensors would crowd the next contender
            return Timing(error=error)
        finally:
            gc.collect()

    def _copy(self) -> Target:
        model, criterion = twin_of((self._target.model, self._target.criterion))
        return replace(self._target, model=model, criterion=criterion)

    def _copy_at_home(self) -> Target:
        target = self._copy()
        _modules(target).to(self._home)
        return target

    def _time_fxdp(self, name: str) -> Timing:
        changes: dict[str, dict[str, Any]] = {
            AS_PIPELINE: {"pipeline": True},
            AS_REPLICAS: {"pipeline": False, "microbatches": None},
        }
        target, options = self._copy(), argparse.Namespace(**vars(self._options) | changes.get(name, {}))
        net = running.parallelize_target(target, self._choice, options)
        self._is_pipeline = net._dispatcher.options.is_pipeline
        timing, made = self._measure(net, target), report(net)
        replays = f", {'with' if made.graph_replays else 'without'} CUDA graphs" if self._choice.gpus else ""
        subject = "fxdp" if name == FXDP else f"{name.capitalize()}, it"
        return replace(timing, report=made, remark=f"{subject} ran in the {made.form} form ({made.reason}){replays}.")

    def _time_as_placed(self) -> Timing:
        target = self._copy()
        if (criterion := target.criterion) is None:
            return self._measure(target.model, target)

        def at_home(output: Any, labels: Any) -> Any:
            return criterion(send_all(output, self._home), labels)

        if isinstance(criterion, nn.Module):
            criterion.to(self._home)
        return self._measure(with_criterion(target.model, at_home), target)

    def _time_plain(self, name: str) -> Timing:
        target = self._copy_at_home()
        if name == STOCK:
            indices = [device.index for device in self._choice.devices]
            stock = nn.DataParallel(target.model, indices, dim=self._options.dim)
            return self._measure(with_criterion(stock, target.criterion), target)
        try:
            return self._measure(with_criterion(target.model, target.criterion), target)
        except RuntimeError as error:
            if "device" not in str(error):
                raise
        target = self._copy_at_home()
        call = with_criterion(target.model, target.criterion)

        def redirected(*args: Any, **kwargs: Any) -> Any:
            with EagerRedirect(self._home, moved_from_cpu=True):
                return call(*args, **kwargs)

        remark = "On one device, tensors that the model keeps elsewhere were brought over in each step."
        return replace(self._measure(redirected, target), remark=remark)

    def _measure(self, call: Callable, target: Target) -> Timing:
        trained = [
            weight for weight in _modules(target).parameters() if weight.requires_grad and not self._options.eval
        ]

        def take() -> StepTime:
            args, kwargs = twin_of(self._arguments)  # the model may write to them
            _modules(target).zero_grad()
            torch.autograd.graph.increment_version(trained)  # as an optimizer does, so that fxdp sends them again
            return time_once(lambda: self._step(call, args, kwargs), self._choice.synchronize)

        warm_up, wanted = sum(take().wall_ms for _ in range(FIRST_STEPS)), self._options.steps
        samples = [take() for _ in range(wanted)] if wanted else repeat(take, _BUDGET_MS, _MOST_STEPS)
        host = statistics.median(sample.host_ms for sample in samples)
        trained_bytes = sum(weight.numel() * weight.element_size() for weight in trained)
        return Timing(warm_up, [sample.wall_ms for sample in samples], host, trained_bytes)

    def _step(self, call: Callable, args: tuple, kwargs: dict[str, Any]) -> None:
        with torch.set_grad_enabled(not self._options.eval):
            with running.autocast(self._options, self._choice):
                result = call(*args, **kwargs)
            if roots := [tensor for tensor in tree.tensors(result) if tensor.requires_grad and not self._options.eval]:
                torch.autograd.backward([root.mean().real for root in roots])


def _modules(target: Target) -> nn.Module:
    return nn.ModuleList(part for part in (target.model, target.criterion) if isinstance(part, nn.Module))
