"""Runs copies of the model on one device and under stock ``nn.DataParallel``, and judges a step by them."""

import contextlib
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.cli.copies import fresh_tensors, spare_copy
from fxdp.cli.pretence import as_if_on_gpus
from fxdp.cli.steps import Step, first_difference
from fxdp.cli.target import Target
from fxdp.cli.target.inputs import TARGET
from fxdp.passes.program import user_line
from fxdp.reporting import Verdict
from fxdp.runtime import tree
from fxdp.runtime.redirect import EagerRedirect
from fxdp.virtual import virtual_devices


class Judge:
    """Make it and ask for `stock` before the target's model is first called: it works on copies of that model.

    Attributes:
        names_devices: Whether ``forward`` runs only with help, as when it says ``"cuda"``.
    """

    def __init__(self, target: Target, devices: Sequence[torch.device]) -> None:
        self._target, self._devices = target, devices
        self._has_batchnorm = any(isinstance(m, _torch.BatchNorm) and m.training for m in target.model.modules())
        self.names_devices = False
        try:
            self.expected = self._on_one_device()
        except Exception:
            self.names_devices = True
            self.expected = self._on_one_device()

    def stock(self) -> Verdict:
        """The criterion is applied to the gathered output."""
        try:
            step = self._under_stock()
            if not self.expected.draws:
                return self._judge(step, self.expected, "")
            if found := first_difference(step, self.expected, compare_values=False):
                return Verdict("differs", f"differs from one device: {found}")
            expected = self._on_one_device(steady=True)
            if expected.draws:
                return Verdict("unknown", "runs; its numbers are not compared, as the model draws random ones")
            return self._judge(self._under_stock(steady=True), expected, " with dropout off")
        except Exception as error:
            return crash(error)

    def fxdp(self, step: Step) -> Verdict:
        if self.expected.draws:
            detail = "runs; as the model draws random numbers, use the check command to compare it with one device"
            return Verdict("unknown", detail, step.bytes)
        advice = "BatchNorm alone would cause that, unless parallelize gets sync_batchnorm=True; --eval rules it out"
        return self._judge(step, self.expected, "", advice)

    def _judge(self, step: Step, expected: Step, mode: str, batchnorm_advice: str = "") -> Verdict:
        found = first_difference(step, expected)
        if found is None:
            parts = "outputs, gradients and buffers" if expected.gradients else "outputs and buffers"
            return Verdict("agrees", f"agrees with one device in {parts}{mode}", step.bytes)
        detail = f"differs from one device{mode}: {found}"
        if self._has_batchnorm and "is off" in found:
            detail += f". {batchnorm_advice or 'BatchNorm alone would cause that, as it sees one shard'}"
        return Verdict("differs", detail, step.bytes)

    def _on_one_device(self, steady: bool = False) -> Step:
        return self._step(lambda model: model, steady, self._helped if self.names_devices else self._as_on_gpus)

    def _under_stock(self, steady: bool = False) -> Step:
        def wrap(model: nn.Module) -> Callable:
            net = nn.DataParallel(model, [device.index for device in self._devices])
            return lambda *args, **kwargs: self._with_mean_losses(net(*args, **kwargs))

        return self._step(wrap, steady, self._redirected)

    def _with_mean_losses(self, output: Any) -> Any:
        """Stock returns one value per replica for a scalar, and the custom is to take their mean."""
        right = self.expected.outputs if self._target.criterion is None else {}
        scalars = {
            id(leaf)
            for path, leaf in tree.leaves(output, ("the output",))
            if isinstance(leaf, Tensor) and getattr(right.get(tree.describe(path)), "ndim", None) == 0
        }
        return tree.map_leaves(lambda x: x.mean() if id(x) in scalars and x.is_floating_point() else x, output)

    def _step(self, wrap: Callable[[nn.Module], Callable], steady: bool, context: Callable) -> Step:
        target, home = self._target, self._devices[0]
        model, criterion = spare_copy(target.model, home), spare_copy(target.criterion, home)
        args, kwargs = fresh_tensors((target.args, dict(target.kwargs)), home)
        for module in model.modules() if steady else ():
            module.training &= isinstance(module, _torch.BatchNorm)

        def forward() -> Any:
            if criterion is None:
                return wrap(model)(*args, **kwargs)
            labels = kwargs.pop(TARGET)
            return criterion(wrap(model)(*args, **kwargs), labels)

        return Step(model, forward, context)

    @contextlib.contextmanager
    def _as_on_gpus(self) -> Iterator[None]:
        with warnings.catch_warnings(action="ignore"), as_if_on_gpus(len(self._devices)):
            yield

    @contextlib.contextmanager
    def _redirected(self) -> Iterator[None]:
        with self._as_on_gpus(), virtual_devices(len(self._devices), redirect_cuda=True):
            yield

    @contextlib.contextmanager
    def _helped(self) -> Iterator[None]:
        """As fxdp runs a model on one device: tensors that it keeps on the CPU are brought over."""
        with (
            warnings.catch_warnings(action="ignore"),
            virtual_devices(len(self._devices), redirect_cuda=True),
            EagerRedirect(self._devices[0], moved_from_cpu=True),
        ):
            yield


def crash(error: Exception) -> Verdict:
    """Stock raises a replica's error anew, with the first traceback as the text of its message."""
    text = "".join(traceback.format_exception(error, chain=False))
    message = re.findall(r"^[\w.]*?(\w+(?:Error|Exception|Exit)\b.*)", text, re.MULTILINE)
    summary = message[-1] if message else f"{type(error).__name__}: {error}"
    if devices := re.search(r"DeviceMismatchError: .* two devices, (\S+) \(\w+\) and (\S+)", summary):
        summary = (
            f"RuntimeError: Expected all tensors to be on the same device, but found {devices[1]} and {devices[2]}"
        )
    line = user_line(text.rpartition("Original Traceback")[2])
    place = f" ({line})" if line and not line.startswith("<") else ""
    return Verdict("crashes", f"crashes with {summary}{place}")
