"""Choosing the form of each call, before any of the user's code has run."""

import functools
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdp.capture.entry import ReplicaOutput
from fxdp.errors import CaptureError
from fxdp.forms.graph import CompiledOnly, Request
from fxdp.forms.outcome import Outcome, Warnings
from fxdp.forms.planner import Plan, Planner
from fxdp.forms.replica import ReplicaForm
from fxdp.options import Options
from fxdp.reporting import Report, Row
from fxdp.runtime import tree
from fxdp.runtime.arguments import Call, Slot
from fxdp.runtime.devices import as_current
from fxdp.runtime.graphs.cache import GraphCache
from fxdp.runtime.redirect import EagerRedirect
from fxdp.runtime.roles import Roles
from fxdp.runtime.shards import Sharded, Split

_LITTLE_SPREAD = 0.75
_REPLICA_OUTPUT = ReplicaOutput()


class Dispatcher:
    """Serves the calls of one parallel module, one at a time."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.model, self.options = model, options
        self._home = options.devices[0]
        target_key = None if options.criterion is None else options.target_key
        self._roles = Roles(model, options.dim, options.in_dims, target_key)
        self._warnings, self._graphs = Warnings(), GraphCache(options.devices, options.max_graph_bytes)
        self._planner = Planner(options, self._graphs)
        self._outcome: Outcome | None = None
        self._lazy = [*model.parameters(), *model.buffers()]
        self._lock = threading.RLock()

    @functools.cached_property
    def _replica_form(self) -> ReplicaForm:
        return ReplicaForm(self.model, self.options, self._warnings)

    def _unused_replica_form(self, reason: str) -> Outcome:
        return self._replica_form.outcome(reason, len(self.options.devices), self.options.criterion is not None)

    @property
    def _latest(self) -> Outcome:
        return self._outcome or self._unused_replica_form("no batch has been split yet")

    @property
    def program(self) -> fx.GraphModule:
        return self._latest.program

    def report(self) -> Report:
        with self._lock:
            latest, devices = self._latest, tuple(map(str, self.options.devices))
            rows = tuple(latest.rows())
            counts = self._planner.traces, self._graphs.replays, self._graphs.bytes
            return Report(rows, latest.form, latest.reason, devices, latest.spread, *counts)

    def prepare(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Compile for a call without running it."""
        request = Request(self.model, self._roles.read(args, kwargs), compile_only=True)
        with self._lock, as_current(self._home), suppress(CompiledOnly):
            if not self._runs_once(request.call) and (failure := self._try_graph(request)[1].failure):
                self._outcome = self._unused_replica_form(failure)

    def call(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the user's own torch.compile must not trace fxdp
            return torch.compiler.disable(self.call)(args, kwargs)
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
            return self._run_once(call)
        result, plan = self._try_graph(Request(self.model, call))
        if plan.runs_once:
            return self._run_once(call)
        if plan.failure:
            return self._run_replicas(call, plan.failure)
        return self._with_loss(result, call) if call.target_key and plan.criterion_failure else result

    # --- On the first device alone ---

    def _runs_once(self, call: Call) -> bool:
        self._lazy = [tensor for tensor in self._lazy if nn.parameter.is_lazy(tensor)]
        return call.rows < 2 or bool(self._lazy)

    def _run_once(self, call: Call) -> Any:
        call = call.to(self._home)
        with self._eager_redirect():
            output = self.model(*call.args, **call.kwargs)
        return self._with_loss(output, call) if call.target_key else output

    def _eager_redirect(self) -> AbstractContextManager:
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

    def _try_graph(self, request: Request) -> tuple[Any, Plan]:
        if self.options.capture == "eager":
            return None, Plan(False, failure='capture="eager"')
        try:
            result, plan = self._planner.run(request)
        finally:
            self._outcome = request.outcome or self._outcome
        if plan.failure and not plan.runs_once and self.options.capture == "graph":
            self._planner.forget(request)
            raise CaptureError(
                f"fxdp could not capture the model as one graph: {plan.failure}. Change that code, or pass "
                'capture="auto" to run the model on one shard at a time.'
            )
        if (outcome := request.outcome) is None:
            return result, plan
        if plan.criterion_failure:
            row = Row("criterion", "criterion", plan.criterion_failure, "runs once, on the gathered output")
            self._outcome = replace(outcome, rows=lambda: [*outcome.rows(), row])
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
        step = self._replica_form.step(call, self._apply_criterion, self._apply_split_criterion)
        self._outcome = self._replica_form.outcome(reason, len(step.split.devices), bool(call.target_key))
        is_fallback = self.options.capture == "auto"
        try:
            result = self._outcome.program.forward(step)
        except Exception as error:
            if isinstance(error, TypeError) and self.options.criterion is not None and not call.target_key:
                error.add_note(f"To get the loss, pass the target by keyword: net(x, {self.options.target_key}=y).")
            if is_fallback:
                error.add_note(f"fxdp ran the model on one shard at a time, as it could not be captured: {reason}")
                self._planner.forget(Request(self.model, call))  # the fault may lie in this batch alone
            raise
        if is_fallback and len(self.options.devices) > 1:
            self._warnings.once(
                "replica form",
                f"fxdp could not capture the model as one graph: {reason}. It runs in the replica form instead, where "
                "an operation across samples sees only one shard, and CUDA graphs are not used. "
                'Pass capture="eager" if that is fine.',
            )
        return result

    def _apply_split_criterion(self, output: Any, sharded: dict[int, Sharded], call: Call, split: Split) -> Any:
        assert call.target_key is not None
        slots = [
            Slot(path, leaf, sharded[id(leaf)].dim if id(leaf) in sharded else None)
            for path, leaf in tree.leaves(output, ("output",))
        ]
        slots += [slot for slot in call.slots if slot.path[0] == call.target_key]
        alone = Call({"output": output, call.target_key: call.target}, 1, slots, call.rows, call.target_key)
        loss, plan = self._planner.run(Request(_REPLICA_OUTPUT, alone, sharded=sharded, split=split))
        return NotImplemented if plan.failure else loss
