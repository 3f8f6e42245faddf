"""Replaying the decoding steps of transformers' ``generate`` as a CUDA graph on the first device.

A short step is bound by its launches, so splitting it would only multiply them. Each call of ``generate`` captures
anew, as nothing guards the model's Python between two calls.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fxdp import _torch
from fxdp.concurrency.locks import ONE_GRAPH_AT_A_TIME
from fxdp.costs import cost_model
from fxdp.forms.islands.interception import Replacing
from fxdp.generation.step import StepGraph, can_be_static
from fxdp.runtime.conditions import Conditions
from fxdp.runtime.cuda_graphs.replica_stream import ReplicaStream
from fxdp.runtime.cuda_graphs.segment import capturable

_MOST_FAILURES = 3  # in a row
_ALLOWS_STATIC_CACHE = "_can_compile_fullgraph"  # transformers sets it for each architecture


class Decoder:
    """One net's stream and memory pool for decoding steps.

    Args:
        most_bytes: The cap on the memory of a step's CUDA graph, if any.
    """

    def __init__(self, device: torch.device, most_bytes: int | None) -> None:
        self._device, self._most_bytes, self.costs = device, most_bytes, cost_model(device)
        self._stream: ReplicaStream | None = None
        self._warmed_up: set[tuple] = set()
        self._failures = self._past_replays = 0

    @property
    def replays(self) -> int:
        return self._past_replays + (self._stream.replays if self._stream else 0)

    @contextmanager
    def replaying(self, owner: nn.Module) -> Iterator[None]:
        """Serve the steps of ``owner.generate``, which must run none of the user's own code."""
        model = next((part for part in owner.modules() if hasattr(type(part), _ALLOWS_STATIC_CACHE)), None)
        may_replay = Conditions.now([self._device]).allows_cuda_graphs and ReplicaStream.supports(self._device)
        if model is None or not may_replay or not _is_fit(model):
            yield
            return
        torch.autocast_increment_nesting()  # a CUDA graph reads autocast's copies of the weights, so they must stay
        try:
            with Replacing(model, loop := _Loop(self, model)):
                yield
            loop.finish()
        finally:
            if not torch.autocast_decrement_nesting():
                torch.clear_autocast_cache()

    def capture(self, model: nn.Module, kwargs: dict[str, Any], output: Any) -> StepGraph | None:
        """A CUDA graph of the step that has just given ``output``, if one can be made that gives the same."""
        if self._failures >= _MOST_FAILURES:
            return None
        with ONE_GRAPH_AT_A_TIME.current:
            try:
                with capturable():
                    stream = self._stream = self._stream or ReplicaStream(self._device)
                graph = StepGraph(model, kwargs, stream)
                graph.capture(warms_up=graph.shape not in self._warmed_up)
                self._warmed_up.add(graph.shape)
                fits = self._most_bytes is None or graph.nbytes + stream.pool_bytes() <= self._most_bytes
                if fits and graph.repeats(output):
                    self._failures = 0
                    return graph
            except Exception:  # nothing of the user's has changed, and the loop goes on without it
                torch.clear_autocast_cache()  # a copy that was made in the capture has no values
        self._past_replays, self._stream, self._warmed_up = self.replays, None, set()
        self._failures += 1
        return None


def _is_fit(model: nn.Module) -> bool:
    """Whether it draws nothing, and masks a static cache's empty places. Other kinds of attention may take no mask."""
    parts = list(model.modules())
    kinds = {getattr(vars(part).get("config"), "_attn_implementation", None) for part in parts}
    is_masked = getattr(model, _ALLOWS_STATIC_CACHE) and kinds <= {"sdpa", "eager", None}
    return is_masked and not any(part.training for part in parts)


class _Loop:
    """Takes the model's place during one call of ``generate``."""

    def __init__(self, decoder: Decoder, model: nn.Module) -> None:
        self._decoder, self._model = decoder, model
        self._graph: StepGraph | None = None
        self._steps, self._has_given_up = 0, False

    def finish(self) -> None:
        if self._graph:
            self._graph.let_go()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._graph and not args and self._graph.serves(kwargs):
            return self._graph.replay(kwargs)
        if self._graph:
            self._has_given_up, self._graph = not self._graph.is_full, None
        costs, may_capture = self._decoder.costs, not (args or self._has_given_up or torch.is_grad_enabled())
        is_step = may_capture and can_be_static(kwargs, costs.static_cache_layer_bytes)
        self._steps += is_step
        output = _torch.call_without_dispatch(self._model, *args, **kwargs)
        if is_step and self._steps >= costs.plain_decoding_steps:
            self._graph = self._decoder.capture(self._model, kwargs, output)
            self._has_given_up = self._graph is None
        return output
