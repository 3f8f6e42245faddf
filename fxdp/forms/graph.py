"""The graph form: trace the whole batch once, and run the split graph."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from fxdp import _torch
from fxdp.capture.inputs import fixed_batch_size, program_for
from fxdp.capture.tracer import Tracer
from fxdp.errors import CaptureError
from fxdp.forms.outcome import Outcome
from fxdp.options import Options
from fxdp.passes import PIPELINE, run_passes
from fxdp.passes.emit import emit_for, program_inputs
from fxdp.passes.program import Program
from fxdp.passes.replay_key import replay_key
from fxdp.reporting import Row
from fxdp.runtime.arguments import Call
from fxdp.runtime.graphs.cache import GraphCache
from fxdp.runtime.links import copy_into
from fxdp.runtime.redirect import Redirect
from fxdp.runtime.references import ReferenceGraph
from fxdp.runtime.shards import Sharded, Split
from fxdp.runtime.stage import Step


class CompiledOnly(Exception):
    """Ends a call that was made only to compile, before anything has run."""


@dataclass
class Request:
    """One call on its way through Dynamo, which passes on nothing but the graph's inputs.

    Attributes:
        sharded: For each stand-in among the inputs, by ``id``, the shards that it stands for.
        split: The split that those shards have.
        remote: For each blank among the inputs, by ``id``, the tensor on another device that it stands for.
        outcome: Set once a program has been chosen.
    """

    model: Any
    call: Call
    criterion: Any = None
    redirect: Redirect | None = None
    sharded: Mapping[int, Sharded] = field(default_factory=dict)
    split: Split | None = None
    remote: dict[int, Tensor] = field(default_factory=dict)
    compile_only: bool = False
    outcome: Outcome | None = None


class Executable:
    """A compiled program, called with the inputs of Dynamo's graph."""

    def __init__(self, program: Program, rows: list[Row], options: Options) -> None:
        self._program, self._rows, self._options = program, rows, options
        self._identity = object()
        positions = {node: position for position, node in enumerate(program.examples)}
        self._inputs = [positions[node] for node in program_inputs(program)]
        self._state = [positions[node] for node in program.state]
        self._batch_size = positions.get(program.analysis.symbols.get(program.batch), -1)  # type: ignore[arg-type]
        _, *placeholders, _ = emit_for(program, len(options.devices)).graph.find_nodes(op="placeholder")
        self._only_scattered = [all(user.target == "scatter" for user in node.users) for node in placeholders]
        key = replay_key(program)
        self._numbers = sorted(positions[node] for node in key.numbers)
        self._addresses = sorted(positions[node] for node in key.addresses)
        self._has_obstacle = key.obstacle is not None
        self._graphed_stages = key.stages if options.cuda_graphs else 0
        if options.cuda_graphs and key.obstacle and options.devices[0].type == "cuda":
            rows.append(Row("emit", *key.obstacle, "no CUDA graphs from its stage on"))
        self._spread, least = program.analysis.spread_share, program.analysis.least_rows
        self._split = functools.lru_cache(64)(lambda rows: Split.of(rows, options.devices, options.shares, least))
        program.examples = dict.fromkeys(program.examples)  # the traced batch must not stay alive
        del program.references

    def run(self, request: Request, graphs: GraphCache, args: Sequence[Any]) -> Any:
        split = request.split or self._split(args[self._batch_size])
        module = emit_for(self._program, len(split.devices))
        request.outcome = Outcome("graph", "captured as one graph", module, lambda: self._rows, self._spread)
        if request.compile_only:
            raise CompiledOnly
        step = self._step(split, graphs, args)
        with graphs.running(step):
            return module.forward(step, *self._inputs_of(request, args), [args[i] for i in self._state])

    def _step(self, split: Split, graphs: GraphCache, args: Sequence[Any]) -> Step:
        if not (self._graphed_stages or self._options.compile):
            return Step(split)
        numbers = [args[i].item() if isinstance(args[i], Tensor) else args[i] for i in self._numbers]
        addresses = [args[i].data_ptr() for i in self._addresses]
        key = self._identity, split.sizes, *numbers, *addresses
        return graphs.step(split, key, self._graphed_stages, is_complete=not self._has_obstacle)

    def _inputs_of(self, request: Request, args: Sequence[Any]) -> list[Any]:
        inputs: list[Any] = [request.sharded.get(id(args[i]), args[i]) for i in self._inputs]
        for position, value in enumerate(inputs):
            if id(value) in request.remote and self._only_scattered[position]:
                inputs[position] = request.remote[id(value)]
            elif id(value) in request.remote:
                copy_into(value, request.remote.pop(id(value)))
        return inputs


class GraphForm:
    """Compiles what Dynamo captures, and runs it. One call at a time."""

    def __init__(self, options: Options, graphs: GraphCache) -> None:
        self._options, self._graphs = options, graphs
        self._request: Request | None = None
        # Through a proxy, so that dropping the net frees its device memory at once.
        self._proxy = weakref.proxy(self)
        self.tracer = Tracer(functools.partial(type(self)._compile, self._proxy))

    def call(self, request: Request, keep_output: bool) -> Any:
        given, self._request = request.call, request
        request.call, blanks = given.with_blanks(self._options.devices[0])
        request.remote = {id(blank()): remote for blank, remote in blanks}
        try:
            return self.tracer(request.model, request.call, request.criterion, keep_output, request.redirect)
        finally:
            self._request, request.call = None, given
            for reference, remote in blanks:
                # Dynamo hands an input that the model stores or returns to the user, past the graph.
                if (blank := reference()) is not None and id(blank) in request.remote:
                    copy_into(blank, remote)

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable:
        request, options = self._request, self._options
        assert request is not None
        results: Any = module.graph.output_node().args[0]
        if any(result is None or (request.redirect and _torch.is_boxed_float(result)) for result in results):
            raise CaptureError("a float is returned or stored under a TorchFunctionMode, and Dynamo would lose it")
        references = ReferenceGraph(request.model, request.criterion)
        program = program_for(module, inputs, request.call, references, options.devices)
        if program.batch is None:
            raise fixed_batch_size(program, request.call.rows)
        program.sync_batchnorm = options.sync_batchnorm
        # Inductor has no kernels for virtual devices.
        program.inductor = options.compile and all(device.type != "vdev" for device in options.devices)
        executable = Executable(program, run_passes(program, PIPELINE), options)
        return functools.partial(GraphForm._run, self._proxy, executable)

    def _run(self, executable: Executable, *args: Any) -> Any:
        assert self._request is not None
        return executable.run(self._request, self._graphs, args)
