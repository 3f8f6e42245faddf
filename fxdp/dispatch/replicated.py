"""Choosing the form of each call of a replicated model, before any of the user's code has run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from fxdp import _torch
from fxdp.arguments.call import Call
from fxdp.capture.observer import NO_OPERATION
from fxdp.devices import collectives
from fxdp.devices.naming import as_current
from fxdp.devices.preloading import Preloading
from fxdp.dispatch.base import ASKED_FOR, Dispatcher
from fxdp.dispatch.eager import EagerForms
from fxdp.forms.graph.executable import GraphForm, Request
from fxdp.forms.graph.per_shard import GraphDoesNotFit, ShardForm, first_shards_request
from fxdp.forms.islands import hidden_work
from fxdp.forms.islands.record import Record
from fxdp.forms.islands.registry import Registry
from fxdp.forms.pipeline.choice import memory_warning
from fxdp.forms.replica.form import ReplicaForm
from fxdp.generation.policy import SHORT_STEPS, is_short_step
from fxdp.options import Options
from fxdp.reporting.outcome import ONE_ROW, Outcome
from fxdp.resources import Resources
from fxdp.runtime.cuda_graphs.spanning_trial import expect_regions, foretells_regions
from fxdp.runtime.shards import Split


class ReplicatedDispatcher(Dispatcher):
    """Serves a model that each device has a replica of.

    Args:
        like_stock: It serves a `DataParallel`, whose replicas each see one shard and whose calls go to `call_shards`.
    """

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        method: str = "",
        resources: Resources | None = None,
        like_stock: bool = False,
    ) -> None:
        resources = resources or Resources(model, options.devices, options.max_graph_bytes, like_stock)
        self._form = ShardForm if like_stock else GraphForm
        super().__init__(model, options, method, resources)
        self._islands = Registry(options, resources.graphs, resources.weights, self._spreader)
        outcomes, generation = self._outcomes, self._generation
        self._replica_form = ReplicaForm(
            resources.replicas, options, method, outcomes.warnings, generation.join, self._planner, resources.graphs
        )
        self._eager = EagerForms(
            model, options, method, resources, outcomes, generation, self._replica_form, self._islands
        )
        self._checks_memory = not method

    @property
    def _traces(self) -> int:
        return self._planner.traces + self._islands.traces

    def _without_a_call(self, reason: str) -> Outcome:
        return self._replica_form.outcome(reason, len(self.options.devices), self.options.criterion is not None)

    def _dispatch(self, call: Call) -> Any:
        if reason := self._why_single(call):
            return self._eager.run_single(call, reason)
        if self.options.capture == "eager":
            return self._eager.run_replicas(call, ASKED_FOR)
        if call.rows == 1:
            return self._eager.run_islands(call, ONE_ROW)
        if self._generation.is_loop:
            return self._generation.run(call, self._eager, self._islands)
        with self._setting_up_devices(call):
            return self._spread(call)

    def prepare(self, args: tuple, kwargs: dict[str, Any]) -> None:
        with self._setting_up_devices(self._roles.read(args, kwargs)):
            super().prepare(args, kwargs)

    def _setting_up_devices(self, call: Call) -> AbstractContextManager:
        """The context of a call. During the first one's trace, the GPUs are tested and their libraries loaded."""
        is_first = self._resources.outcome is None and self.options.capture != "eager"
        if not is_first or call.rows < len(self.options.devices):
            return nullcontext()
        collectives.expect(self.model.parameters(), tuple(self.options.devices))
        if self.options.cuda_graphs and self.options.sync_batchnorm and foretells_regions(self.model):
            expect_regions(self.options.devices)
        return Preloading(self.model, self.options.devices)

    def _spread(self, call: Call) -> Any:
        """Run the call as one graph, or else in the next best form."""
        if self._checks_memory and torch.is_grad_enabled():
            self._checks_memory = False
            if message := memory_warning(self.model, self.options):
                self._outcomes.warnings.once("memory", message)
        request = Request(self._callee, call, self._resources.graphs, self._resources.weights)
        result, plan = self._try_graph(request)
        self._islands.learn_from(plan, (call.values, result))
        if plan.error is not None:
            return self._eager.run_again(call, plan)
        if plan.runs_once or plan.is_off:
            return self._eager.run_single(call, f"{plan.failure}{f'. {plan.fix}' * plan.blames_torch}")
        if plan.failure:
            try:
                return self._eager.run_islands(call, plan.failure, hidden_work.of_failed_trace(plan))
            except Exception as error:
                if not isinstance(error, _torch.StopRecomputation):
                    self._planner.forget(request)
                raise
        if call.target_key and plan.criterion_failure:
            return self._eager.open_criterion(result, request, plan.criterion_failure)
        self._outcomes.conclude(request.outcome or self._outcomes.of_plain_code(Record(), NO_OPERATION))
        return result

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
                    self._outcomes.warnings.once("torch", f"fxdp uses the slower replica form: {reason}. {plan.fix}.")
            except GraphDoesNotFit as error:
                reason = str(error)
            if request and reason is None:
                self._outcomes.show(request.outcome or self._latest)
                self._outcomes.count(self._latest)
                return outputs
            self._outcomes.show(self._replica_form.outcome(str(reason), len(shards), False))
            try:
                outputs = self._replica_form.run_shards(split, shards)
            except Exception:
                if request:
                    self._planner.forget(request)  # the fault may lie in this batch alone
                raise
            self._outcomes.count(self._latest)
            return outputs

    def has_work(self, part: nn.Module, kwargs: dict[str, Any]) -> bool:
        if len(self.options.devices) < 2 or self._islands.module_site(part).planner is None:
            return False
        if not is_short_step(part, kwargs, self._islands):
            return True
        self._outcomes.show(self._outcomes.of_plain_code(Record(), SHORT_STEPS))
        self._outcomes.count(self._latest)
        return False

    def call_part(self, part: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        return self._eager.call_part(part, args, kwargs)
