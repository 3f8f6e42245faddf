"""What serving a call takes, whether the model is replicated or pipelined."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdp import _torch, tree
from fxdp.arguments.call import Call
from fxdp.arguments.roles import Roles
from fxdp.devices.links import send
from fxdp.devices.naming import as_current
from fxdp.dispatch.outcomes import Outcomes
from fxdp.errors import CaptureError, FxdpError
from fxdp.forms.graph import recomputation
from fxdp.forms.graph.executable import CompiledOnly, GraphForm, Request, refuse_effects
from fxdp.forms.graph.planner import Plan, Planner
from fxdp.forms.islands.interception import OutsideScope
from fxdp.forms.islands.lazy_functions import LazyFunctions
from fxdp.forms.islands.record import Record
from fxdp.generation.policy import GenerationPolicy
from fxdp.model.method import Method, require_method
from fxdp.options import Options
from fxdp.reporting import Report
from fxdp.reporting.advice import NO_CALL
from fxdp.reporting.outcome import ONE_ROW, Outcome
from fxdp.resources import Resources

ASKED_FOR = 'capture="eager"'


class Dispatcher(ABC):
    """Serves the calls of one parallel module, one at a time. Each further method gets a dispatcher of its own.

    It reads the arguments, tries the call as one graph of ``_form``, and keeps the report. A subclass chooses what
    serves each call.
    """

    _form: type[GraphForm]

    def __init__(
        self, model: nn.Module, options: Options, method: str = "", resources: Resources | None = None
    ) -> None:
        resources = resources or Resources(model, options.devices, options.max_graph_bytes)
        self.model, self.options, self._method, self._resources = model, options, method, resources
        self._callee = Method(model, method) if method else model
        self._home = options.devices[0]
        self._outcomes = Outcomes(model, options, method, resources)
        self._generation = GenerationPolicy(model, method, options, resources.decoder, self._outcomes.warnings)
        in_dims, target_key = self._generation.in_dims, None if options.criterion is None else options.target_key
        self._roles = Roles(self._callee, options.dim, in_dims, target_key, is_strict=options.capture == "eager")
        self._planner = Planner(options, self._form)
        self._spreader = LazyFunctions(options) if options.lazy_results else None
        self._methods: dict[str, Dispatcher] = {}
        self._may_be_lazy, self._has_devices = True, False

    @abstractmethod
    def _dispatch(self, call: Call) -> Any:
        """Choose the form of the call, run it, and show its outcome."""

    @abstractmethod
    def call_part(self, part: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Serve a call of a submodule that the user's code makes outside this thread's calls of the model."""

    @abstractmethod
    def has_work(self, part: nn.Module, kwargs: dict[str, Any]) -> bool:
        """Whether `call_part` would do more than call ``part``."""

    @abstractmethod
    def _without_a_call(self, reason: str) -> Outcome:
        """What the report shows while no call has been served."""

    def of_method(self, path: str) -> "Dispatcher":
        require_method(self.model, path)
        if path == "forward":
            return self
        with self._resources.lock:
            if path not in self._methods:
                self._methods[path] = type(self)(self.model, self.options.of_method(path), path, self._resources)
            return self._methods[path]

    def renewed(self) -> "Dispatcher":
        """A dispatcher for the same run that has no programs yet, and holds nothing on any device."""
        other = type(self)(self.model, self.options)
        other._resources.call_log = self._resources.call_log
        return other

    def count_call_elsewhere(self, device: torch.device) -> None:
        """Count a call that bypasses the dispatcher, because the model has been moved to ``device``."""
        self._resources.count_call("single", f"the model is on {device}")

    @property
    def _latest(self) -> Outcome:
        return self._resources.outcome or self._without_a_call(NO_CALL)

    @property
    def _traces(self) -> int:
        return self._planner.traces

    @property
    def program(self) -> fx.GraphModule:
        return self._latest.program

    def report(self) -> Report:
        with self._resources.lock:
            traces = sum(own._traces for own in (self, *self._methods.values()))
            return self._resources.report(self._latest, traces, self.options.is_pipeline)

    def prepare(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Compile for a call without running it. Islands are found only by running the model."""
        call = self._roles.read(args, kwargs)
        with self._resources.lock, as_current(self._home), suppress(CompiledOnly):
            if self._why_single(call):
                return
            if self.options.capture == "eager":
                self._outcomes.show(self._without_a_call(ASKED_FOR))
            elif failure := self._try_graph(Request(self._callee, call, compile_only=True))[1].failure:
                outcome = self._outcomes.of_plain_code(Record(), failure)
                self._outcomes.show(replace(outcome, form="islands", spread=None))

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
                    error.add_note(self._outcomes.where_options_go)
                raise
            self._outcomes.count(self._latest)
        if self.options.output_device == self._home:
            return result
        return tree.map_leaves(self._to_output_device, result)

    def _to_output_device(self, leaf: Any) -> Any:
        is_movable = isinstance(leaf, (Tensor, nn.utils.rnn.PackedSequence))
        return send(leaf, self.options.output_device) if is_movable and leaf.data.device == self._home else leaf

    def _why_single(self, call: Call) -> str | None:
        if call.rows == 1 and (self.options.capture != "auto" or not call.has_several_samples):
            return ONE_ROW
        if call.rows == 0 and self.options.capture != "auto":
            return "no argument holds a batch"
        if self._may_be_lazy:
            tensors = chain(self.model.named_parameters(), self.model.named_buffers())
            if name := next((name for name, tensor in tensors if nn.parameter.is_lazy(tensor)), None):
                return uninitialized(name)
            self._may_be_lazy = False
        if _torch.is_transforming():
            return "a torch.func transform cannot follow fxdp's copies. Take gradients with torch.autograd instead"
        if self.options.capture == "eager" and (name := self._generation.callback(call)):
            return f"{name} may keep state. If all shards can share it, pass in_dims={{{name!r}: None}}"
        return None

    def _try_graph(self, request: Request) -> tuple[Any, Plan]:
        request.spreader = self._spreader
        if (plan := recomputation.recall(id(self))) is not recomputation.UNRECORDED:
            return None if plan.failure else self._planner.repeat(request, plan), plan
        request.check = None if self.options.capture == "graph" else refuse_effects
        try:
            result, plan = self._planner.run(request)
        finally:
            if request.outcome:
                self._outcomes.show(request.outcome)
        recomputation.record(id(self), replace(plan, error=None) if plan.error else plan)
        if plan.failure and not plan.runs_once and self.options.capture == "graph":
            self._planner.forget(request)
            raise CaptureError(
                f"fxdp could not capture the model as one graph: {plan.failure}. {plan.fix}, or pass "
                'capture="auto" to run what cannot be captured as plain Python.'
            )
        return result, plan


def uninitialized(name: str) -> str:
    return f"{name} is still uninitialized as the call begins. If the model never calls that layer, remove it"
