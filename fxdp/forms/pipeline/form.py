"""Compiling and running a captured call as a pipeline, on the graph form's trace and analysis."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from fxdp.devices.links import copy_into
from fxdp.devices.randomness import separate_generators
from fxdp.devices.redirect import Redirect
from fxdp.forms.graph.executable import Executable, GraphForm, Request
from fxdp.forms.pipeline.meeting import MeetAtWeights
from fxdp.forms.pipeline.shards import Balance
from fxdp.options import Options
from fxdp.passes import AS_PIPELINE, run_passes
from fxdp.passes.codegen.emit_pipeline import pipeline_for
from fxdp.passes.program import Program
from fxdp.reporting import Row
from fxdp.reporting.outcome import Outcome
from fxdp.runtime.conditions import Conditions
from fxdp.runtime.launch.step import Step
from fxdp.runtime.pipeline.intermediates import HandOver
from fxdp.runtime.shards import Split

NAME = "pipeline"

_NO_OVERLAP = "no per-sample work passes from one device to another without an operation on the whole batch between"
_ONE_SHARD = "the batch has too little work to repay the launches of several shards"
_WATCHED = "the model returns hidden states or a cache, and a backward may have asked for their gradients"


class PipelineForm(GraphForm):
    def redirect(self) -> Redirect:
        return MeetAtWeights(self._options.devices)

    def _executable(self, program: Program) -> Executable:
        program.is_pipeline = True
        return PipelineExecutable(program, run_passes(program, AS_PIPELINE), self._options)


class PipelineExecutable(Executable):
    """A compiled pipeline. Its shards are views of the batch, and its results are joined where they were made."""

    def __init__(self, program: Program, rows: list[Row], options: Options) -> None:
        self._balance, self._hand_overs = Balance(program), dict[int, list[HandOver]]()
        super().__init__(program, rows, replace(options, cuda_graphs=False))

    def _emitted(self, count: int) -> fx.GraphModule:
        if count not in self._hand_overs:
            children = pipeline_for(self._program, count).children()
            self._hand_overs[count] = [child for child in children if isinstance(child, HandOver)]
        return pipeline_for(self._program, count)

    @property
    def _is_watched(self) -> bool:
        return any(own.is_watched for found in self._hand_overs.values() for own in found)

    def _split_for(self, request: Request, args: Sequence[Any], conditions: Conditions) -> Split:
        count = 1 if self._is_watched else self._options.microbatches
        if count is None:
            count = self._balance.best_shards(self._work(self._sizes(args)).total, self.workload.operations)
        split = Split.of(args[self._batch_size], self._options.devices[:1] * count, [1] * count, self._least_rows)
        return replace(split, conditions=conditions, send=_leave)

    def _outcome(self, request: Request, module: fx.GraphModule, split: Split) -> Outcome:
        shards, overlap = len(split.sizes), self._balance.overlap
        rows = functools.partial(_rows, self._rows, self._balance, shards)
        if shards > 1 and overlap:
            return Outcome("pipeline", "captured as one graph", module, rows, self._spread)
        reason = _WATCHED if self._is_watched else _ONE_SHARD if overlap else _NO_OVERLAP
        return Outcome("single", reason, module, rows, 0.0)

    def _step(self, split: Split, request: Request, args: Sequence[Any]) -> Step:
        if self.effects.draws:
            separate_generators(self._options.devices)
        return Step(split, None)

    def _inputs_of(self, request: Request, args: Sequence[Any]) -> list[Any]:
        for value in args:
            if id(value) in request.remote:
                copy_into(value.data, request.remote.pop(id(value)))
        return super()._inputs_of(request, args)


def _leave(tensor: Tensor, device: Any, **options: Any) -> Tensor:
    """Takes the place of a copy, since the parts fetch what they need."""
    return tensor


def _rows(of_passes: list[Row], balance: Balance, shards: int) -> list[Row]:
    idle = f"each device waits for about {balance.idle_share(shards):.0%} of the time"
    rows = [*of_passes, Row(NAME, "batch", f"{shards} shard{'s' * (shards != 1)}", idle)]
    for device, share in balance.by_device.items():
        rows.append(Row(NAME, str(device), f"{share:.0%} of the multiply-adds", "works on one shard at a time"))
    return rows
