"""Trying the graph form, and remembering how far each kind of call gets."""

import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxdp import _torch
from fxdp.capture.failures import CHANGE_THE_CODE, SwitchedOff, Uncaptured
from fxdp.forms.graph import GraphForm, Request
from fxdp.options import Options
from fxdp.runtime import tree
from fxdp.runtime.arguments import PACKED, Call
from fxdp.runtime.graphs.cache import GraphCache
from fxdp.runtime.interrupts import deferred_interrupt
from fxdp.runtime.locks import ForkSafeLock
from fxdp.runtime.redirect import Redirect

_LONGEST_STREAK = 8  # of calls that each need a new trace

# One graph at a time in the process. Programs borrow their devices' random generators, CUDA graphs are captured one by
# one, and torch 2.11 sets and restores a global around each of Dynamo's calls, which the user's torch.compile reads.
_RUNNING = ForkSafeLock()


@dataclass(frozen=True)
class Plan:
    """How calls of one kind are traced, as learnt from earlier failures.

    Attributes:
        redirects: Whether operands on other devices are brought over.
        whole: Arguments that looked like batches, but are traced as whole.
        criterion_failure: Why the criterion is left out of the graph.
        failure: Why there is no graph at all.
        fix: What would remove that failure.
        runs_once: The failure may be peculiar to this call, which should run on the first device alone: the model
            sets itself up on first use, or torch treats this one batch size specially.
    """

    redirects: bool
    whole: frozenset[tree.Path] = frozenset()
    criterion_failure: str | None = None
    failure: str | None = None
    fix: str = CHANGE_THE_CODE
    runs_once: bool = False

    @property
    def blames_torch(self) -> bool:
        return self.fix != CHANGE_THE_CODE


class Planner:
    def __init__(self, options: Options, graphs: GraphCache, form: type[GraphForm] = GraphForm) -> None:
        self._options, self._graphs, self._form_class = options, graphs, form
        self._plans: dict[Hashable, Plan] = {}
        self._set_up: set[Hashable] = set()
        self._usual_rows: dict[Hashable, int] = {}
        self._odd_rows: set[Hashable] = set()
        _torch.pin_fake_cuda()

    @functools.cached_property
    def _form(self) -> GraphForm:
        return self._form_class(self._options, self._graphs)

    @property
    def traces(self) -> int:
        return self._form.tracer.traces if "_form" in vars(self) else 0

    def run(self, request: Request) -> tuple[Any, Plan]:
        """Run ``request`` in the graph form, giving up a little more after each failure."""
        options, call, kind = self._options, request.call, _kind(request)
        plan = self._plans.get(kind) or Plan(options.moved_from_cpu, failure=_obstacle(call))
        if (kind, call.rows) in self._odd_rows:
            return None, replace(plan, failure="this batch size needs a graph of its own", runs_once=True)
        while plan.failure is None:
            slots = [slot._replace(role=None) if slot.path in plan.whole else slot for slot in call.slots]
            request.call = replace(call, slots=slots)
            request.criterion = options.criterion if call.target_key and not plan.criterion_failure else None
            request.redirect = Redirect(options.devices[0], options.moved_from_cpu) if plan.redirects else None
            try:
                with _RUNNING.current, deferred_interrupt():
                    result = self._form.call(request, options.return_outputs)
            except SwitchedOff as error:
                return None, replace(plan, failure=str(error), fix=error.fix)
            except Uncaptured as error:
                if error.sets_up and kind not in self._set_up and not request.sharded:
                    self._set_up.update([] if request.compile_only else [kind])
                    return None, replace(plan, failure=str(error), runs_once=True)
                if error.ties_batch_size and self._usual_rows.get(kind, call.rows) != call.rows:
                    self._odd_rows.add((kind, call.rows))
                    return None, replace(plan, failure=str(error), runs_once=True)
                plan = self._plans[kind] = _retreat(plan, error, request, call)
                continue
            if not request.sharded:
                self._usual_rows.setdefault(kind, call.rows)
            if self._form.tracer.streak >= _LONGEST_STREAK and options.capture != "graph":
                self._plans[kind] = replace(plan, failure="it needs a new trace for every call")
                self._form.tracer.streak = 0
            return result, plan
        return None, plan

    def forget(self, request: Request) -> None:
        self._plans.pop(_kind(request), None)


def _kind(request: Request) -> tuple:
    """Calls of one kind are expected to fail alike."""
    slots = tuple((path, type(value), value if type(value) is bool else None) for path, value, _ in request.call.slots)
    return id(request.model), request.model.training, torch.is_grad_enabled(), slots


def _retreat(plan: Plan, error: Uncaptured, request: Request, call: Call) -> Plan:
    """``call`` has the roles as they were read, and ``request`` as they were tried."""
    if error.mixes_devices and not plan.redirects:
        return replace(plan, redirects=True)
    if error.ties_batch_size and (whole := _next_guess(plan.whole, call)):
        return replace(plan, whole=whole)
    if request.criterion is not None and not error.in_model and not request.sharded:
        return replace(plan, criterion_failure=str(error))
    return replace(plan, failure=str(error), fix=error.fix)


def _next_guess(tried: frozenset[tree.Path], call: Call) -> frozenset[tree.Path]:
    """Which further arguments to take whole: all that have two axes as long as the batch, then each alone.

    A causal mask and a padding mask both have two when the lengths coincide.
    """
    batches = [slot for slot in call.slots if isinstance(slot.role, int)][1:]
    squares = [slot.path for slot in batches if slot.value.shape.count(call.rows) > 1]
    guesses = list(dict.fromkeys(map(frozenset, [(), squares, *([path] for path in squares)])))
    return dict(itertools.pairwise(guesses)).get(tried, frozenset())


def _obstacle(call: Call) -> str | None:
    for path, _, role in call.slots:
        if role == PACKED:
            return f"{tree.describe(path)} is a PackedSequence"
        if callable(role):
            return f"{tree.describe(path)} is split by a function"
    inputs = [slot for slot in call.slots if isinstance(slot.role, int) and slot.path[0] != call.target_key]
    return None if inputs else "the batch is a list of samples rather than a tensor"
