"""Choosing the form of a call of ``generate``.

A trace would unroll a decoding loop, so the loop always runs as plain Python: once on the first device, once with its
layers spread as islands, or once on each shard. All three give the tokens of one device.
"""

import dis
import inspect
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import nn

from fxdp.arguments.call import Call
from fxdp.forms.islands.registry import Registry
from fxdp.forms.replica.joining import AUTO
from fxdp.generation import arguments
from fxdp.generation.coupling import Couplings, unknown_code
from fxdp.generation.decoder import Decoder
from fxdp.generation.joining import GeneratedJoiner
from fxdp.model.method import follow
from fxdp.options import Options
from fxdp.reporting.outcome import Warnings
from fxdp.runtime.shards import Split

SHORT_STEPS = "its decoding steps have too little work to pay for launching them on each device"


class Forms(Protocol):
    """The ways to run a call. Each takes the reason that the report is to give."""

    def run_single(self, call: Call, reason: str, redirects: bool = True) -> Any: ...

    def run_islands(self, call: Call, reason: str) -> Any: ...

    def run_replicas(self, call: Call, reason: str) -> Any: ...


class GenerationPolicy:
    """All that is particular to ``generate`` in serving one method of a model. It leaves other methods as they are.

    Attributes:
        is_loop: Whether the method is a decoding loop, whose calls go to `run`.
    """

    def __init__(self, model: nn.Module, method: str, options: Options, decoder: Decoder, warnings: Warnings) -> None:
        self._model, self._method, self._options = model, method, options
        self._decoder, self._warnings = decoder, warnings
        self.is_loop = options.capture == "auto" and _is_decoding_loop(model, method)
        self._couplings = Couplings(options.devices[0])
        self._too_many_tokens = math.inf  # in a step that has not fitted on the first device

    @property
    def _config(self) -> Any:
        """The settings of transformers' ``generate``; ``None`` for any other method."""
        return arguments.generation_config(self._model, self._method)

    @property
    def in_dims(self) -> dict[str, Any]:
        """The user's ``in_dims``, and those that keep the settings of ``generate`` whole."""
        settings = {} if self._config is None else arguments.whole_arguments(self._config)
        return {**settings, **self._options.in_dims}

    def callback(self, call: Call) -> str | None:
        """The name of an argument that ``generate`` calls with the batch, unless ``in_dims`` says how to split it."""
        given = [] if self._config is None else arguments.callbacks_in(call)
        return next((name for name in given if name not in self._options.in_dims), None)

    def run(self, call: Call, forms: Forms, islands: Registry) -> Any:
        """Run a decoding loop, on each shard only if that changes no result."""
        reason = f"{self._method} is a loop, which a trace would have to unroll"
        if self._config is None or call.rows < 2:
            return forms.run_islands(call, reason)
        owner = follow(self._model, self._method.rpartition(".")[0])
        unknown = self.callback(call) or unknown_code(owner)

        def coupling() -> str | None:
            """Asked only when the call is to be spread, as the first answer takes a dry run."""
            return f"{unknown} has to run once" if unknown else self._couplings.find(owner, call)

        tokens = call.rows * arguments.sequences_per_row(call, self._config)
        if not islands.pays_to_decode(self._model, tokens) and (tokens < self._too_many_tokens or coupling()):
            replays = self._options.cuda_graphs and not unknown
            try:
                with self._decoder.replaying(owner) if replays else nullcontext():
                    return forms.run_single(call, SHORT_STEPS, redirects=bool(unknown))
            except torch.OutOfMemoryError:
                if coupling():
                    raise
                self._too_many_tokens = tokens
        if obstacle := coupling():
            return forms.run_islands(call, f"{reason}, and it cannot run on each shard: {obstacle}")
        return forms.run_replicas(call, reason)

    def for_replicas(self, call: Call) -> Call:
        """The call that is cut into shards for the replica form."""
        return call if self._config is None else arguments.without_compilation(call, self._config)

    def join(self, call: Call, split: Split, outputs: Sequence[Any]) -> Any:
        """Join the shards' outputs of transformers' ``generate``. For any others, return ``NotImplemented``."""
        if self._config is None or self._options.out_dims != AUTO or not GeneratedJoiner.knows(outputs[0]):
            return NotImplemented
        joiner = GeneratedJoiner(self._config, call, split, self._options.pad_value, self._warnings.once)
        return joiner.join_outputs(outputs)


def is_short_step(part: nn.Module, kwargs: dict[str, Any], islands: Registry) -> bool:
    """Whether this call of ``part`` is a decoding step with too little work to be spread."""
    tokens = arguments.decoded_tokens(kwargs)
    return tokens is not None and not islands.pays_to_decode(part, tokens)


def _is_decoding_loop(model: nn.Module, path: str) -> bool:
    """Whether the method is a ``generate`` with a loop, which a trace would unroll once for each token."""
    if path.rpartition(".")[2] != "generate":
        return False
    code = getattr(inspect.unwrap(follow(model, path)), "__code__", None)
    loops = code is not None and any("JUMP_BACKWARD" in step.opname for step in dis.get_instructions(code))
    return loops or arguments.generation_config(model, path) is not None
