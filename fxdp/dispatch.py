"""Choosing the form of each call, before any of the user's code has run."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdp import _torch, tree
from fxdp.arguments.call import Call
from fxdp.arguments.roles import Roles
from fxdp.capture.observer import NO_OPERATION
from fxdp.devices import collectives
from fxdp.devices.links import send, send_all
from fxdp.devices.naming import as_current
from fxdp.errors import CaptureError, FxdpError
from fxdp.forms.graph import recomputation
from fxdp.forms.graph.executable import CompiledOnly, GraphForm, Request, refuse_effects
from fxdp.forms.graph.per_shard import GraphDoesNotFit, ShardForm, first_shards_request
from fxdp.forms.graph.planner import Plan, Planner
from fxdp.forms.islands import hidden_work
from fxdp.forms.islands.interception import OutsideScope
from fxdp.forms.islands.lazy_functions import LazyFunctions
from fxdp.forms.islands.one_device import OneDevice
from fxdp.forms.islands.plain_calls import PlainCalls
from fxdp.forms.islands.record import Record
from fxdp.forms.islands.registry import Registry
from fxdp.forms.islands.scope import Scope
from fxdp.forms.pipeline.choice import memory_warning
from fxdp.forms.replica.form import ReplicaForm
from fxdp.generation.arguments import generation_config
from fxdp.generation.policy import SHORT_STEPS, GenerationPolicy, is_short_step
from fxdp.model.method import Method, follow, require_method
from fxdp.options import Options
from fxdp.passes.analysis.work import LITTLE_SPREAD, Work
from fxdp.reporting import Report, Row
from fxdp.reporting.advice import NO_CALL
from fxdp.reporting.outcome import ONE_ROW, Outcome, Warnings
from fxdp.resources import Resources
from fxdp.runtime.blame import add_note
from fxdp.runtime.cuda_graphs.spanning_trial import expect_regions
from fxdp.runtime.shards import Split

_ASKED_FOR = 'capture="eager"'


class Dispatcher:
    """Serves the calls of one parallel module, one at a time. Each further method gets a dispatcher of its own.

    Args:
        like_stock: It serves a `DataParallel`, whose replicas each see one shard and whose calls go to `call_shards`.
    """

    form_class = GraphForm

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        method: str = "",
        resources: Resources | None = None,
        like_stock: bool = False,
    ) -> None:
        self.model, self.options, self._method = model, options, method
        self._callee = Method(model, method) if method else model
        self._home = options.devices[0]
        self._resources = resources or Resources(model, options.devices, options.max_graph_bytes, like_stock)
        self._warnings = Warnings(f" {self._where_options_go}" if method and options.capture == "eager" else "")
        self._generation = GenerationPolicy(model, method, options, self._resources.decoder, self._warnings)
        in_dims, target_key = self._generation.in_dims, None if options.criterion is None else options.target_key
        self._roles = Roles(self._callee, options.dim, in_dims, target_key, is_strict=options.capture == "eager")
        self._planner = Planner(options, ShardForm if like_stock else self.form_class)
        self._spreader = LazyFunctions(options) if options.lazy_results else None
        self._islands = Registry(options, self._resources.graphs, self._resources.weights, self._spreader)
        self._replica_form = ReplicaForm(self._resources.replicas, options, self._warnings, method)
        # transformers' generate moves none of its arguments, and the operators of a script cannot be intercepted.
        moves_all = generation_config(model, method) is not None or isinstance(model, torch.jit.ScriptModule)
        self._plain_calls = PlainCalls(self._home, moves_all=moves_all or self._home.type == "cpu")
        self._branches: list[Record] | None = None  # while plain code runs, other threads' calls of the model's parts
        self._may_be_lazy, self._checks_memory = True, not method
        self._methods: dict[str, Dispatcher] = {}
        self._has_devices = False

    def of_method(self, path: str) -> "Dispatcher":
        require_method(self.model, path)
        if path == "forward":
            return self
        with self._resources.lock:
            if path not in self._methods:
                self._methods[path] = type(self)(self.model, self.options.of_method(path), path, self._resources)
            return self._methods[path]

    @property
    def _where_options_go(self) -> str:
        return f"The options of net.run({self._method!r}) go in parallelize(methods={{{self._method!r}: {{...}}}})."

    def _show(self, outcome: Outcome) -> None:
        """Make this the program that ``net.code`` and the report describe."""
        if self._method:
            row, rows = Row("run", self._method, "method named in net.run", "takes forward's place"), outcome.rows
            outcome = replace(outcome, rows=lambda: [row, *rows()])
        self._resources.outcome = outcome

    def _count(self, outcome: Outcome) -> None:
        self._resources.count_call(outcome.form, outcome.reason)

    def count_call_elsewhere(self, device: torch.device) -> None:
        """Count a call that bypasses the dispatcher, because the model has been moved to ``device``."""
        self._resources.count_call("single", f"the model is on {device}")

    def renewed(self) -> "Dispatcher":
        """A dispatcher for the same run that has no programs yet, and holds nothing on any device."""
        other = type(self)(self.model, self.options)
        other._resources.call_log = self._resources.call_log
        return other

    def _unused_replica_form(self, reason: str) -> Outcome:
        return self._replica_form.outcome(reason, len(self.options.devices), self.options.criterion is not None)

    @property
    def _latest(self) -> Outcome:
        return self._resources.outcome or self._unused_replica_form(NO_CALL)

    @property
    def program(self) -> fx.GraphModule:
        return self._latest.program

    def report(self) -> Report:
        with self._resources.lock:
            traces = sum(own._planner.traces + own._islands.traces for own in (self, *self._methods.values()))
            return self._resources.report(self._latest, traces, self.options.is_pipeline)

    def prepare(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Compile for a call without running it. Islands are found only by running the model."""
        call = self._roles.read(args, kwargs)
        with self._resources.lock, as_current(self._home), suppress(CompiledOnly):
            if self._why_single(call):
                return
            if self.options.capture == "eager":
                self._show(self._unused_replica_form(_ASKED_FOR))
            elif failure := self._try_graph(Request(self._callee, call, compile_only=True))[1].failure:
                self._show(replace(self._islands_outcome(Record(), failure), form="islands", spread=None))

    def call(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the user's own torch.compile must not trace fxdp
            return torch.compiler.disable(self.call)(args, kwargs)
        if not self._has_devices:
            self.options.require_devices()
            self._has_devices = True
        with self._resources.lock, as_current(self._home), OutsideScope():
            known = self._roles.known
            try:
                result = self._dispatch(self._roles.read(args, kwargs))
            except BaseException as error:
                self._roles.forget_since(known)
                if self._method and isinstance(error, FxdpError):
                    error.add_note(self._where_options_go)
                raise
            self._count(self._latest)
        if self.options.output_device == self._home:
            return result
        return tree.map_leaves(self._to_output_device, result)

    def call_shards(self, shards: Sequence[Call]) -> list[Any]:
        """Run each replica on its own arguments, and return their outputs. Both forms give the same results here."""
        split = Split(self.options.devices[: len(shards)], tuple(shard.rows for shard in shards))
        with self._resources.lock, as_current(self._home):
            request = None
            try:
                request = first_shards_request(self.model, shards, split, self.options.dim)
                request.graphs, request.weights = self._resources.graphs, self._resources.weights
                outputs, plan = self._planner.run(request)
                reason = plan.failure
                if plan.blames_torch:
                    self._warnings.once("torch", f"fxdp uses the slower replica form: {reason}. {plan.fix}.")
            except GraphDoesNotFit as error:
                reason = str(error)
            if request and reason is None:
                self._show(request.outcome or self._latest)
                self._count(self._latest)
                return outputs
            self._show(self._replica_form.outcome(str(reason), len(shards), False))
            try:
                outputs = self._replica_form.run_shards(split, shards)
            except Exception:
                if request:
                    self._planner.forget(request)  # the fault may lie in this batch alone
                raise
            self._count(self._latest)
            return outputs

    def _to_output_device(self, leaf: Any) -> Any:
        is_movable = isinstance(leaf, (Tensor, nn.utils.rnn.PackedSequence))
        return send(leaf, self.options.output_device) if is_movable and leaf.data.device == self._home else leaf

    def _dispatch(self, call: Call) -> Any:
        if reason := self._why_single(call):
            return self.run_single(call, reason)
        if self.options.capture == "eager":
            return self.run_replicas(call, _ASKED_FOR)
        if call.rows == 1:
            return self.run_islands(call, ONE_ROW)
        if self._generation.is_loop:
            return self._generation.run(call, self, self._islands)
        if self._resources.outcome is None and call.rows >= len(self.options.devices):
            collectives.expect(self.model.parameters(), tuple(self.options.devices))
            if self.options.cuda_graphs and self.options.sync_batchnorm:
                expect_regions(self.model, self.options.devices)
        if self._checks_memory and torch.is_grad_enabled():
            self._checks_memory = False
            if message := memory_warning(self.model, self.options):
                self._warnings.once("memory", message)
        request = Request(self._callee, call, self._resources.graphs, self._resources.weights)
        result, plan = self._try_graph(request)
        self._islands.learn_from(plan, (call.values, result))
        if plan.error is not None:
            return self._run_again(call, plan)
        if plan.runs_once or plan.is_off:
            return self.run_single(call, f"{plan.failure}{f'. {plan.fix}' * plan.blames_torch}")
        if plan.failure:
            try:
                return self.run_islands(call, plan.failure, hidden_work.of_failed_trace(plan))
            except Exception as error:
                if not isinstance(error, _torch.StopRecomputation):
                    self._planner.forget(request)
                raise
        if call.target_key and plan.criterion_failure:
            return self._open_criterion(result, request, plan.criterion_failure)
        self._conclude(request.outcome or self._islands_outcome(Record(), NO_OPERATION))
        return result

    def _conclude(self, outcome: Outcome) -> None:
        """Show ``outcome``, and warn if it leaves the other devices idle."""
        self._show(outcome)
        if len(self.options.devices) > 1 and outcome.reason != ONE_ROW:
            self._warnings.about_idle_devices(outcome, LITTLE_SPREAD)

    # --- On the first device alone ---

    def _why_single(self, call: Call) -> str | None:
        is_eager = self.options.capture == "eager"
        if call.rows == 1 and (self.options.capture != "auto" or not call.has_several_samples):
            return ONE_ROW
        if call.rows == 0 and self.options.capture != "auto":
            return "no argument holds a batch"
        if self._may_be_lazy:
            tensors = chain(self.model.named_parameters(), self.model.named_buffers())
            if name := next((name for name, tensor in tensors if nn.parameter.is_lazy(tensor)), None):
                return _uninitialized(name)
            self._may_be_lazy = False
        if _torch.is_transforming():
            return "a torch.func transform cannot follow fxdp's copies. Take gradients with torch.autograd instead"
        if is_eager and (name := self._generation.callback(call)):
            return f"{name} may keep state. If all shards can share it, pass in_dims={{{name!r}: None}}"
        return None

    def run_single(self, call: Call, reason: str, redirects: bool = True) -> Any:
        def run(call: Call) -> Any:
            output = _torch.uncompiled(self._callee)(*call.args, **call.kwargs)
            criterion: Any = self.options.criterion
            return self._result(criterion(output, call.target), output) if call.target_key else output

        result = self._run_plain(run, call, self._one_device() if redirects else None, record := Record())
        self._conclude(self._islands_outcome(record, reason))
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

    def _run_again(self, call: Call, plan: Plan) -> Any:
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
        return None if self._home.type == "cpu" else OneDevice(self.options, self.model)

    def _apply_criterion(self, output: Any, call: Call) -> Any:
        assert self.options.criterion is not None
        target = send_all(call.target, self._home)
        with self._one_device() or nullcontext():
            return self.options.criterion(output, target)

    def _result(self, loss: Any, output: Any) -> Any:
        return (loss, output) if self.options.return_outputs else loss

    # --- The graph form ---

    def _try_graph(self, request: Request) -> tuple[Any, Plan]:
        request.spreader = self._spreader
        if (plan := recomputation.recall(id(self))) is not recomputation.UNRECORDED:
            return None if plan.failure else self._planner.repeat(request, plan), plan
        request.check = None if self.options.capture == "graph" else refuse_effects
        try:
            result, plan = self._planner.run(request)
        finally:
            if request.outcome:
                self._show(request.outcome)
        recomputation.record(id(self), replace(plan, error=None) if plan.error else plan)
        if plan.failure and not plan.runs_once and self.options.capture == "graph":
            self._planner.forget(request)
            raise CaptureError(
                f"fxdp could not capture the model as one graph: {plan.failure}. {plan.fix}, or pass "
                'capture="auto" to run what cannot be captured as plain Python.'
            )
        return result, plan

    def _open_criterion(self, output: Any, request: Request, reason: str) -> Any:
        """Run the criterion as plain Python, on the output of the model's graph."""
        criterion, whole = self.options.criterion, request.outcome
        assert criterion is not None
        target, scope = send_all(request.call.target, self._home), Scope(self._islands, self.model, criterion)
        with self._in_scope(scope):
            loss = criterion(output, target)
        record = scope.record
        record.work += request.work()
        outcome = self._islands_outcome(record, reason)
        if whole and whole.form == "graph":
            row, rows = Row("criterion", "criterion", reason, "runs once, on the gathered output"), outcome.rows
            outcome = replace(whole, rows=lambda: [*whole.rows(), row, *rows()], spread=record.work.share)
            outcome = replace(outcome, uncounted=tuple(sorted(record.work.uncounted)))
        self._conclude(outcome)
        return self._result(loss, output)

    # --- Islands ---

    def _in_scope(self, scope: Scope) -> AbstractContextManager:
        return scope if len(self.options.devices) > 1 else self._one_device() or nullcontext()

    def run_islands(self, call: Call, reason: str, hidden: Work = Work()) -> Any:  # noqa: B008
        """Open the model. ``hidden`` is the work in its own code that only its failed trace has seen."""
        if len(self.options.devices) < 2:
            return self.run_single(call, reason)
        root = follow(self.model, self._method)
        scope = Scope(self._islands, self.model, root)
        scope.record.opened[id(root)] = root, reason
        scope.record.work += hidden

        def run(call: Call) -> Any:
            output = self._callee(*call.args, **call.kwargs)
            if not call.target_key:
                return output
            return self._result(scope.call_criterion(self.options.criterion, output, call.target), output)

        try:
            result = self._run_plain(run, call, scope, scope.record)
        except TypeError as error:
            self._hint_at_target(error, call)
            raise
        self._conclude(self._islands_outcome(scope.record, reason))
        return result

    def call_part(self, part: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Serve a call of a submodule that the user's code makes outside this thread's calls of the model.

        It does not wait for a call of the model on another thread, which may be waiting for this very part. The
        islands of both take turns, as all graphs do.
        """
        scope = Scope(self._islands, self.model)
        with as_current(self._home):
            with scope:
                result = (scope.handler_of(part) or part)(*args, **kwargs)
            if (branches := self._branches) is not None:
                branches.append(scope.record)
                return result
            outcome = self._islands_outcome(scope.record, "another method called a part of the model")
            if scope.record.islands or self._resources.outcome is None:
                self._show(outcome)
            self._count(outcome)
        return result

    def has_work(self, part: nn.Module, kwargs: dict[str, Any]) -> bool:
        """Whether `call_part` could spread anything of ``part``."""
        if len(self.options.devices) < 2 or self._islands.module_site(part).planner is None:
            return False
        if not is_short_step(part, kwargs, self._islands):
            return True
        self._show(self._islands_outcome(Record(), SHORT_STEPS))
        self._count(self._latest)
        return False

    def _islands_outcome(self, record: Record, reason: str) -> Outcome:
        return record.outcome(reason, self.model, self.options.criterion)

    def _hint_at_target(self, error: TypeError, call: Call) -> None:
        if self.options.criterion is not None and not call.target_key:
            add_note(error, f"To get the loss, pass the target by keyword: net(x, {self.options.target_key}=y).")

    # --- The replica form ---

    def run_replicas(self, call: Call, reason: str) -> Any:
        call, join = self._generation.for_replicas(call), self._generation.join
        step = self._replica_form.step(call, self._apply_criterion, join, self._planner, self._resources.graphs)
        if names := self._replica_form.copies.lazy_names():  # a layer that was put in later
            return self.run_single(call, _uninitialized(names[0]))
        outcome = self._replica_form.outcome(reason, len(step.split.devices), bool(call.target_key))
        self._show(outcome)
        try:
            return step.run(outcome.program)
        except TypeError as error:
            self._hint_at_target(error, call)
            raise


def _uninitialized(name: str) -> str:
    return f"{name} is still uninitialized as the call begins. If the model never calls that layer, remove it"
