"""Runs one step of a target on virtual devices, and gathers what the ``report`` command prints."""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

import fxdp
from fxdp.checking.steps import backpropagate, leaves
from fxdp.cli.memory import host_memory
from fxdp.cli.report.verdicts import Judge, crash
from fxdp.cli.running import Placement, parallelize_target
from fxdp.cli.target import Target
from fxdp.cli.target.choosing import HOW_TO_GIVE_INPUTS
from fxdp.passes.lower_attributes import NAME as ATTRIBUTES
from fxdp.passes.lower_bound_methods import NAME as BOUND_METHODS
from fxdp.reporting import Report, Verdict
from fxdp.reporting.rows import fold
from fxdp.runtime.links import send_all
from fxdp.runtime.stage import Replica
from fxdp.virtual import traffic

_COPIES_TO_COMPARE = 6  # of the weights, per device: three models with their gradients
_NO_ROOM = Verdict("unknown", "not tried: further copies of this model would not fit in memory")


class Survey(NamedTuple):
    report: Report
    net: fxdp.ParallelModule
    error: Exception | None = None  # what the step under fxdp raised


def survey(target: Target, devices: Sequence[torch.device], options: argparse.Namespace) -> Survey:
    net = parallelize_target(target, Placement(list(devices), 0), options)
    unused, stock, ours, error = fxdp.report(net), None, None, None
    if target.has_inputs:
        args, kwargs = send_all((target.args, target.kwargs), devices[0])
        weights = sum(p.nbytes for p in net.parameters() if not torch.nn.parameter.is_lazy(p))
        with _brief_warnings():
            try:
                if _COPIES_TO_COMPARE * len(devices) * weights < host_memory():
                    judge = Judge(net, args, kwargs)
                    stock = judge.stock()
                    ours, net, error = judge.fxdp()
                else:
                    stock = _NO_ROOM
                    ours = _without_comparing(net, args, kwargs, len(devices))
            except Exception as raised:
                ours, error = crash(raised), raised
    if (report := fxdp.report(net)).reason == unused.reason:
        report = _without_form(report, _why_no_form(target, error))
    return Survey(replace(report, model=target.label, inputs=target.inputs_note, stock=stock, fxdp=ours), net, error)


def _without_comparing(net: fxdp.ParallelModule, args: tuple, kwargs: dict, count: int) -> Verdict:
    before = traffic.total()
    with fxdp.virtual_devices(count, redirect_cuda=True):
        backpropagate(dict(leaves(net(*args, **kwargs))))
    return Verdict("unknown", "runs", traffic.total() - before)


def _why_no_form(target: Target, error: Exception | None) -> str:
    if not target.has_inputs:
        return f"The form is not known yet: it is chosen when the model runs. For the rest, {HOW_TO_GIVE_INPUTS}."
    return "none was made" if error else "none, as this call has no batch of two or more rows"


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
