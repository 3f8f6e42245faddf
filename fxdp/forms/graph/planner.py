"""Trying the graph form, and remembering how far each kind of call gets."""

import functools
import weakref
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch, libraries, tree
from fxdp.arguments.call import PACKED, Call
from fxdp.arguments.moving import MovedArguments, remote_tensors
from fxdp.capture.declared import Interrupted
from fxdp.capture.failures import CHANGE_THE_CODE, SwitchedOff, Uncaptured
from fxdp.capture.garbage import TRACE_GARBAGE, without_frames
from fxdp.concurrency.interrupts import deferred_interrupt
from fxdp.concurrency.locks import ONE_GRAPH_AT_A_TIME
from fxdp.declared import registry
from fxdp.forms.graph.batch_axes import BatchSearch, OpenAxes, PoorSplit, other_guesses
from fxdp.forms.graph.executable import CompiledOnly, Declined, GraphForm, OperatorFailed, Request
from fxdp.options import Options

_TRACES_PER_KIND = 10
_TRACES_IN_ALL = 32  # the failed ones too
_CALLS_PER_TRACE = 256  # so many calls earn one more, as for a setting that changes with each epoch
_MOST_PLANS = 1024
_MOST_HANDLED_ERRORS = 4


@dataclass(frozen=True)
class Plan:
    """How calls of one kind are traced, as learnt from earlier failures.

    Attributes:
        redirects: Whether operands on other devices are brought over.
        moves_arguments: Whether the arguments are moved to the first device, since the code does not move them.
        open_axes: Where to look for the batch, if not where the arguments' roles say.
        criterion_failure: Why the criterion is left out of the graph.
        failure: Why no graph has run.
        fix: What would remove that failure.
        runs_once: The failure may be peculiar to this call, which should run on the first device alone: the model
            sets itself up on first use, torch treats this one batch size specially, or an operator has raised.
        declined: There is a graph, but the caller's own check turned it down with this kind of error.
        error: What an operator raised. The call was undone, and is to be made again as plain Python.
        is_off: Nothing at all can be traced at present.
        calls_native_code: The failure is a call of a compiled function, which cannot read a lazy tensor.
        trace: The name of the trace that ran.
    """

    redirects: bool
    moves_arguments: bool = False
    open_axes: OpenAxes = ()
    criterion_failure: str | None = None
    failure: str | None = None
    fix: str = CHANGE_THE_CODE
    runs_once: bool = False
    declined: type[Declined] | None = None
    error: BaseException | None = None
    is_off: bool = False
    calls_native_code: bool = False
    trace: str | None = None

    @property
    def blames_torch(self) -> bool:
        return self.fix != CHANGE_THE_CODE


class Planner:
    """Runs calls of one model, or of like layers, in the graph form.

    Attributes:
        allowance: How many traces it may make beyond the usual number, as each further layer may need its own.
    """

    def __init__(self, options: Options, form: type[GraphForm] = GraphForm) -> None:
        self.allowance = 0
        self._options, self._form_class = options, form
        self._plans: dict[Hashable, Plan] = {}
        self._hooked: dict[Hashable, tuple[Plan, list[tuple[weakref.ref, int]]]] = {}
        self._spreads: dict[Hashable, float] = {}
        self._set_up: set[Hashable] = set()
        self._usual_rows: dict[Hashable, int] = {}
        self._odd_rows: set[Hashable] = set()
        self._traces_by_kind: Counter[Hashable] = Counter()
        self._errors: Counter[Hashable] = Counter()
        self._calls = self._attempts = 0
        self._revision = registry.revision()
        _torch.pin_fake_cuda()

    @functools.cached_property
    def _form(self) -> GraphForm:
        return self._form_class(self._options)

    @property
    def traces(self) -> int:
        return self._form.tracer.traces if "_form" in vars(self) else 0

    def run(self, request: Request) -> tuple[Any, Plan]:
        """Run ``request`` in the graph form. If the plan that comes back has a ``failure``, nothing has run."""
        with ONE_GRAPH_AT_A_TIME.current:
            self._calls += 1
            self._follow_declarations()
            kind = _kind(request)
            plan = self._hooked_failure(request, kind) or self._plans.get(kind)
            is_for_cpu = self._options.moved_from_cpu  # under a redirect, no trace could show that it needs them moved
            plan = plan or Plan(is_for_cpu or self._options.moves_operands, is_for_cpu, failure=_obstacle(request))
            if plan.failure:
                return None, plan
            if (kind, request.call.rows) in self._odd_rows:
                return None, replace(plan, failure="this batch size needs a graph of its own", runs_once=True)
            if len(self._plans) + len(self._hooked) >= _MOST_PLANS:
                self._plans, self._hooked = {}, {}
            with TRACE_GARBAGE:
                return self._search(request, kind, plan)

    def repeat(self, request: Request, plan: Plan) -> Any:
        """Run ``request`` by the very trace of an earlier call."""
        with ONE_GRAPH_AT_A_TIME.current, TRACE_GARBAGE:
            return self._attempt(request, plan, may_trace=True)

    def forget(self, request: Request) -> None:
        """Try calls of this kind again: the failure may lie in one batch alone."""
        if (plan := self._plans.get(kind := _kind(request))) and plan.failure:
            del self._plans[kind]
        self._hooked.pop((kind, request.site), None)

    def _follow_declarations(self) -> None:
        """Forget what has failed, if code has been declared per sample since."""
        libraries.load()
        if self._revision != registry.revision():
            self._revision, self._plans, self._hooked, self._spreads = registry.revision(), {}, {}, {}

    def _remember(self, request: Request, kind: Hashable, plan: Plan) -> None:
        """Keep ``plan`` for later calls.

        The failure of a module with hooks may be theirs, and so says nothing of like layers.
        """
        if plan.failure and (hooks := _hooks_in(request.model)):
            self._hooked[kind, request.site] = plan, hooks
        else:
            self._plans[kind] = plan

    def _hooked_failure(self, request: Request, kind: Hashable) -> Plan | None:
        """This site's failure, for as long as it has all the hooks that it had then."""
        plan, hooks = self._hooked.get((kind, request.site), (None, [])) if self._hooked else (None, [])
        if all(key in (table() or ()) for table, key in hooks) or not self._may_trace(kind):
            return plan
        del self._hooked[kind, request.site]
        return None

    def _search(self, request: Request, kind: Hashable, plan: Plan) -> tuple[Any, Plan]:
        """Try ``plan``, then other places for the batch, and give up a little more after each failure."""
        start = functools.partial(
            BatchSearch, lambda: self._guesses(request), may_open=self._falls_back, is_island=request.is_island
        )
        search = start(self._spreads.get(kind))
        while plan.failure is None:
            request.judge, traces = search.judge, self.traces
            try:
                return self._settle(request, kind, plan, search)
            except PoorSplit as poor:
                if poor.tie:
                    self._remember(request, kind, plan := self._retreat(plan, poor.tie, request))
                    search = start(None)
                else:
                    plan = replace(plan, open_axes=search.after_poor_split(plan.open_axes, poor.spread))
            except SwitchedOff as error:
                return None, replace(plan, failure=str(error), fix=error.fix, is_off=True)
            except Uncaptured as error:
                if error.sets_up and kind not in self._set_up and not request.sharded:
                    self._set_up.update([] if request.compile_only else [kind])
                    return None, replace(
                        plan, failure=f"the model sets itself up in this call: {error}", runs_once=True
                    )
                if error.mixes_devices and not plan.moves_arguments and self._remote_paths(request):
                    plan = replace(plan, moves_arguments=True)
                elif error.mixes_devices and not plan.redirects:
                    plan = replace(plan, redirects=True)
                elif (guess := search.after_failure(error)) is not None:
                    plan = replace(plan, open_axes=guess)
                elif search.tie and self._usual_rows.get(kind, request.call.rows) != request.call.rows:
                    self._odd_rows.add((kind, request.call.rows))
                    return None, replace(plan, failure=str(search.tie), runs_once=True)
                else:
                    self._remember(request, kind, plan := self._retreat(plan, search.tie or error, request))
                    search = start(None)
            finally:
                request.judge = None  # which refers to the request, and would keep the batch until a collection
                self._traces_by_kind[kind] += self.traces - traces
        return None, plan

    def _settle(self, request: Request, kind: Hashable, plan: Plan, search: BatchSearch) -> tuple[Any, Plan]:
        """Attempt ``plan``, and keep it if it gives a program, whether or not that runs to its end."""
        try:
            result = self._attempt(request, plan, self._may_trace(kind))
        except Declined as declined:
            return None, replace(plan, failure=str(declined), declined=type(declined))
        except OperatorFailed as failed:
            self._errors[kind] += 1
            undone = replace(plan, failure=str(failed))
            plan = undone if self._errors[kind] >= _MOST_HANDLED_ERRORS and self._falls_back else plan
            return None, replace(undone, runs_once=True, error=without_frames(failed.__cause__))
        finally:
            if search.accepted is not None:
                self._plans[kind], self._spreads[kind] = plan, search.accepted
        self._errors.pop(kind, None)
        if not request.sharded:
            self._usual_rows.setdefault(kind, request.call.rows)
        return result, replace(plan, trace=self._form.tracer.latest)

    def _attempt(self, request: Request, plan: Plan, may_trace: bool) -> Any:
        """Call the graph form, and probe declared code whenever a trace has to wait for that."""
        while True:
            try:
                return self._call_form(request, plan, may_trace)
            except Interrupted as interrupted:
                action = interrupted.action
            action()

    def _call_form(self, request: Request, plan: Plan, may_trace: bool) -> Any:
        options, call, form = self._options, request.call, self._form
        remote = self._remote_paths(request)
        traced = replace(call, open_axes=plan.open_axes, checks_devices=bool(remote) and not plan.moves_arguments)
        moved = MovedArguments(traced, options.devices[0], remote if plan.moves_arguments else (), uses_blanks=True)
        request.criterion = options.criterion if call.target_key and not plan.criterion_failure else None
        request.redirect = form.redirect() if plan.redirects else None
        form.tracer.may_trace, form.tracer.preferred = may_trace, plan.trace
        try:
            with deferred_interrupt(), moved:
                request.call, request.remote = moved.call, moved.blanks
                try:
                    return form.call(request, options.return_outputs)
                finally:
                    request.call = call  # before ``moved`` looks for the blanks that are still alive
        except (PoorSplit, Declined, OperatorFailed, CompiledOnly):
            form.tracer.undo_draws()
            request.outcome = request.outcome if request.compile_only else None
            raise
        finally:
            self._attempts = form.tracer.attempts

    def _remote_paths(self, request: Request) -> set[tree.Path]:
        return {path for path, _ in remote_tensors(request.call, self._options.devices[0])}

    @property
    def _falls_back(self) -> bool:
        return self._options.capture != "graph"

    def _may_trace(self, kind: Hashable) -> bool:
        earned = self.allowance + self._calls // _CALLS_PER_TRACE
        is_within = self._traces_by_kind[kind] < _TRACES_PER_KIND + earned and self._attempts < _TRACES_IN_ALL + earned
        return is_within or not self._falls_back

    def _guesses(self, request: Request) -> list[OpenAxes]:
        """Other places for the batch; no other size if the user has named its axis."""
        options = self._options
        is_stated = bool(options.dim or options.in_dims) or len(options.devices) < 2
        return [] if request.sharded else other_guesses(request.call, tries_other_sizes=not is_stated)

    def _retreat(self, plan: Plan, error: Uncaptured, request: Request) -> Plan:
        if request.criterion is not None and not error.in_model and not request.sharded:
            return replace(plan, open_axes=(), criterion_failure=str(error), calls_native_code=error.calls_native_code)
        plan = replace(plan, calls_native_code=error.calls_native_code)
        return replace(plan, failure=str(error), fix=error.fix, is_off="_form" not in vars(self))


def _kind(request: Request) -> tuple:
    """The key that a call's plan is kept under.

    Calls of one kind are expected to fail alike, and to have their batch in the same place.
    """
    slots = tuple((path, type(value), _outline(value)) for path, value, _ in request.call.slots)
    is_training = getattr(request.model, "training", False)  # a frozen TorchScript module has no mode
    return type(request.model), is_training, torch.is_grad_enabled(), slots


def _hooks_in(model: Any) -> list[tuple[weakref.ref, int]]:
    """Each hook on ``model`` or a part of it, as its table and its key there."""
    parts = model.modules() if isinstance(model, torch.nn.Module) else ()
    tables = (table for part in parts for table in _torch.call_hooks(part).values() if isinstance(table, OrderedDict))
    return [(weakref.ref(table), key) for table in tables for key in table]


def _outline(value: Any) -> Hashable:
    if isinstance(value, Tensor) and not value.is_nested:
        return value.device, value.dim(), *(size > 1 for size in value.shape[:2])
    return value if type(value) is bool else None


def _list_of_samples(call: Call) -> str | None:
    """The name of an argument that is a list as long as the batch, of tensors that do not hold the batch."""
    for name, value in call.values.items():
        if type(value) is list and len(value) == call.rows > 1:
            slots = [slot for slot in call.slots if slot.path[0] == name and type(slot.value) is Tensor]
            if slots and all(slot.role is None for slot in slots):
                return name
    return None


def _obstacle(request: Request) -> str | None:
    call = request.call
    has_layers = isinstance(request.model, torch.nn.Module) and bool(_torch.child_table(request.model))
    if request.is_island and has_layers and not request.stores_arguments and (name := _list_of_samples(call)):
        return f"{name} has an entry for each sample"  # a trace would go through all, and tie the batch size to them
    for path, value, role in call.slots:
        if role == PACKED or isinstance(value, torch.nn.utils.rnn.PackedSequence):
            return f"{tree.describe(path)} is a PackedSequence"
        if callable(role):
            return f"{tree.describe(path)} is split by a function"
    if any(isinstance(slot.role, int) and slot.path[0] != call.target_key for slot in call.slots):
        return None
    return "the batch is a list of samples rather than a tensor" if call.rows else "no argument holds a batch"
