"""Compiling and running a captured call as a pipeline, on the graph form's trace and analysis."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdp.capture.declared import tracing_a_pipeline
from fxdp.devices.links import copy_into
from fxdp.devices.memory import free_bytes, transient_bytes
from fxdp.devices.randomness import separate_generators
from fxdp.devices.redirect import Redirect
from fxdp.forms.graph.executable import Executable, GraphForm, Request
from fxdp.forms.pipeline.meeting import MeetAtWeights
from fxdp.forms.pipeline.placement import bytes_needed
from fxdp.forms.pipeline.rebalancing import Use, uses_in
from fxdp.forms.pipeline.shards import Balance
from fxdp.options import Options
from fxdp.passes import AS_PIPELINE, run_passes
from fxdp.passes.codegen.emit_pipeline import pipeline_for
from fxdp.passes.codegen.parts import parts_of, results_of_stage
from fxdp.passes.codegen.pipeline_regions import find_pipeline_regions
from fxdp.passes.codegen.replay_key import ReplayKey, plans_for_each_shape
from fxdp.passes.program import Program, location, operator_name
from fxdp.reporting import Row
from fxdp.reporting.outcome import NO_OVERLAP, Outcome
from fxdp.runtime.conditions import Conditions
from fxdp.runtime.cuda_graphs.recording import GraphPlan
from fxdp.runtime.cuda_graphs.replay import ReplayStep
from fxdp.runtime.launch.step import Step
from fxdp.runtime.pipeline.stage import Findings
from fxdp.runtime.shards import Split

NAME = "pipeline"

_ONE_SHARD = "the batch has too little work to repay the launches of several shards"
_WATCHED = "the model returns hidden states or a cache, and a backward may have asked for their gradients"


@dataclass
class Survey(Request):
    """A request that is only traced, to learn the ``uses`` of the weights."""

    compile_only: bool = True
    uses: Sequence[Use] = ()


class PipelineForm(GraphForm):
    def call(self, request: Request, keep_output: bool) -> Any:
        token = tracing_a_pipeline.set(True)
        try:
            return super().call(request, keep_output)
        finally:
            tracing_a_pipeline.reset(token)

    def redirect(self) -> Redirect:
        return MeetAtWeights.of(self._options)

    def _run_passes(self, program: Program) -> list[Row]:
        program.is_pipeline = True
        return run_passes(program, AS_PIPELINE)

    def _executable(self, program: Program, rows: list[Row]) -> Executable:
        return PipelineExecutable(program, rows, self._options)


class PipelineExecutable(Executable):
    """A compiled pipeline. Its shards are views of the batch, and its results are joined where they were made."""

    def __init__(self, program: Program, rows: list[Row], options: Options) -> None:
        self._balance, self._findings = Balance(program), {part.stage: Findings() for part in parts_of(program)}
        self._has_room: bool | None = None
        self._trained = Counter[torch.device]()
        for weight in (own for own in program.examples.values() if isinstance(own, nn.Parameter) and own.requires_grad):
            self._trained[weight.device] += bytes_needed([weight]) * torch.is_grad_enabled()
        self._without_graphs = GraphPlan(0, False, False)
        super().__init__(program, rows, options)

    def run(self, request: Request, args: Sequence[Any]) -> Any:
        if isinstance(request, Survey):
            request.uses = uses_in(self._program, args)
        return super().run(request, args)

    def _plan_cuda_graphs(self, program: Program, rows: list[Row]) -> list[ReplayKey]:
        stages, key = find_pipeline_regions(program) if self._options.cuda_graphs else ([], ReplayKey())
        self._awaited = []  # the stages whose backward must be seen before they are captured
        for region, stage in enumerate(stages):
            self._findings[stage].region = region
            results = results_of_stage([part for part in parts_of(program) if part.stage == stage])
            if any(program.analysis.traces[node].results[0].requires_grad for node in results):
                self._awaited.append(self._findings[stage])
        self._plan = GraphPlan(0, bool(stages), plans_for_each_shape(program))
        if key.obstacle and program.devices[0].type == "cuda":
            rows.append(Row(NAME, *key.obstacle, "no CUDA graph for its stage"))
        return [key]

    def _emitted(self, count: int) -> fx.GraphModule:
        return pipeline_for(self._program, count, self._findings)

    @property
    def _is_watched(self) -> bool:
        return any(own.is_watched for own in self._findings.values())

    def _split_for(
        self, request: Request, args: Sequence[Any], conditions: Conditions, is_replayed: bool = False
    ) -> Split:
        count = 1 if self._is_watched else self._options.microbatches
        if count is None:
            work = self._work(self._sizes(args)).total
            count = self._balance.best_shards(args[self._batch_size], work, self.workload.operations, is_replayed)
        split = Split.of(args[self._batch_size], self._options.devices[:1] * count, [1] * count, self._least_rows)
        return replace(split, conditions=conditions, send=_leave)

    def _outcome(self, request: Request, module: fx.GraphModule, split: Split) -> Outcome:
        shards, overlap = len(split.sizes), self._balance.overlap
        rows = functools.partial(_rows, self._rows, self._balance, shards)
        if shards > 1 and overlap:
            return Outcome("pipeline", "captured as one graph", module, rows, self._spread, self.workload.uncounted)
        reason = _WATCHED if self._is_watched else _ONE_SHARD if overlap else NO_OVERLAP + _first_meeting(self._program)
        return Outcome("single", reason, module, rows, 0.0, self.workload.uncounted)

    def _step(self, split: Split, request: Request, args: Sequence[Any]) -> Step:
        """Replay the call if that is possible. It then takes more shards, since their launches cost less."""
        devices, step = self._options.devices, Step(split, None)
        if self.effects.draws:
            separate_generators(devices)
        is_ready = self._plan.has_regions and all(own.reached is not None for own in self._awaited)
        if request.graphs is None:
            return step
        is_wanted = is_ready and self._may_hold_graphs()
        if is_wanted and len((replayed := self._split_for(request, args, split.conditions, True)).sizes) > 1:
            launched = Split(devices, (1,) * len(devices), split.conditions)
            found = request.graphs.step(launched, self._plan, self._key(replayed, args), lends=False)
            step.compilation, found.batch_split = found.compilation, replayed
            return found if isinstance(found, ReplayStep) else step
        if self._program.inductor:  # the cache knows whether the shape repeats
            step.compilation = request.graphs.step(split, self._without_graphs, split.sizes, False).compilation
        return step

    def _may_hold_graphs(self) -> bool:
        """Whether memory is ample, judged once. A pipeline's devices are often full, and must not run out through fxdp.

        CUDA graphs keep the activations and the gradients for good. A call without them needs those again, and the
        optimizer may not have made its state yet.
        """
        if self._has_room is None:
            needs = {own: 2 * transient_bytes(own) + 3 * self._trained[own] for own in self._options.devices}
            self._has_room = all(need <= free_bytes(device) for device, need in needs.items())
            self._rows += [] if self._has_room else [Row(NAME, "model", "little free memory", "no CUDA graphs")]
        return self._has_room

    def _with_regions(self, request: Request, step: Step) -> fx.GraphModule:
        module = self._emitted(len(step.batch_split.sizes))
        request.outcome = self._outcome(request, module, step.batch_split)
        return module

    def _inputs_of(self, request: Request, args: Sequence[Any]) -> list[Any]:
        for value in args:
            if id(value) in request.remote:
                copy_into(value.data, request.remote.pop(id(value)))
        return super()._inputs_of(request, args)


def _leave(tensor: Tensor, device: Any, **options: Any) -> Tensor:
    """Takes the place of a copy, since the parts fetch what they need."""
    return tensor


def _first_meeting(program: Program) -> str:
    node = next((node for node, placement in program.analysis.placements.items() if placement.mixes), None)
    return "" if node is None else f", such as {operator_name(node)} ({location(node)})"


def _rows(of_passes: list[Row], balance: Balance, shards: int) -> list[Row]:
    idle = f"each device waits for about {balance.idle_share(shards):.0%} of the time"
    rows = [*of_passes, Row(NAME, "batch", f"{shards} shard{'s' * (shards != 1)}", idle)]
    for device, share in balance.by_device.items():
        rows.append(Row(NAME, str(device), f"{share:.0%} of the multiply-adds", "works on one shard at a time"))
    return rows
