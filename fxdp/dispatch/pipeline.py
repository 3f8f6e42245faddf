"""Serving the calls of a model whose layers lie on several devices.

A call is pipelined as a whole if it can be captured. Otherwise it runs as plain Python, in which each submodule that
spans devices is pipelined if it can be.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fxdp import _torch
from fxdp.arguments.call import Call
from fxdp.arguments.moving import remote_tensors
from fxdp.capture.observer import NO_OPERATION
from fxdp.devices.links import send_all
from fxdp.devices.naming import as_current
from fxdp.dispatch.base import Dispatcher
from fxdp.dispatch.blocks import Blocks
from fxdp.dispatch.delivery import Delivery
from fxdp.forms.graph.batch_axes import island_call
from fxdp.forms.graph.executable import CompiledOnly, Request, refuse_effects
from fxdp.forms.graph.planner import Planner
from fxdp.forms.islands.interception import OutsideScope
from fxdp.forms.islands.record import Record
from fxdp.forms.islands.registry import callee_of
from fxdp.forms.pipeline.form import PipelineForm, Survey
from fxdp.forms.pipeline.loops import Loop, Loops
from fxdp.forms.pipeline.placement import accelerators_of, placement_rows
from fxdp.forms.pipeline.places import restore_if_collapsed
from fxdp.forms.pipeline.rebalancing import is_guessed, rebalance
from fxdp.forms.pipeline.scope import PlainPipeline
from fxdp.generation.arguments import is_cache
from fxdp.model.method import follow
from fxdp.reporting import Report, Row
from fxdp.reporting.outcome import Outcome

_DECODING = "decoding steps have too little work to be cut into shards"
_CHECKPOINTED = "it is called within a checkpoint or under saved-tensor hooks"


class PipelineDispatcher(Dispatcher):
    _form = PipelineForm

    @functools.cached_property
    def _planners(self) -> weakref.WeakKeyDictionary[nn.Module, Planner]:
        """One for each submodule that spans devices."""
        parts = (part for part in self.model.modules() if len(accelerators_of(part)) > 1)
        options = replace(self.options, criterion=None, return_outputs=False, capture="auto", dim=0, in_dims={})
        return weakref.WeakKeyDictionary({part: Planner(options, PipelineForm) for part in parts})

    def _without_a_call(self, reason: str) -> Outcome:
        return replace(self._outcomes.of_plain_code(Record(), reason), form="pipeline", rows=list, spread=None)

    def report(self) -> Report:
        found = super().report()
        traces = found.traces + sum(planner.traces for planner in vars(self).get("_planners", {}).values())
        return replace(found, rows=(*placement_rows(self.model), *found.rows), traces=traces, is_pipeline=True)

    def _restore_places(self) -> None:
        if self.options.layout == "placed":
            restore_if_collapsed(self.model, self._home)

    def prepare(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Place the layers by the example's trace if they lie where fxdp has only guessed, and then compile for it."""
        survey = Survey(self._callee, self._roles.read(args, kwargs), spreader=self._spreader)
        if self.options.layout == "placed" and is_guessed(self.model) and not self._why_single(survey.call):
            with self._resources.lock, as_current(self._home):
                try:
                    self._planner.run(survey)
                except CompiledOnly:
                    rebalance(self.model, survey.uses)
        super().prepare(args, kwargs)

    def _dispatch(self, call: Call) -> Any:
        self._restore_places()
        delivery = Delivery(self.model, self.model, self.options)
        return delivery.of(self._run(call), call.values.values())

    def _run(self, call: Call) -> Any:
        if reason := self._why_single(call) or self._why_plain(call.values.values()):
            return self._run_plain_model(call, reason, pipelines_parts=False)
        request = Request(self._callee, call, self._resources.graphs)
        result, plan = self._try_graph(request)
        if plan.failure:
            return self._run_plain_model(call, plan.failure, not (plan.runs_once or plan.is_off))
        if call.target_key and plan.criterion_failure:
            with PlainPipeline(self.options, moves_operands=True):
                result = self.options.result_of(self._criterion(result, call), result)
        self._outcomes.show(request.outcome or self._outcomes.of_plain_code(Record(), NO_OPERATION))
        return result

    def _why_plain(self, arguments: Any) -> str | None:
        """Why no part of this call may be pipelined."""
        if self._generation.is_loop or (not torch.is_grad_enabled() and any(map(is_cache, arguments))):
            return _DECODING
        # A block's second run must draw the numbers and save the tensors of its first.
        is_repeated = _torch.saved_tensor_hooks() is not None or _torch.is_in_backward() or _torch.enclosing_functions()
        return _CHECKPOINTED if is_repeated else None

    def _criterion(self, output: Any, call: Call) -> Any:
        assert self.options.criterion is not None
        return self.options.criterion(output, send_all(call.target, self._home))

    def _run_plain_model(self, call: Call, reason: str, pipelines_parts: bool) -> Any:
        outcomes: list[Outcome] = []
        root = follow(self.model, self._method)
        is_on_the_cpu = any(tensor.is_cpu for _, tensor in remote_tensors(call, self._home))
        moves_operands = self.options.moves_operands or is_on_the_cpu or bool(call.target_key)
        islands = functools.partial(self._island, outcomes, root) if pipelines_parts else None
        # Outside training, a model that moves its own operands needs nothing from fxdp.
        is_left_alone = not (moves_operands or islands or any(part.training for part in self.model.modules()))
        with OutsideScope() if is_left_alone else PlainPipeline(self.options, moves_operands, islands, self._blocks):
            result = _torch.uncompiled(self._callee)(*call.args, **call.kwargs)
            result = self.options.result_of(self._criterion(result, call), result) if call.target_key else result
        self._outcomes.show(self._outcome_of(outcomes, reason))
        return result

    def _outcome_of(self, islands: list[Outcome], reason: str) -> Outcome:
        """Describe a call that ran as plain Python, apart from these ``islands``."""
        if (first := next((own for own in islands if own.form == "pipeline"), None)) is None:
            return self._outcomes.of_plain_code(Record(), reason)
        row = Row("pipeline", "model", reason, "runs as plain Python, and its submodules are pipelined")
        found = replace(first, reason=reason, uncounted=tuple(sorted({n for own in islands for n in own.uncounted})))
        return replace(found, rows=lambda: [row, *(own for part in islands for own in part.rows())])

    # --- Submodules ---

    @functools.cached_property
    def _blocks(self) -> Blocks:
        return Blocks()

    @functools.cached_property
    def _loops(self) -> Loops:
        return Loops(self._planners)

    def _island(self, outcomes: list[Outcome], root: Any, part: nn.Module) -> Callable | None:
        if self._loops.has_run(part):
            return self._loops.pass_on
        if (loop := self._loops.begun_by(part)) is not None and not self._why_plain(()):
            return functools.partial(self._call_island, outcomes, part, loop)
        is_candidate = part is not root and part in self._planners
        return functools.partial(self._call_island, outcomes, part, None) if is_candidate else None

    def _call_island(
        self, outcomes: list[Outcome], part: nn.Module, loop: Loop | None, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Pipeline ``part``, or the whole ``loop`` that it begins, if that can be captured."""
        with OutsideScope():
            call = island_call(args, kwargs, self._home, part, self.options.devices)
            if call.rows > 1 and not self._why_plain(call.values.values()):
                callee, planner = loop or callee_of(part), self._planners[loop.layers if loop else part]
                request = Request(callee, call, self._resources.graphs, is_island=True, check=refuse_effects)
                result, plan = planner.run(request)
                if not plan.failure:
                    outcomes += filter(None, [request.outcome])
                    if loop:
                        self._loops.note_run(loop)
                    return result
        return _torch.call_without_dispatch(part, *args, **kwargs)

    def has_work(self, part: nn.Module, kwargs: dict[str, Any]) -> bool:
        return self.options.moves_operands or part is self.model or self._island([], None, part) is not None

    def call_part(self, part: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._loops.has_run(part):
            return self._loops.pass_on(*args, **kwargs)
        self._restore_places()
        loop = self._loops.begun_by(part)
        delivery, outcomes = Delivery(self.model, loop or part, self.options), list[Outcome]()
        reason = self._why_plain(kwargs.values())
        islands = None if reason else functools.partial(self._island, outcomes, None)
        scope = PlainPipeline(self.options, self.options.moves_operands, islands, self._blocks)
        # A model that moves its own operands needs nothing from fxdp in a step of ``generate``.
        is_left_alone = reason == _DECODING and not (self.options.moves_operands or part.training)
        with as_current(self._home), OutsideScope() if is_left_alone else scope:
            result = (scope.handler_of(part) or functools.partial(_torch.call_without_dispatch, part))(*args, **kwargs)
        outcome = self._outcome_of(outcomes, reason or "another method called a part of the model")
        if outcomes or self._resources.outcome is None:
            self._outcomes.show(outcome)
        self._outcomes.count(outcome)
        # The code that calls a part of a model which came on several devices expects the result where it was made.
        is_moved = self.options.moves_operands or part is self.model
        return delivery.of(result, (*args, *kwargs.values())) if is_moved else result
