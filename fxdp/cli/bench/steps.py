"""The steps that ``bench`` times."""

import argparse
import gc
import statistics
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from fxdp import tree
from fxdp.api import report
from fxdp.checking.twins import twin_of
from fxdp.cli import running
from fxdp.cli.errors import UsageError
from fxdp.cli.target import Target
from fxdp.cli.target.inputs import with_criterion
from fxdp.devices.links import send_all
from fxdp.devices.redirect import EagerRedirect

# Stock comes last, since some of its failures leave CUDA unusable.
FXDP, ONE_DEVICE, STOCK = CONTENDERS = ("fxdp", "one device", "nn.DataParallel")

_WARM_UP_STEPS = 3  # the first traces, and the second captures CUDA graphs
_FEWEST_STEPS, _MOST_STEPS, _BUDGET_MS = 3, 30, 3000


@dataclass
class Timing:
    """In milliseconds, until the devices have finished."""

    warm_up: float = 0.0
    steps: list[float] = field(default_factory=list)
    remark: str = ""
    error: Exception | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.steps)


class Bench:
    """Each contender gets its own copy of the model, on the first device, and the batch lies there too."""

    def __init__(self, target: Target, placement: running.DeviceChoice, options: argparse.Namespace) -> None:
        self._target, self._placement, self._options = target, placement, options
        self._home = placement.devices[0]
        self._arguments = send_all((target.args, target.kwargs), self._home)

    def time(self, name: str) -> Timing:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Was asked to gather along dimension 0")  # stock, of a loss
                return self._time_fxdp() if name == FXDP else self._time_plain(name)
        except UsageError:
            raise
        except Exception as error:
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

    def _time_fxdp(self) -> Timing:
        target = self._copy()
        net = running.parallelize_target(target, self._placement, self._options)
        timing, made = self._measure(net, target), report(net)
        graphs = f", {'with' if made.graph_replays else 'without'} CUDA graphs" if self._placement.gpus else ""
        return replace(timing, remark=f"fxdp ran in the {made.form} form ({made.reason}){graphs}.")

    def _time_plain(self, name: str) -> Timing:
        target = self._copy_at_home()
        if name == STOCK:
            indices = [device.index for device in self._placement.devices]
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
        timing = Timing(sum(self._step(call, target) for _ in range(_WARM_UP_STEPS)))
        steps, wanted = timing.steps, self._options.steps
        while len(steps) < (wanted or _FEWEST_STEPS) or (
            not wanted and len(steps) < _MOST_STEPS and sum(steps) < _BUDGET_MS
        ):
            steps.append(self._step(call, target))
        return timing

    def _step(self, call: Callable, target: Target) -> float:
        args, kwargs = twin_of(self._arguments)  # the model may write to them
        _modules(target).zero_grad()
        self._synchronize()
        start = time.perf_counter()
        with torch.set_grad_enabled(not self._options.eval):
            with running.autocast(self._options, self._placement):
                result = call(*args, **kwargs)
            if roots := [tensor for tensor in tree.tensors(result) if tensor.requires_grad and not self._options.eval]:
                torch.autograd.backward([root.mean().real for root in roots])
        self._synchronize()
        return 1e3 * (time.perf_counter() - start)

    def _synchronize(self) -> None:
        for index in range(self._placement.gpus):
            torch.cuda.synchronize(index)


def _modules(target: Target) -> nn.Module:
    return nn.ModuleList(part for part in (target.model, target.criterion) if isinstance(part, nn.Module))
