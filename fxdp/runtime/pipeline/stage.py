"""One stage of a pipeline: all its parts for all shards, run as code or replayed as CUDA graphs.

To the back end it is a region, all of whose weights are local.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from fxdp import _torch
from fxdp.concurrency.variables import Assigned
from fxdp.runtime.cuda_graphs.intermediates import CutRun
from fxdp.runtime.cuda_graphs.replay import Replay, ReplayStep
from fxdp.runtime.cuda_graphs.segment import Backward
from fxdp.runtime.history import aliased
from fxdp.runtime.launch.chunk import compiling
from fxdp.runtime.launch.step import Launch, Stage, Step
from fxdp.runtime.lazy.tensor import plain
from fxdp.runtime.modes import ProgramPart
from fxdp.runtime.pipeline.part import capturing_stream
from fxdp.runtime.pipeline.products import summing_in_products
from fxdp.runtime.shards import Shards, Split


@dataclass(eq=False)
class Findings:
    """What is known of a stage, whatever the number of shards.

    Attributes:
        region: Its number among the stages that can be replayed, if it is one.
        reached: The positions of the results that its first backward started from. A CUDA graph for any other backward
            would have to be recomputed at once, with twice the activations in memory.
        is_watched: A backward has looked at the gradient of a result from its middle, which is slow with many shards.
    """

    region: int | None = None
    reached: set[int] | None = None
    is_watched: bool = False


class Results(NamedTuple):
    """The shards of each of a stage's results.

    Attributes:
        history: Gives the place of each shard, in their order, in a history that has a node for each operator.
        state: The tensors that the model holds.
    """

    shards: list[Shards]
    history: Callable[[], Sequence[Any]]
    findings: Findings
    state: Sequence[Tensor]


class PipelineStage(ProgramPart):
    """A stage in an emitted pipeline. Its body takes the split, the state and its other inputs.

    Args:
        stage: Describes it to the back end, apart from its number. ``None`` for a single shard.
    """

    def __init__(self, body: fx.GraphModule, stage: Stage | None, findings: Findings) -> None:
        super().__init__()
        self.body, self._stage, self._findings = body, stage, findings

    @functools.cached_property
    def stage(self) -> Stage | None:
        """``None`` if it cannot be replayed, which is found only after the first program has been emitted."""
        region = self._findings.region
        return None if self._stage is None or region is None else replace(self._stage, index=region)

    def forward(self, step: Step, split: Split, state: Sequence[Tensor], *inputs: Any) -> tuple[Results]:
        replayed = self._replay(step, split, state, inputs) if self.stage and isinstance(step, ReplayStep) else None
        with compiling(step.compilation):
            return (replayed or self._run(split, state, inputs),)

    def _run(self, split: Split, state: Sequence[Tensor], inputs: Sequence[Any]) -> Results:
        (found,) = self.body.forward(None, split, state, *inputs)
        results = list(map(list, found))
        edges = _edges_of(chain(*results))
        for position, shards in enumerate(results if self.stage and self._findings.reached is None else ()):
            if shards[0].requires_grad:  # an alias, since the stage itself may use the result further
                shards[0] = _torch.UNSAFE_VIEW(shards[0], shards[0].shape)
                shards[0].register_hook(functools.partial(_note_gradient, self._findings, position))
        return Results(list(results), edges.copy, self._findings, state)

    def _replay(self, step: ReplayStep, split: Split, state: Sequence[Tensor], inputs: Sequence[Any]) -> Results | None:
        assert self.stage is not None
        aliases = list(state)
        for position in self.stage.local:
            aliases[position] = aliased(state[position])
        launch, count = Launch(self.stage, step, aliases), len(split.sizes)
        leaves, layout = _torch.tree_flatten(inputs)
        replay: Any = launch.backend
        body = functools.partial(self._run_for_back_end, step, split, len(state), layout)
        if replay is None or (static := replay.run(launch, 0, body, list(map(plain, leaves)))) is None:
            return None  # the capture has failed, and nothing has run
        outputs = [shards[0] for shards in launch.join(static)]
        results: list[Shards] = [outputs[start : start + count] for start in range(0, len(outputs), count)]
        return Results(results, functools.partial(_history_of, replay), self._findings, state)

    def _run_for_back_end(
        self,
        step: ReplayStep,
        split: Split,
        state_size: int,
        layout: Any,
        weights: Mapping[int, Shards],
        owned: Shards,
        leaves: Sequence[Any],
        stream: Any = None,
    ) -> Shards:
        """Run the body on what stands for the weights, the buffers and the inputs. ``stream`` captures it, if given."""
        assert self.stage is not None
        state = self.stage.state_of(state_size, weights[0], owned)
        aliases = list(map(aliased, leaves))
        with Assigned(capturing_stream, stream), summing_in_products(), compiling(step.compilation):
            (results,) = self.body.forward(None, split, state, *_torch.tree_unflatten(aliases, layout))
        reached = self._findings.reached or ()
        flags = [position in reached and own.requires_grad for position, shards in enumerate(results) for own in shards]
        step.recording.plan.backwards.setdefault(self.stage, Backward(flags))
        # Backward begins with these aliases, so autograd hands the gradients to all devices within one capture.
        return [aliased(shard) if stream else shard for shard in chain(*results)]


def _note_gradient(findings: Findings, position: int, grad: Tensor | None) -> None:
    findings.reached = (findings.reached or set()) | (set() if grad is None else {position})


def _history_of(replay: Replay) -> Sequence[Any]:
    with replay.streams.fenced():
        run = CutRun(*replay.rerun(), {}, [])
    if torch.is_grad_enabled():  # the gradients must be made in this history, where they are linked
        replay.cut_runs[_torch.backward_id()] = run
        _torch.after_backward(lambda: run)
    return _edges_of(run.outputs)


def _edges_of(shards: Iterable[Tensor]) -> list[Any]:
    return [get_gradient_edge(shard) if shard.requires_grad else None for shard in shards]
