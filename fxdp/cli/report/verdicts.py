"""One step under stock ``nn.DataParallel`` and one under fxdp, each beside one device, as `fxdp.check` compares."""

import contextvars
import functools
import re
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from fxdp.api import report
from fxdp.checking.judging import judge
from fxdp.checking.layers import batch_norms
from fxdp.checking.result import DIFFERS, NOT_COMPARED, Comparison
from fxdp.checking.steps import with_mean_losses
from fxdp.checking.trial import Run, Trial, Wrap
from fxdp.cli.target.inputs import with_criterion
from fxdp.module import ParallelModule
from fxdp.passes.program import user_line
from fxdp.reporting import Verdict
from fxdp.virtual import traffic, virtual_devices

_UNSYNCHRONISED = "BatchNorm alone would cause that; --sync-batchnorm (sync_batchnorm=True) or --eval rules it out"
_TELLING_ORDER = ("outputs", "buffers", "gradients")


class SideBySide:
    """Compares stock and fxdp with one device, on twins of the model and virtual devices. Call `stock` first."""

    def __init__(self, net: ParallelModule, args: tuple, kwargs: dict[str, Any]) -> None:
        self._net, self._trial = net, Trial(net, args, kwargs)
        self._trial.calls, self._trial.keeps_dropout = 1, True
        self._options, self._start = self._trial.options, 0
        is_split = self._trial.call.rows > 1 and len(self._options.devices) > 1
        self._has_batchnorm = is_split and bool(batch_norms(net.module))
        # Then forward differs already, and to compare gradients would only take time.
        self._must_differ = self._has_batchnorm and not self._trial.syncs_batchnorm
        # A model may name devices, and one made for inference may have no backward.
        attempts = [(False, not self._must_differ), (True, not self._must_differ), (True, False)]
        for attempt in attempts:
            self._trial.redirects, self._trial.has_backward = attempt
            try:
                self._expected = self._reference()
                break
            except Exception:
                if attempt == attempts[-1]:
                    raise

    def _reference(self) -> Run:
        with warnings.catch_warnings(action="ignore"):
            return self._trial.reference()

    def stock(self) -> Verdict:
        """The verdict on ``nn.DataParallel``, with the criterion applied to the gathered output."""
        count = len(self._options.devices)
        with warnings.catch_warnings(action="ignore"), virtual_devices(count, redirect_cuda=True):
            actual, moved = self._run(self._under_stock)
        for ours, theirs in zip(actual.steps, self._expected.steps, strict=False):
            for name, gradient in ours.gradients.items():  # it gives unused weights zeros, which changes little
                if theirs.gradients.get(name) is None and gradient is not None and not gradient.any():
                    ours.gradients[name] = None
        cause = "BatchNorm alone would cause that, as it sees one shard" * self._has_batchnorm
        return self._verdict(actual, None if self._must_differ else moved, cause)

    def fxdp(self) -> tuple[Verdict, ParallelModule, Exception | None]:
        """The verdict on fxdp, the module that ran, and what it raised."""
        trial = self._trial
        trial.has_backward |= self._must_differ  # for the bytes that it moves
        # Tracing through the redirection takes half as long again, so it is on only for a model that needs it.
        with virtual_devices(len(self._options.devices), redirect_cuda=trial.redirects or self._options.is_pipeline):
            actual, moved = self._run(self._under_fxdp)
            if actual.error and self._must_differ and self._trial.run().error:
                trial.has_backward = False  # one device has none either
                actual, moved = self._run(self._under_fxdp)
            if not actual.error and report(self._net).form == "single" and trial.call.rows > 1:
                trial.calls = 2  # a model that sets itself up is split from its second call on
                self._expected = self._reference()
                actual, moved = self._run(self._under_fxdp)
        cause = _UNSYNCHRONISED * self._must_differ
        return self._verdict(actual, moved, cause, ". The check command traces it"), self._net, actual.error

    def _run(self, wrap: Wrap) -> tuple[Run, int]:
        """Make a parallel run, and count the bytes that its last call moved."""

        def mark() -> None:
            self._start = traffic.total()

        actual, self._expected = self._trial.beside(self._expected, wrap, lambda model: mark)
        return actual, traffic.total() - self._start

    def _under_fxdp(self, model: nn.Module, criterion: Any) -> ParallelModule:
        self._net = self._trial.parallel(model, criterion)
        return self._net

    def _under_stock(self, model: nn.Module, criterion: Any) -> Callable:
        net = _Stock(model, [device.index for device in self._options.devices], dim=self._options.dim)
        if self._trial.call.target_key:
            return with_criterion(net, criterion)
        return lambda *args, **kwargs: with_mean_losses(net(*args, **kwargs), self._expected.steps[0].outputs)

    def _verdict(self, actual: Run, moved: int | None, known_cause: str, otherwise: str = "") -> Verdict:
        if actual.error:
            return crash(actual.error)
        if not self._expected.steps[0].gradients:
            actual.steps = [step._replace(gradients={}) for step in actual.steps]
        with warnings.catch_warnings(action="ignore"):
            comparisons, _ = judge(self._trial, actual, self._expected, hasty=bool(known_cause))
        when = ", once a first call has set up its lazy layers" * self._trial.is_lazy
        reference = "the plain model" if self._options.is_pipeline else "one device"
        if differing := [found for found in comparisons if found.verdict == DIFFERS]:
            first = min(differing, key=lambda found: (_TELLING_ORDER.index(found.part), bool(found.remark)))
            hint = f". {known_cause}" if known_cause and not first.remark else otherwise
            return Verdict("differs", f"differs from {reference}{when}: {_in_words(first)}{hint}", moved)
        if unsure := [found for found in comparisons if found.verdict == NOT_COMPARED]:
            detail = f"runs{when}, but {len(unsure)} of {len(comparisons)} values cannot be compared with {reference}"
            return Verdict("unknown", f"{detail} ({_name(unsure[0])}: {unsure[0].remark})", moved)
        has_gradients = any(found.part == "gradients" for found in comparisons)
        parts = "outputs, gradients and buffers" if has_gradients else "outputs and buffers"
        noise = ", with its random numbers held fixed" * self._trial.is_noisy
        return Verdict("agrees", f"agrees with {reference} in {parts}{noise}{when}", moved)


class _Stock(nn.DataParallel):
    def parallel_apply(self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        """Run the replicas in this thread's context, in which the random numbers are held fixed."""
        calls: Any = [functools.partial(contextvars.copy_context().run, replica) for replica in replicas]
        return super().parallel_apply(calls, inputs, kwargs)


def _name(found: Comparison) -> str:
    if found.part == "gradients":
        return f"the gradient of {found.name}"
    return f"the {found.name}" if found.part == "outputs" and found.name.isidentifier() else found.name


def _in_words(found: Comparison) -> str:
    size = f"{100 * found.error:.3g}%" if found.error < 1 else "100% or more"
    return f"{_name(found)} is {found.remark or f'off by {size}'}"


def crash(error: Exception) -> Verdict:
    """The verdict for an error. Stock raises a replica's anew, with the first traceback as its message."""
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
