"""Testing, before its first use, whether one CUDA graph can span the devices of this machine.

Ask `can_span` before capturing across devices. The test runs in a second process if it can, and its answer is kept.
"""

import faulthandler
import functools
import json
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.concurrency.locks import ForkSafeLock
from fxdp.devices.trial import Trial
from fxdp.errors import FxdpWarning
from fxdp.runtime.cuda_graphs.joint_stream import JointStream
from fxdp.runtime.cuda_graphs.replica_stream import ReplicaStream


def spanning_fault(devices: Sequence[torch.device]) -> str | None:
    """What fails in a small CUDA graph across ``devices``, or ``None``. The user's generators are untouched."""
    try:
        with torch.no_grad(), _torch.without_autocast():
            return _try_spanning(devices)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return str(error).partition("\n")[0]


def _try_spanning(devices: Sequence[torch.device]) -> str | None:
    stream = JointStream([ReplicaStream(device) for device in devices])
    inputs = [torch.zeros(256, device=device) for device in devices]

    def exchange() -> tuple[list[Tensor], list[Tensor]]:
        total, noise = torch.stack([stream.send(2 * part, devices[0]) for part in inputs]).sum(0), []
        for part in inputs:
            with stream.drawing(part.device):
                noise.append(torch.rand_like(part))
        return [stream.send(total, device) + 1 for device in devices], noise

    graph, (sums, noise) = stream.capture(exchange)
    draws = set()
    for step in (1, 2):
        for index, part in enumerate(inputs):
            part.fill_(step + index)
        stream.replay(graph, {device: step * len(devices) + index for index, device in enumerate(devices)})
        stream.join()
        if any(set(part.tolist()) != {1 + 2 * sum(range(step, step + len(devices)))} for part in sums):
            return "a test sum came out wrong"
        draws |= {tuple(part.tolist()) for part in noise}
    return None if len(draws) == 2 * len(devices) else "random numbers repeat"


_TRIAL = [sys.executable, "-P", "-c", f"import {__name__} as module; module.run_trial()"]
_READY, _PREFIX = "fxdp spanning trial: ready", "fxdp spanning trial's fault: "
_LONGEST_SECONDS = 60


def run_trial() -> None:
    """The program of the second process, whose arguments are the devices."""
    faulthandler.dump_traceback_later(2 * _LONGEST_SECONDS, exit=True)  # in case the parent is gone
    devices = list(map(torch.device, sys.argv[1:]))
    for device in devices:
        torch.zeros(1, device=device)
    print(f"\n{_READY}", flush=True)
    print(f"\n{_PREFIX}{json.dumps(spanning_fault(devices))}", flush=True)
    os._exit(0)  # an orderly exit takes a second, for which a capture may be waiting


class _SpanningTest:
    """`spanning_fault` in a second process, since a fault on a GPU would leave CUDA unusable in this one."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = devices
        self._trial: Trial | None = None
        with suppress(OSError, RuntimeError):
            self._trial = Trial(_TRIAL, devices, _PREFIX, _LONGEST_SECONDS, lambda fault: fault is None)

    @functools.cached_property
    def passed(self) -> bool:
        if fault := self._fault():
            message = (
                f"A CUDA graph cannot span these GPUs ({fault}), so fxdp launches the work between two exchanges by "
                "itself: the same result, more slowly. `fxdp doctor` tests the machine."
            )
            warnings.warn(message, FxdpWarning, stacklevel=2)
        return not fault

    def _fault(self) -> str | None:
        if trial := self._trial:
            try:
                return trial.result()
            except RuntimeError as error:
                if _READY in trial.output and "out of memory" not in str(error):
                    return str(error)
        return spanning_fault(self.devices)  # a second process cannot use GPUs that are full or in exclusive mode


_tests: list[_SpanningTest] = []
_TESTING = ForkSafeLock()


def _test_of(devices: Sequence[torch.device]) -> _SpanningTest:
    """The test that covers these devices. A short batch uses fewer devices, and needs no test of its own."""
    if not (test := next((test for test in _tests if set(devices) <= set(test.devices)), None)):
        _tests.append(test := _SpanningTest(devices))
    return test


def foretells_regions(model: nn.Module) -> bool:
    """Whether ``model`` has BatchNorm in training, which shows before any trace that the test will be needed."""
    return any(isinstance(module, _torch.BatchNorm) and module.training for module in model.modules())


def expect_regions(devices: Sequence[torch.device]) -> None:
    """Start the test now, so that it runs beside the work that comes before the first capture."""
    distinct = tuple(dict.fromkeys(devices))
    if len(distinct) > 1 and all(map(ReplicaStream.supports, distinct)):
        with _TESTING.current:
            _test_of(distinct)


def can_span(devices: tuple[torch.device, ...]) -> bool:
    """Whether one CUDA graph can span these distinct GPUs. It is tested once, with a warning if not."""
    with _TESTING.current:
        return len(devices) < 2 or _test_of(devices).passed
