"""`check`: run both sides, judge, and trace a difference."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from fxdp.api import as_call_of_net
from fxdp.checking.advice import advise
from fxdp.checking.judging import judge
from fxdp.checking.layers import FaultyLayer, first_difference
from fxdp.checking.noise import RandomState
from fxdp.checking.precision import without_tf32
from fxdp.checking.result import DIFFERS, CheckResult, Comparison
from fxdp.checking.steps import TOLERANCES
from fxdp.checking.trial import Run, Trial
from fxdp.errors import FxdpError, FxdpWarning
from fxdp.module import ParallelModule
from fxdp.reporting.outcome import NO_OVERLAP

_FINDINGS = {
    "input": "The first layer that shows it is {}: its input differs, so the cause is in the code just before it.",
    "output": "The first layer that shows it is {}: its output differs.",
    "buffer": "The first layer that shows it is {}: its buffers differ.",
    "gradient": "Forward agrees. In backward, the first layer that shows it is {}.",
}


def check(net: Any, /, *args: Any, **kwargs: Any) -> CheckResult:
    """Compare ``net(*args, **kwargs)`` with the same call on one device: outputs, gradients and buffers.

    Both sides run on copies, in the current gradient and autocast modes, with dropout and other noise held still.
    The model, the criterion, the arguments and the random state are left as they were. A pipeline is compared with
    the plain model under the same placement, so it need not fit one device.

    Returns:
        A result that prints as a table. Its ``ok`` says that no difference was found.

    Raises:
        FxdpError: ``net`` does not come from `parallelize` or `parallelize_`, or the arguments cannot be split.
        Exception: Whatever the model raises for these arguments on one device.
    """
    if isinstance(net, torch.nn.DataParallel):
        raise FxdpError(
            f"check cannot take a {type(net).__name__}: by its conventions each replica sees one shard and a scalar "
            "comes back once per replica, so it is not meant to match one device. To check the same model on the "
            "same devices, write fxdp.check(fxdp.parallelize(net), x)."
        )
    net, args, kwargs = as_call_of_net(net, args, kwargs)
    if not isinstance(net, ParallelModule):
        raise FxdpError(
            f"check needs the module that fxdp.parallelize returned, not a {type(net).__name__}. "
            "Write fxdp.check(fxdp.parallelize(model), x)."
        )
    randomness = RandomState(net._dispatcher.options.devices)
    try:
        with without_tf32(), warnings.catch_warnings(action="ignore"):
            return _check(Trial(net, args, kwargs))
    finally:
        randomness.restore()


def _check(trial: Trial) -> CheckResult:
    expected = trial.reference()
    with warnings.catch_warnings(record=True, action="always", category=FxdpWarning) as caught:
        actual, expected = trial.beside(expected, trial.parallel)
        if is_uncut := _is_uncut_pipeline(trial, actual):
            trial.options = replace(trial.options, microbatches=len(trial.options.devices))
            actual, expected = trial.beside(expected, trial.parallel)
    comparisons, precision = judge(trial, actual, expected)
    differing = [found for found in comparisons if found.verdict == DIFFERS]
    culprit, finding, advice = None, "", []
    if actual.error:
        lines = [f"{type(actual.error).__name__}: {actual.error}", *getattr(actual.error, "__notes__", [])]
        where = "in the plain model" if trial.options.is_pipeline else "on one device"
        finding = f"Call {len(actual.steps) + 1} works {where}, but in parallel raises {' '.join(lines)}"
    elif differing:
        # Random numbers would make a layer differ that is not at fault.
        culprit = None if expected.draws else first_difference(trial, actual, differing, TOLERANCES[precision])
        finding = _finding(trial, culprit, differing, expected)
        advice = advise(trial, actual, expected, differing, culprit)
    notes = [*_notes(trial, actual, expected, precision)]
    if is_uncut and actual.report and actual.report.form == "pipeline":
        notes.append(
            f"fxdp would not cut so small a batch, so the check used microbatches={trial.options.microbatches}."
        )
    if actual.report is None or actual.report.form != "single":  # else the notes say why already
        notes += dict.fromkeys(f"fxdp warns: {item.message}" for item in caught or () if item.category is FxdpWarning)
    trial.release()
    layer = culprit.layer if culprit else None
    return CheckResult(
        tuple(comparisons),
        layer,
        finding,
        tuple(advice),
        tuple(notes),
        actual.report,
        actual.error,
        trial.call.rows != 1 and not (actual.report and actual.report.reason.startswith(NO_OVERLAP)),
    )


def _is_uncut_pipeline(trial: Trial, actual: Run) -> bool:
    """Whether fxdp may have chosen a single shard, as it does on GPUs for a batch that is small enough to check."""
    is_free = trial.options.is_pipeline and trial.options.microbatches is None and trial.call.rows > 1
    return is_free and actual.report is not None and actual.report.form == "single"


def _finding(trial: Trial, culprit: FaultyLayer | None, differing: list[Comparison], expected: Run) -> str:
    call = min(found.call for found in differing)
    when = f"It starts at call {call}. " if call > 1 else ""
    if culprit:
        kind = type(trial.model.get_submodule(culprit.layer)).__name__
        return when + _FINDINGS[culprit.side].format(f"{culprit.layer} ({kind})")
    if expected.draws:
        return f"{when}It cannot be traced to a layer, as the model draws random numbers."
    return f"{when}No layer was seen to differ, so look at the model's own forward and at how its results are joined."


def _notes(trial: Trial, actual: Run, expected: Run, precision: torch.dtype) -> Iterator[str]:
    devices, rows = trial.options.devices, trial.call.rows
    is_single = actual.report is not None and actual.report.form == "single"
    if actual.report and not is_single:
        calls = f"{len(actual.steps)} call{'s' * (len(actual.steps) > 1)}"
        form = f"{actual.report.form} form" + (f" ({actual.report.reason})" if actual.report.form != "graph" else "")
        replays = f", with {actual.replays[-1]} CUDA graph replays" if actual.replays[-1] else ""
        where, dtype = ", ".join(map(str, devices)), str(precision).removeprefix("torch.")
        yield f"Compared {calls}{f' of {rows} rows' * (rows > 1)} in {dtype}: {form} on {where}{replays}."
    if actual.report and is_single:
        yield f"Nothing {'overlapped' if trial.options.is_pipeline else 'was split'}: {actual.report.reason}."
    elif len(devices) < 2:
        yield "Nothing was split, so this says little. Check on several devices."
    elif trial.options.is_pipeline:
        yield "The plain model had its layers on the same devices, and got the whole batch at once."
    elif 1 < rows < len(devices):
        yield f"With {rows} rows, not all of the {len(devices)} devices took part."
    if not any(value is not None for value in expected.steps[0].gradients.values()):
        yield "There were no gradients to compare."
    if trial.rates or trial.is_noisy:
        measures = ["dropout was switched off"] * bool(trial.rates) + ["noise was held fixed"] * trial.is_noisy
        yield f"On both sides, {' and '.join(measures)}."
    if trial.is_noisy and trial.options.compile:
        yield "Inductor was left out, since its kernels make their own random numbers."
    if expected.draws:
        yield "The model draws random numbers that cannot be held fixed, such as Python's or NumPy's."
    if expected.error:
        yield f"Only {trial.calls} of the calls were compared: the next one fails on one device ({expected.error})."
