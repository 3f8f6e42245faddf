"""Choosing the form of each call, before any of the user's code has run."""

import functools
import threading
from collections.abc import Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdp.capture.entry import ReplicaOutput
from fxdp.capture.tracer import Uncaptured
from fxdp.errors import CaptureError
from fxdp.forms.graph import CompiledOnly, GraphForm, Request
from fxdp.forms.outcome import Outcome, Warnings
from fxdp.forms.replica import ReplicaForm
from fxdp.options import Options
from fxdp.reporting import Report, Row
from fxdp.runtime import tree
from fxdp.runtime.arguments import PACKED, Call, Slot
from fxdp.runtime.devices import as_current
from fxdp.runtime.graphs.cache import GraphCache
from fxdp.runtime.redirect import EagerRedirect, Redirect
from fxdp.runtime.roles import Roles
from fxdp.runtime.shards import Sharded, Split

_LONGEST_STREAK = 8  # of calls that each need a new trace
_LITTLE_SPREAD = 0.75


@dataclass(frozen=True)
class Plan:
    """How calls of one kind are traced, as learnt from earlier failures.

    Attributes:
        redirects: Whether operands on other devices are brought over.
        criterion_failure: Why the criterion is left out of the graph.
        failure: Why there is no graph at all.
    """

    redirects: bool
    criterion_failure: str | None = None
    failure: str | None = None


class Dispatcher:
    def __init__(self, model: nn.Module, options: Options) -> None:
        self.model, self.options = model, options
        self._home = options.devices[0]
        target_key = None if options.criterion is None else options.target_key
        self._roles = Roles(model, options.dim, options.in_dims, target_key)
        self._warnings, self._graphs = Warnings(), GraphCache(options.devices)
        self._plans: dict[Hashable, Plan] = {}
        self._outcome: Outcome | None = None
        self._lazy = [module for module in model.modules() if isinstance(module, nn.modules.lazy.LazyModuleMixin)]
        self._lock = threading.RLock()

    @functools.cached_property
    def _graph_form(self) -> GraphForm:
        return GraphForm(self.options, self._graphs)

    @functools.cached_property
    def _replica_form(self) -> ReplicaForm:
        return ReplicaForm(self.model, self.options, self._warnings)

    @property
    def _latest(self) -> Outcome:
        reason = "no batch has been seen yet"
        has_criterion = self.options.criterion is not None
        return self._outcome or self._replica_form.outcome(reason, len(self.options.devices), has_criterion)

    @property
    def program(self) -> fx.GraphModule:
        return self._latest.program

    def report(self) -> Report:
        with self._lock:
            latest, devices = self._latest, tuple(map(str, self.options.devices))
            return Report(
                tuple(latest.rows()), latest.form, latest.reason, devices, latest.spread, self._graphs.replays
            )

    def prepare(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Compile for a call without running it."""
        call = self._roles.read(args, kwargs)
        with self._lock, as_current(self._home), suppress(CompiledOnly):
            if not self._runs_once(call):
                reason = self._try_graph(call, compile_only=True)[1]
                self._outcome = self._replica_form.outcome(reason, len(self.options.devices), bool(call.target_key))

    @torch.compiler.disable  # the user's own torch.compile must not trace fxdp
    def call(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        with self._lock, as_current(self._home):
            result = self._dispatch(self._roles.read(args, kwargs))
        if self.options.output_device == self._home:
            return result
        return tree.map_leaves(self._to_output_device, result)

    def _to_output_device(self, leaf: Any) -> Any:
        is_movable = isinstance(leaf, (Tensor, nn.utils.rnn.PackedSequence))
        return leaf.to(self.options.output_device) if is_movable and leaf.data.device == self._home else leaf

    def _dispatch(self, call: Call) -> Any:
        if self._runs_once(call):
            return self._run_once(call.to(self._home))
        result, reason = self._try_graph(call)
        if not reason:
            return result
        step = self._replica_form.step(call, self._apply_criterion, self._apply_split_criterion)
        self._outcome = self._replica_form.outcome(reason, len(step.split.devices), bool(call.target_key))
        try:
            result = self._outcome.program.forward(step)
        except Exception as error:
            if self.options.capture == "auto":
                error.add_note(f"fxdp ran the model on one shard at a time, as it could not be captured: {reason}")
                self._plans.pop(self._kind(call), None)  # the fault may lie in this batch alone
            raise
        if self.options.capture == "auto" and len(self.options.devices) > 1:
            self._warnings.once(
                "replica form",
                f"fxdp could not capture the model as one graph: {reason}. It runs in the replica form instead, where "
                "an operation across samples sees only one shard, and CUDA graphs are not used. "
                'Pass capture="eager" if that is fine.',
            )
        return result

    # --- Without a batch to split ---

    def _runs_once(self, call: Call) -> bool:
        return call.rows < 2 or any(getattr(module, "has_uninitialized_params", bool)() for module in self._lazy)

    def _run_once(self, call: Call) -> Any:
        if self._outcome is None:
            reason = "the calls so far had no batch to split, and ran once"
            self._outcome = self._replica_form.outcome(reason, len(self.options.devices), bool(call.target_key))
        with self._eager_redirect():
            output = self.model(*call.args, **call.kwargs)
        return self._with_loss(output, call) if call.target_key else output

    def _eager_redirect(self) -> Any:
        return nullcontext() if self._home.type == "cpu" else EagerRedirect(self._home, self.options.moved_from_cpu)

    def _apply_criterion(self, output: Any, call: Call) -> Any:
        assert self.options.criterion is not None
        target = tree.map_leaves(lambda leaf: leaf.to(self._home) if isinstance(leaf, Tensor) else leaf, call.target)
        with self._eager_redirect():
            return self.options.criterion(output, target)

    def _with_loss(self, output: Any, call: Call) -> Any:
        loss = self._apply_criterion(output, call)
        return (loss, output) if self.options.return_outputs else loss

    # --- The graph form ---

    def _kind(self, call: Call, model: nn.Module | None = None) -> Hashable:
        """Calls of one kind are expected to fail alike."""
        slots = tuple((path, type(value), value if type(value) is bool else None) for path, value, _ in call.slots)
        return model is None and self.model.training, model is None, torch.is_grad_enabled(), slots

    def _try_graph(self, call: Call, compile_only: bool = False) -> tuple[Any, str]:
        """The result, or else why the replica form is needed."""
        if self.options.capture == "eager":
            return None, 'capture="eager"'
        request = Request(self.model, call, compile_only=compile_only)
        try:
            result, plan = self._trace(request, self._kind(call), needs_criterion=False)
        finally:
            self._outcome = request.outcome or self._outcome
        if plan.failure and self.options.capture == "graph":
            del self._plans[self._kind(call)]
            raise CaptureError(
                f'fxdp could not capture the model as one graph: {plan.failure}. Change that code, or pass capture="auto" '
                "to run the model on one shard at a time."
            )
        if plan.failure:
            return None, plan.failure
        if (outcome := request.outcome) and (outcome.spread or 0) < _LITTLE_SPREAD and len(self.options.devices) > 1:
            self._warnings.once(
                "little spread",
                f"fxdp can spread only {outcome.spread:.0%} of this model's multiply-adds; the rest may mix samples, "
                "and runs on the first device. The result is exact. fxdp.report(net) lists those operations.",
            )
        if call.target_key and plan.criterion_failure:
            if outcome:
                row = Row("criterion", "criterion", plan.criterion_failure, "runs once, on the gathered output")
                self._outcome = replace(outcome, rows=lambda: [*outcome.rows(), row])
            return self._with_loss(result, call), ""
        return result, ""

    def _trace(self, request: Request, kind: Hashable, needs_criterion: bool) -> tuple[Any, Plan]:
        """Run ``request`` in the graph form, giving up a little more after each failure."""
        call = request.call
        plan = self._plans.get(kind) or Plan(self.options.moved_from_cpu, failure=_obstacle(call))
        while plan.failure is None:
            request.call = call.to(self._home)
            request.criterion = self.options.criterion if call.target_key and not plan.criterion_failure else None
            request.redirect = Redirect(self._home, self.options.moved_from_cpu) if plan.redirects else None
            try:
                result = self._graph_form.call(request, self.options.return_outputs)
            except Uncaptured as error:
                if error.mixes_devices and not plan.redirects:
                    plan = replace(plan, redirects=True)
                elif request.criterion is not None and not error.in_model and not needs_criterion:
                    plan = replace(plan, criterion_failure=str(error))
                else:
                    plan = replace(plan, failure=str(error))
                self._plans[kind] = plan
                continue
            if self._graph_form.tracer.streak >= _LONGEST_STREAK and self.options.capture != "graph":
                self._plans[kind] = replace(plan, failure="it needs a new trace for every call")
                self._graph_form.tracer.streak = 0
            return result, plan
        self._plans[kind] = plan
        return None, plan

    def _apply_split_criterion(self, output: Any, sharded: dict[int, Sharded], call: Call, split: Split) -> Any:
        slots = [
            Slot(path, leaf, sharded[id(leaf)].dim if id(leaf) in sharded else None)
            for path, leaf in tree.leaves(output, ("output",))
        ]
        slots += [slot for slot in call.slots if slot.path[0] == call.target_key]
        assert call.target_key is not None
        alone = Call({"output": output, call.target_key: call.target}, 1, slots, call.rows, call.target_key)
        request = Request(_REPLICA_OUTPUT, alone, sharded=sharded, split=split)
        loss, plan = self._trace(request, self._kind(alone, _REPLICA_OUTPUT), needs_criterion=True)
        return NotImplemented if plan.failure else loss


_REPLICA_OUTPUT = ReplicaOutput()


def _obstacle(call: Call) -> str | None:
    for path, _, role in call.slots:
        if role == PACKED or callable(role):
            return f"{tree.describe(path)} is split by a function or is a PackedSequence"
    inputs = [slot for slot in call.slots if isinstance(slot.role, int) and slot.path[0] != call.target_key]
    return None if inputs else "the batch is a list of samples rather than a tensor"
