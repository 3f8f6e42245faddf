"""Runs one step of a target on virtual devices, and gathers what the ``report`` command prints."""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx, nn

import fxdp
from fxdp.checking.steps import backpropagate, leaves
from fxdp.cli.memory import host_memory
from fxdp.cli.report.verdicts import SideBySide, crash
from fxdp.cli.running import DeviceChoice, parallelize_target
from fxdp.cli.target import Target
from fxdp.cli.target.choosing import HOW_TO_GIVE_INPUTS
from fxdp.devices.links import send_all
from fxdp.model.references import References
from fxdp.passes.normalize.lower_attributes import NAME as ATTRIBUTES
from fxdp.passes.normalize.lower_bound_methods import NAME as BOUND_METHODS
from fxdp.reporting import Report, Verdict
from fxdp.reporting.calls import Calls
from fxdp.reporting.rows import fold
from fxdp.runtime.launch.stage import JointBlock, Replica
from fxdp.runtime.modes import Checkpointed
from fxdp.runtime.pipeline.part import Part
from fxdp.runtime.pipeline.stage import PipelineStage
from fxdp.virtual import traffic

_COPIES_TO_COMPARE = 6  # of the weights, per device: three models with their gradients
_NO_INPUTS = f"The form is not known yet: it is chosen when the model runs. For the rest, {HOW_TO_GIVE_INPUTS}."
_NO_ROOM = Verdict("unknown", "not tried: further copies of this model would not fit in memory")


class Survey(NamedTuple):
    report: Report
    net: fxdp.ParallelModule
    error: Exception | None = None  # what the step under fxdp raised


def survey(target: Target, devices: Sequence[torch.device], options: argparse.Namespace) -> Survey:
    net = parallelize_target(target, DeviceChoice(list(devices), 0), options)
    stock, ours, error = None, None, None
    if target.has_inputs:
        args, kwargs = send_all((target.args, target.kwargs), devices[0])
        weights = sum(p.nbytes for p in net.parameters() if not torch.nn.parameter.is_lazy(p))
        is_pipeline = net._dispatcher.options.is_pipeline
        # A model that was placed by hand may name its GPUs.
        with _brief_warnings(), fxdp.virtual_devices(len(devices), redirect_cuda=is_pipeline):
            try:
                if _COPIES_TO_COMPARE * len(devices) * weights < host_memory():
                    sides = SideBySide(net, args, kwargs)
                    stock = None if is_pipeline else sides.stock()  # it takes no model on several devices
                    ours, net, error = sides.fxdp()
                else:
                    stock = None if is_pipeline else _NO_ROOM
                    ours = _without_comparing(net, args, kwargs, len(devices))
            except Exception as raised:
                ours, error = crash(raised), raised
    report = fxdp.report(net)
    if net._dispatcher._resources.outcome is None:
        # Only these rows come from looking at the model; the others depend on the form.
        rows = tuple(row for row in report.rows if row.pass_name in (ATTRIBUTES, BOUND_METHODS, "placement"))
        report = replace(report, rows=rows, form=None, reason="none was made" if target.has_inputs else _NO_INPUTS)
    report = replace(report, calls=Calls(), advice=report.advice if report.form and not error else "")
    return Survey(replace(report, model=target.label, inputs=target.inputs_note, stock=stock, fxdp=ours), net, error)


def _without_comparing(net: fxdp.ParallelModule, args: tuple, kwargs: dict, count: int) -> Verdict:
    before = traffic.total()
    with fxdp.virtual_devices(count, redirect_cuda=True):
        backpropagate(dict(leaves(net(*args, **kwargs))))
    return Verdict("unknown", "runs", traffic.total() - before)


@contextlib.contextmanager
def _brief_warnings() -> Iterator[None]:
    """Print warnings without the line of source that Python adds, which here would be one of fxdp's."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, kind, *_, **__: print(f"{kind.__name__}: {message}", file=sys.stderr)
        yield


def source(net: fxdp.ParallelModule) -> str:
    """The source of the program, then of each island, and of each stage of a replica or part of a pipeline."""
    return "\n\n\n".join([net.code.strip(), *_parts_source(net.graph.owning_module, "net")])


def _parts_source(program: Any, prefix: str) -> Iterator[str]:
    last = max((part.index for part in program.children() if isinstance(part, Replica)), default=0)
    for name, part in program.named_children():
        if isinstance(part, Replica):
            yield from [f"# {prefix}.{name}.body\n{part.body.code.strip()}"] * (part.index == last)
        elif isinstance(part, Part):
            yield f"# {prefix}.{name}.body\n{part.body.code.strip()}"
        elif isinstance(part, fx.GraphModule):
            yield f"# {prefix}.{name}\n{part.code.strip()}"
            yield from _parts_source(part, f"{prefix}.{name}")
        elif isinstance(part, (Checkpointed, JointBlock, PipelineStage)):
            yield from _parts_source(part, f"{prefix}.{name}")


def hidden_tensors(report: Report, model: nn.Module) -> list[str]:
    """The paths of the tensors that travel with the weights, although they are neither parameters nor buffers."""
    references = References(model)
    others = {*references.aliases, *dict(references.stored_devices)}  # which the same pass reports
    rows = (row for row in report.rows if row.pass_name == ATTRIBUTES and row.location not in others)
    return [row.location for row in fold(rows)]
