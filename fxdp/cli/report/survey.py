"""Runs one step of a target on virtual devices, and gathers what the ``report`` command prints."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

import fxdp
from fxdp.cli.copies import fresh_tensors
from fxdp.cli.errors import UsageError
from fxdp.cli.memory import host_memory
from fxdp.cli.report.verdicts import Judge, crash
from fxdp.cli.steps import Step
from fxdp.cli.target import Target
from fxdp.cli.target.choosing import HOW_TO_GIVE_INPUTS
from fxdp.errors import FxdpError
from fxdp.passes.lower_attributes import NAME as ATTRIBUTES
from fxdp.passes.lower_bound_methods import NAME as BOUND_METHODS
from fxdp.reporting import Report, Verdict
from fxdp.reporting.rows import fold
from fxdp.runtime.stage import Replica

_COPIES_TO_COMPARE = 6  # of the weights, per device: three models with their gradients
_NO_ROOM = Verdict("unknown", "not tried: further copies of this model would not fit in memory")


class Survey(NamedTuple):
    report: Report
    net: fxdp.ParallelModule
    error: Exception | None = None  # what the step under fxdp raised


def survey(target: Target, devices: Sequence[torch.device]) -> Survey:
    judge, stock = None, _NO_ROOM if target.has_inputs else None
    weights = sum(p.nbytes for p in target.model.parameters() if not torch.nn.parameter.is_lazy(p))
    if target.has_inputs and _COPIES_TO_COMPARE * len(devices) * weights < host_memory():
        judge = Judge(target, devices)
        stock = judge.stock()

    # Tracing through the redirection takes half as long again, so it is on only for a model that needs it.
    with fxdp.virtual_devices(len(devices), redirect_cuda=not judge or judge.names_devices), _brief_warnings():
        try:
            net = fxdp.parallelize(target.model, devices, target.criterion)
        except FxdpError as refusal:
            raise UsageError(str(refusal)) from refusal
        before, error = fxdp.report(net), None
        try:
            report = _run(net, target, devices[0], judge, before)
        except Exception as raised:
            report, error = fxdp.report(net), raised
            report = _without_form(report, "none was made") if report.reason == before.reason else report
            report = replace(report, fxdp=crash(raised))
    return Survey(replace(report, model=target.label, inputs=target.inputs_note, stock=stock), net, error)


def _run(net: fxdp.ParallelModule, target: Target, home: torch.device, judge: Judge | None, before: Report) -> Report:
    if not target.has_inputs:
        reason = f"The form is not known yet: it is chosen when the model runs. For the rest, {HOW_TO_GIVE_INPUTS}."
        return _without_form(before, reason)
    step = _step(net, target, home, judge)
    if (report := fxdp.report(net)).reason != before.reason:
        return replace(report, fxdp=judge.fxdp(step) if judge else Verdict("unknown", "runs", step.bytes))
    step = _step(net, target, home, judge)  # a model that sets itself up is split from its second call on
    if (report := fxdp.report(net)).reason != before.reason:
        return replace(report, fxdp=Verdict("unknown", "runs; its first call sets it up, on one device", step.bytes))
    verdict = Verdict("agrees", "runs the model itself, on the first device", step.bytes)
    return replace(_without_form(report, "none, as this call has no batch of two or more rows"), fxdp=verdict)


def _step(net: fxdp.ParallelModule, target: Target, home: torch.device, judge: Judge | None) -> Step:
    args, kwargs = fresh_tensors((target.args, target.kwargs), home)
    step = Step(target.model, lambda: net(*args, **kwargs))
    try:
        step.backward()
    except RuntimeError:
        if judge and judge.expected.gradients:  # else the model has no backward on one device either
            raise
    return step


@contextlib.contextmanager
def _brief_warnings() -> Iterator[None]:
    """Without the line of source that Python adds, which here would be one of fxdp's."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, kind, *_, **__: print(f"{kind.__name__}: {message}", file=sys.stderr)
        yield


def _without_form(report: Report, reason: str) -> Report:
    """Only what is found by looking at the model; the other rows depend on the form."""
    rows = tuple(row for row in report.rows if row.pass_name in (ATTRIBUTES, BOUND_METHODS))
    return replace(report, rows=rows, form=None, reason=reason)


def source(net: fxdp.ParallelModule) -> str:
    """The program, then what one replica runs in each stage."""
    parts = {
        node.target: getattr(net.graph.owning_module, node.target) for node in net.graph.find_nodes(op="call_module")
    }
    replicas = {name: part for name, part in parts.items() if isinstance(part, Replica)}
    last = max((replica.index for replica in replicas.values()), default=0)
    bodies = [f"# net.{name}.body\n{part.body.code.strip()}" for name, part in replicas.items() if part.index == last]
    return "\n\n\n".join([net.code.strip(), *bodies])


def hidden_tensors(report: Report) -> list[str]:
    rows = (row for row in report.rows if row.pass_name == ATTRIBUTES and row.found.startswith("tensor"))
    return [row.location for row in fold(rows)]
