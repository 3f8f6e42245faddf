"""Running a call as the user's own Python: on the first device, with islands, or once on each replica."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from fxdp import _torch
from fxdp.arguments.call import Call
from fxdp.devices.links import send_all
from fxdp.devices.naming import as_current
from fxdp.dispatch.base import uninitialized
from fxdp.dispatch.outcomes import Outcomes
from fxdp.forms.graph.executable import Request
from fxdp.forms.graph.planner import Plan
from fxdp.forms.islands.one_device import OneDevice
from fxdp.forms.islands.plain_calls import PlainCalls
from fxdp.forms.islands.record import Record
from fxdp.forms.islands.registry import Registry
from fxdp.forms.islands.scope import Scope
from fxdp.forms.replica.form import ReplicaForm, ReplicaStep
from fxdp.generation.arguments import generation_config
from fxdp.generation.policy import GenerationPolicy
from fxdp.model.method import Method, follow
from fxdp.options import Options
from fxdp.passes.analysis.work import Work
from fxdp.reporting import Row
from fxdp.resources import Resources
from fxdp.runtime.blame import add_note


class EagerForms:
    """The forms of a replicated model that need no graph of the whole call.

    It runs the form that it is asked for, and shows the outcome with the reason that it is given.
    """

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        method: str,
        resources: Resources,
        outcomes: Outcomes,
        generation: GenerationPolicy,
        replica_form: ReplicaForm,
        islands: Registry,
    ) -> None:
        self._model, self._options, self._method, self._resources = model, options, method, resources
        self._outcomes, self._generation, self._replica_form = outcomes, generation, replica_form
        self._callee = Method(model, method) if method else model
        self._home, self._islands = options.devices[0], islands
        # transformers' generate moves none of its arguments, and the operators of a script cannot be intercepted.
        moves_all = generation_config(model, method) is not None or isinstance(model, torch.jit.ScriptModule)
        self._plain_calls = PlainCalls(self._home, moves_all=moves_all or self._home.type == "cpu")
        self._branches: list[Record] | None = None  # while plain code runs, other threads' calls of the model's parts

    # --- On the first device alone ---

    def run_single(self, call: Call, reason: str, redirects: bool = True) -> Any:
        run = partial(self._options.run, _torch.uncompiled(self._callee), self._options.criterion)
        result = self._run_plain(run, call, self._one_device() if redirects else None, record := Record())
        self._outcomes.conclude(self._outcomes.of_plain_code(record, reason))
        return result

    def _run_plain(self, run: Callable[[Call], Any], call: Call, mode: OneDevice | None, record: Record) -> Any:
        """Run the user's plain code, and add to ``record`` the parts that other threads call meanwhile."""
        outer, self._branches = self._branches, []
        try:
            return self._plain_calls.run(run, call, mode)
        finally:
            branches, self._branches = self._branches, outer
            for branch in branches:
                record.add(branch)

    def run_again(self, call: Call, plan: Plan) -> Any:
        """Make a failed call again on one device.

        Plain Python stops at the line that fails, and runs the handlers that the graph does not hold.
        """
        try:
            return self.run_single(call, str(plan.failure))
        except Exception as error:
            for note in getattr(plan.error, "__notes__", ()) if type(error) is type(plan.error) else ():
                add_note(error, note)
            raise

    def _one_device(self) -> OneDevice | None:
        return None if self._home.type == "cpu" else OneDevice(self._options, self._model)

    def _apply_criterion(self, output: Any, call: Call) -> Any:
        assert self._options.criterion is not None
        target = send_all(call.target, self._home)
        with self._one_device() or nullcontext():
            return self._options.criterion(output, target)

    # --- Islands ---

    def run_islands(self, call: Call, reason: str, hidden: Work = Work()) -> Any:  # noqa: B008
        """Open the model. ``hidden`` is the work in its own code that only its failed trace has seen."""
        if len(self._options.devices) < 2:
            return self.run_single(call, reason)
        root = follow(self._model, self._method)
        scope = Scope(self._islands, self._model, root)
        scope.record.opened[id(root)] = root, reason
        scope.record.work += hidden
        run = partial(self._options.run, self._callee, partial(scope.call_criterion, self._options.criterion))
        try:
            result = self._run_plain(run, call, scope, scope.record)
        except TypeError as error:
            self._hint_at_target(error, call)
            raise
        self._outcomes.conclude(self._outcomes.of_plain_code(scope.record, reason))
        return result

    def open_criterion(self, output: Any, request: Request, reason: str) -> Any:
        """Run the criterion as plain Python, on the output of the model's graph."""
        criterion, whole = self._options.criterion, request.outcome
        assert criterion is not None
        target, scope = send_all(request.call.target, self._home), Scope(self._islands, self._model, criterion)
        with self._in_scope(scope):
            loss = criterion(output, target)
        record = scope.record
        record.work += request.work()
        outcome = self._outcomes.of_plain_code(record, reason)
        if whole and whole.form == "graph":
            row, rows = Row("criterion", "criterion", reason, "runs once, on the gathered output"), outcome.rows
            outcome = replace(whole, rows=lambda: [*whole.rows(), row, *rows()], spread=record.work.share)
            outcome = replace(outcome, uncounted=tuple(sorted(record.work.uncounted)))
        self._outcomes.conclude(outcome)
        return self._options.result_of(loss, output)

    def _in_scope(self, scope: Scope) -> AbstractContextManager:
        return scope if len(self._options.devices) > 1 else self._one_device() or nullcontext()

    def call_part(self, part: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Serve a call of a submodule that the user's code makes outside this thread's calls of the model.

        It does not wait for a call of the model on another thread, which may be waiting for this very part. The
        islands of both take turns, as all graphs do.
        """
        scope = Scope(self._islands, self._model)
        with as_current(self._home):
            with scope:
                result = (scope.handler_of(part) or part)(*args, **kwargs)
            if (branches := self._branches) is not None:
                branches.append(scope.record)
                return result
            outcome = self._outcomes.of_plain_code(scope.record, "another method called a part of the model")
            if scope.record.islands or self._resources.outcome is None:
                self._outcomes.show(outcome)
            self._outcomes.count(outcome)
        return result

    def _hint_at_target(self, error: TypeError, call: Call) -> None:
        if self._options.criterion is not None and not call.target_key:
            add_note(error, f"To get the loss, pass the target by keyword: net(x, {self._options.target_key}=y).")

    # --- The replica form ---

    def run_replicas(self, call: Call, reason: str) -> Any:
        call = self._generation.for_replicas(call)
        step = ReplicaStep(self._replica_form, call, self._apply_criterion)
        if names := self._replica_form.copies.lazy_names():  # a layer that was put in later
            return self.run_single(call, uninitialized(names[0]))
        outcome = self._replica_form.outcome(reason, len(step.split.devices), bool(call.target_key))
        self._outcomes.show(outcome)
        try:
            return step.run(outcome.program)
        except TypeError as error:
            self._hint_at_target(error, call)
            raise
