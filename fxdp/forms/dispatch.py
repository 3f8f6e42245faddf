"""Choosing the form of each call, before any of the user's code has run."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdp import _torch
from fxdp.errors import CaptureError, FxdpError
from fxdp.forms.generation import callbacks_in, generation_config, is_decoding_loop, whole_arguments
from fxdp.forms.graph import CompiledOnly, Request
from fxdp.forms.outcome import Outcome, Warnings
from fxdp.forms.planner import Plan, Planner
from fxdp.forms.replica import ReplicaForm
from fxdp.forms.resources import Resources
from fxdp.options import Options
from fxdp.reporting import Report, Row
from fxdp.runtime import tree
from fxdp.runtime.arguments import Call
from fxdp.runtime.blame import add_note
from fxdp.runtime.devices import as_current
from fxdp.runtime.links import send, send_all
from fxdp.runtime.method import Method, require_method
from fxdp.runtime.redirect import EagerRedirect
from fxdp.runtime.roles import Roles

_LITTLE_SPREAD = 0.75


class Dispatcher:
    """Serves the calls of one parallel module, one at a time. Each further method gets a dispatcher of its own."""

    def __init__(
        self, model: nn.Module, options: Options, method: str = "", resources: Resources | None = None
    ) -> None:
        self.model, self.options, self._method = model, options, method
        self._callee = Method(model, method) if method else model
        self._home = options.devices[0]
        self._resources = resources or Resources(model, options.devices, options.max_graph_bytes)
        config = generation_config(model, method)
        self._is_transformers_generate = config is not None
        in_dims = options.in_dims if config is None else {**whole_arguments(config), **options.in_dims}
        target_key = None if options.criterion is None else options.target_key
        self._roles = Roles(self._callee, options.dim, in_dims, target_key)
        self._warnings = Warnings(f" {self._where_options_go}" if method else "")
        self._planner = Planner(options, self._resources.graphs)
        self._replica_form = ReplicaForm(self._resources.replicas, options, self._warnings, method)
        self._untraced = 'capture="eager"' if options.capture == "eager" else None
        if options.capture == "auto" and is_decoding_loop(model, method):
            self._untraced = f"{method} is a loop, which a trace would have to unroll"
        self._may_be_lazy = True
        self._methods: dict[str, Dispatcher] = {}
        self._has_devices = False

    def of_method(self, path: str) -> "Dispatcher":
        require_method(self.model, path)
        if path == "forward":
            return self
        with self._resources.lock:
            if path not in self._methods:
                self._methods[path] = Dispatcher(self.model, self.options.of_method(path), path, self._resources)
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

    def _unused_replica_form(self, reason: str) -> Outcome:
        return self._replica_form.outcome(reason, len(self.options.devices), self.options.criterion is not None)

    @property
    def _latest(self) -> Outcome:
        return self._resources.outcome or self._unused_replica_form("no batch has been split yet")

    @property
    def program(self) -> fx.GraphModule:
        return self._latest.program

    def report(self) -> Report:
        with self._resources.lock:
            traces = sum(dispatcher._planner.traces for dispatcher in (self, *self._methods.values()))
            return self._resources.report(self._latest, traces)

    def prepare(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Compile for a call without running it."""
        request = Request(self._callee, self._roles.read(args, kwargs), compile_only=True)
        with self._resources.lock, as_current(self._home), suppress(CompiledOnly):
            if not self._runs_once(request.call) and (failure := self._try_graph(request)[1].failure):
                self._show(self._unused_replica_form(failure))

    def call(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the user's own torch.compile must not trace fxdp
            return torch.compiler.disable(self.call)(args, kwargs)
        if not self._has_devices:
            self.options.require_devices()
            self._has_devices = True
        with self._resources.lock, as_current(self._home):
            known = self._roles.known
            try:
                result = self._dispatch(self._roles.read(args, kwargs))
            except BaseException as error:
                self._roles.forget_since(known)
                if self._method and isinstance(error, FxdpError):
                    error.add_note(self._where_options_go)
                raise
        if self.options.output_device == self._home:
            return result
        return tree.map_leaves(self._to_output_device, result)

    def _to_output_device(self, leaf: Any) -> Any:
        is_movable = isinstance(leaf, (Tensor, nn.utils.rnn.PackedSequence))
        return send(leaf, self.options.output_device) if is_movable and leaf.data.device == self._home else leaf

    def _dispatch(self, call: Call) -> Any:
        if call.rows > 1 and self._is_lazy():
            return self._run_lazy(call, self._lazy_names)
        if self._runs_once(call):
            return self._run_once(call)
        result, plan = self._try_graph(Request(self._callee, call))
        if plan.runs_once:
            return self._run_once(call)
        if plan.failure:
            return self._run_replicas(call, plan.failure)
        return self._with_loss(result, call) if call.target_key and plan.criterion_failure else result

    # --- On the first device alone ---

    def _runs_once(self, call: Call) -> bool:
        return call.rows < 2 or self._is_lazy() or self._has_callbacks(call) or self._is_transformed()

    def _is_transformed(self) -> bool:
        if (is_active := _torch.is_transforming()) and len(self.options.devices) > 1:
            self._warnings.once(
                "torch.func",
                "Inside a torch.func transform the model runs on the first device alone, since the transform cannot "
                "follow fxdp's copies. The result is exact. To use all devices, take gradients with torch.autograd.",
            )
        return is_active

    def _is_lazy(self) -> bool:
        if self._may_be_lazy:
            self._may_be_lazy = bool(self._lazy_names())
        return self._may_be_lazy

    def _lazy_names(self) -> list[str]:
        tensors = chain(self.model.named_parameters(), self.model.named_buffers())
        return [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]

    def _run_lazy(self, call: Call, names: Callable[[], list[str]]) -> Any:
        """One device sets up the lazy layers that it uses."""
        result = self._run_once(call)
        if (left := names()) and len(self.options.devices) > 1:
            self._warnings.once(
                "lazy",
                f"{left[0]} is still uninitialized after a call, and until it is set up every call runs on the first "
                "device alone. Call its layer once, give that its sizes, or remove it.",
            )
        return result

    def _has_callbacks(self, call: Call) -> bool:
        given = callbacks_in(call) if self._is_transformers_generate and len(self.options.devices) > 1 else []
        if names := [name for name in given if name not in self.options.in_dims]:
            self._warnings.once(
                "callbacks",
                f"generate runs on the first device alone, since {names[0]} may keep state or tell rows by their "
                f"number. If all shards can share it, pass in_dims={{{names[0]!r}: None}}.",
            )
        return bool(names)

    def _run_once(self, call: Call) -> Any:
        call = call.to(self._home)
        with self._eager_redirect():
            output = _torch.uncompiled(self._callee)(*call.args, **call.kwargs)
        return self._with_loss(output, call) if call.target_key else output

    def _eager_redirect(self) -> AbstractContextManager:
        return nullcontext() if self._home.type == "cpu" else EagerRedirect(self._home, self.options.moved_from_cpu)

    def _apply_criterion(self, output: Any, call: Call) -> Any:
        assert self.options.criterion is not None
        target = send_all(call.target, self._home)
        with self._eager_redirect():
            return self.options.criterion(output, target)

    def _with_loss(self, output: Any, call: Call) -> Any:
        loss = self._apply_criterion(output, call)
        return (loss, output) if self.options.return_outputs else loss

    # --- The graph form ---

    def _try_graph(self, request: Request) -> tuple[Any, Plan]:
        if self._untraced:
            return None, Plan(False, failure=self._untraced)
        try:
            result, plan = self._planner.run(request)
        finally:
            if request.outcome:
                self._show(request.outcome)
        if plan.failure and not plan.runs_once and self.options.capture == "graph":
            self._planner.forget(request)
            raise CaptureError(
                f"fxdp could not capture the model as one graph: {plan.failure}. {plan.fix}, or pass "
                'capture="auto" to run the model on one shard at a time.'
            )
        if (outcome := request.outcome) is None:
            return result, plan
        if plan.criterion_failure:
            row = Row("criterion", "criterion", plan.criterion_failure, "runs once, on the gathered output")
            self._show(replace(outcome, rows=lambda: [*outcome.rows(), row]))
        if (outcome.spread or 0) < _LITTLE_SPREAD and len(self.options.devices) > 1:
            self._warnings.once(
                "little spread",
                f"fxdp can spread only {outcome.spread:.0%} of this model's multiply-adds. The rest may mix samples "
                "or does not depend on the batch, and runs on the first device. The result is exact; "
                "fxdp.report(net) lists the operations that mix.",
            )
        return result, plan

    # --- The replica form ---

    def _run_replicas(self, call: Call, reason: str) -> Any:
        step = self._replica_form.step(call, self._apply_criterion, self._planner)
        if (copies := self._replica_form.copies).lazy_names():  # a layer that was put in later
            self._planner.forget(Request(self._callee, call))
            return self._run_lazy(call, copies.lazy_names)
        outcome = self._replica_form.outcome(reason, len(step.split.devices), bool(call.target_key))
        self._show(outcome)
        # transformers' generate keeps samples apart, so there is nothing to warn of.
        is_fallback = self.options.capture == "auto" and not self._is_transformers_generate
        try:
            result = step.run(outcome.program)
        except Exception as error:
            if isinstance(error, TypeError) and self.options.criterion is not None and not call.target_key:
                add_note(error, f"To get the loss, pass the target by keyword: net(x, {self.options.target_key}=y).")
            if is_fallback:
                add_note(error, f"fxdp ran the model on one shard at a time, as it could not be captured: {reason}")
                self._planner.forget(Request(self._callee, call))  # the fault may lie in this batch alone
            raise
        if is_fallback and len(self.options.devices) > 1:
            self._warnings.once(
                "replica form",
                f"fxdp could not capture the model as one graph: {reason}. It runs in the replica form instead, where "
                "an operation across samples sees only one shard, and CUDA graphs are not used. "
                'Pass capture="eager" if that is fine.',
            )
        return result
