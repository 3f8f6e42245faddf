"""The graph form: trace the whole batch once, and run the split graph."""

import copy
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxdp import _torch
from fxdp.arguments.call import Call
from fxdp.capture.inputs import program_for
from fxdp.capture.observer import FixedBatchSize, Needs, current_observer
from fxdp.capture.tracer import Tracer
from fxdp.costs import cost_model
from fxdp.devices.links import copy_into
from fxdp.devices.preloading import stop_preloading
from fxdp.devices.redirect import Redirect
from fxdp.errors import CaptureError
from fxdp.forms.graph.architecture import kind_of_net
from fxdp.forms.graph.recomputation import is_checkpointed
from fxdp.model.references import References
from fxdp.options import Options
from fxdp.passes import AS_REPLICAS, run_passes
from fxdp.passes.analysis.effects import find_effects
from fxdp.passes.analysis.work import Work, Workload
from fxdp.passes.codegen.emit import emit_for, program_inputs
from fxdp.passes.codegen.regions import Regions, find_regions
from fxdp.passes.codegen.replay_key import ReplayKey, plans_for_each_shape, replay_key
from fxdp.passes.program import Program
from fxdp.reporting import Row
from fxdp.reporting.outcome import Outcome
from fxdp.runtime.conditions import Conditions
from fxdp.runtime.copies.record import CopyRecord, current_run, run_recording_copies
from fxdp.runtime.cuda_graphs.cache import CudaGraphCache
from fxdp.runtime.cuda_graphs.recording import GraphPlan
from fxdp.runtime.cuda_graphs.replay import ReplayStep
from fxdp.runtime.cuda_graphs.spanning_trial import expect_regions
from fxdp.runtime.launch.rollback import Snapshot
from fxdp.runtime.launch.step import Step
from fxdp.runtime.lazy import tensor as lazy
from fxdp.runtime.lazy.memory import Spreader
from fxdp.runtime.shards import Sharded, Split
from fxdp.runtime.weights.store import WeightStore

_TOO_FEW_ROWS = "the batch has too few rows to give each shard's BatchNorm two"
_NOTHING_PER_SAMPLE = "no operation treats the samples apart"


class CompiledOnly(Exception):
    """Ends a call that was made only to compile, before anything has run."""


class Declined(Exception):
    """A request's own check has turned the program down, before anything has run."""


class OperatorFailed(Exception):
    """The program has raised its ``__cause__``, and all that it did has been undone."""


@dataclass
class Request:
    """One call on its way through Dynamo, which passes on nothing but the graph's inputs.

    Attributes:
        graphs: Where its CUDA graphs are kept; ``None`` to do without.
        weights: Where the replicas' weights are kept; ``None`` for fresh copies.
        sharded: For each stand-in among the inputs, by ``id``, the shards that it stands for.
        split: The split that those shards have.
        remote: For each blank among the inputs, by ``id``, the tensor on another device that it stands for.
        spreader: Serves the functions of its lazy results; ``None`` to have plain ones.
        is_island: The arguments come from the user's own code, and stay where they are.
        stores_arguments: It only reads its arguments, so the store may keep the copies of weights among them.
        is_pure: Its ``check`` lets no program run that writes to anything, and it has no ``graphs``.
        site: Tells it from the like layers that share its planner.
        judge: Sees the program's spread and workload, and raises to have another axis or islands tried.
        check: Sees the program and its work before it runs, and may raise `Declined`.
        outcome: Set once a program has been chosen, as is ``work``, which counts its multiply-adds.
    """

    model: Any
    call: Call
    graphs: CudaGraphCache | None = None
    weights: WeightStore | None = None
    criterion: Any = None
    redirect: Redirect | None = None
    sharded: Mapping[int, Sharded] = field(default_factory=dict)
    split: Split | None = None
    remote: dict[int, Tensor] = field(default_factory=dict)
    spreader: Spreader | None = None
    compile_only: bool = False
    is_island: bool = False
    stores_arguments: bool = False
    is_pure: bool = False
    site: Hashable = None
    judge: Callable[[float, Workload], None] | None = None
    check: Callable[["Executable", Work], None] | None = None
    outcome: Outcome | None = None
    work: Callable[[], Work] = Work


class Executable:
    """A compiled program, called with the inputs of Dynamo's graph."""

    def __init__(self, program: Program, rows: list[Row], options: Options) -> None:
        self._program, self._rows, self._options = program, rows, options
        positions = {node: position for position, node in enumerate(program.examples)}
        self._inputs = [positions[node] for node in program_inputs(program)]
        self._state = [positions[node] for node in program.state]
        self._symbols = {symbol: positions[node] for symbol, node in program.analysis.symbols.items()}
        self._batch_size = self._symbols.get(program.batch, -1)
        _, *placeholders, _ = self._emitted(len(options.devices)).graph.find_nodes(op="placeholder")
        self._only_scattered = [all(user.target == "scatter" for user in node.users) for node in placeholders]
        keys = self._plan_cuda_graphs(program, rows)
        self._numbers = sorted({positions[node] for key in keys for node in key.numbers})
        self._addresses = sorted({positions[node] for key in keys for node in key.addresses})
        self.has_parallel_work = bool(program.schedule.stages) or any(
            map(program.analysis.is_collective, program.graph.nodes)
        )
        self._spread, least = program.analysis.spread_share, program.analysis.least_rows
        self._least_rows, self._has_run = least, False
        self._split = functools.lru_cache(64)(lambda rows: Split.of(rows, options.devices, options.shares, least))
        workload = self.workload = Workload(program.analysis)
        self._is_cheap = not program.analysis.multiply_adds
        self._work = functools.lru_cache(256)(lambda sizes: workload.at(dict(sizes)))
        self.effects = find_effects(program)
        self._written = [positions[node] for node in self.effects.written]
        lazy_inputs = [node for node, value in program.examples.items() if type(value) is lazy.LazyTensor]
        axes = {node: argument.axis for node, argument in program.arguments.items() if node not in self.effects.written}
        self._lazy_batches = [(positions[node], axis) for node in lazy_inputs if (axis := axes.get(node)) is not None]
        self._lazy_state = [positions[n] for n in lazy_inputs if n in program.state or n in self.effects.written]
        program.examples = dict.fromkeys(program.examples)  # the traced batch must not stay alive

    def _plan_cuda_graphs(self, program: Program, rows: list[Row]) -> list[ReplayKey]:
        """Find what CUDA graphs can hold, and add the rows for that. Returns what they would bake in."""
        options = self._options
        key = replay_key(program)
        self._regions = self._shorter_regions = Regions()
        if options.cuda_graphs:
            self._regions = self._shorter_regions = find_regions(program)
        if self._regions.intermediates:
            self._shorter_regions = find_regions(program, ends_at_results=True)
        regions = self._regions.numbers
        self._has_obstacle = key.obstacle is not None
        warms_up_each_shape = plans_for_each_shape(program)
        self._plan = GraphPlan(key.stages if options.cuda_graphs else 0, bool(regions), warms_up_each_shape)
        if options.cuda_graphs and options.devices[0].type == "cuda":
            if regions:
                found = f"{sum(stage in regions for stage in program.schedule.stages)} stages"
                done = f"launched as {len(set(regions.values()))} CUDA graph(s) across the devices"
                rows.append(Row("emit", "model", found, done))
            elif key.obstacle:
                rows.append(Row("emit", *key.obstacle, "no CUDA graphs from its stage on"))
        return [key, self._regions.key, self._shorter_regions.key]

    def run(self, request: Request, args: Sequence[Any]) -> Any:
        if request.judge:
            request.judge(self._spread, self.workload)
        split = self._split_for(request, args, Conditions.now(self._options.devices))
        is_spread = self.has_parallel_work and len(split.devices) > 1
        sizes = self._sizes(args)
        request.work = lambda: self._work(sizes) if is_spread else self._work(sizes)._replace(spread=0, grouped=0)
        if request.check:
            request.check(self, request.work())
        module = self._emitted(len(split.devices))
        request.outcome = self._outcome(request, module, split)
        if request.compile_only:
            raise CompiledOnly
        if not self._has_run:
            self._prepare_first_run(request, split)
        for position in self._lazy_state:
            lazy.gathered(args[position])
        inputs, state = self._inputs_of(request, args), [args[i] for i in self._state]
        snapshot = self._snapshot(args)
        is_handled = self._program.has_handlers or self._program.has_side_effects
        if request.check and is_handled and snapshot and not snapshot.is_complete:
            raise Declined("it overwrites an argument, so it could not be undone if an operation raised")
        if (island := current_run.get()) is not None:
            for written in (args[position] for position in self._written if args[position].is_leaf):
                island.record.touch(written)
        step = self._step(split, request, args)
        if isinstance(step, ReplayStep) and step.has_regions:
            module = self._with_regions(request, step)
        try:
            with request.graphs.running(step) if request.graphs else nullcontext():
                run = functools.partial(module.forward, step, *inputs, state)
                return run_recording_copies(run, [*inputs, *state], self._new_record(split), split.conditions)
        except Exception as error:
            if snapshot is None or not snapshot.is_complete or isinstance(error, (Warning, _torch.StopRecomputation)):
                raise
            snapshot.restore()
            if isinstance(error, torch.OutOfMemoryError):  # of which one device would have even less
                raise
            raise OperatorFailed(f"an operation raised {type(error).__name__} in the graph") from error
        finally:
            split.origins.clear()  # what an error leaves there is in a cycle through autograd, which is never collected

    def _prepare_first_run(self, request: Request, split: Split) -> None:
        self._has_run = True
        stop_preloading()
        # A pipeline may have no memory to spare for a second process while it runs.
        if self._plan.has_regions and request.graphs and len(split.devices) > 1 and not self._program.is_pipeline:
            expect_regions(self._options.devices)

    def _new_record(self, split: Split) -> CopyRecord:
        program = self._program
        devices = program.devices if program.is_pipeline else (split.home, *split.devices)
        return CopyRecord(devices, program.costs, is_opened=False, is_pipeline=program.is_pipeline)

    def _emitted(self, count: int) -> fx.GraphModule:
        return emit_for(self._program, count)

    def _with_regions(self, request: Request, step: Step) -> fx.GraphModule:
        return emit_for(self._program, len(step.split.devices), self._regions)

    def _sizes(self, args: Sequence[Any]) -> tuple:
        return tuple((symbol, args[position]) for symbol, position in self._symbols.items())

    def _outcome(self, request: Request, module: fx.GraphModule, split: Split) -> Outcome:
        outcome = Outcome("graph", "captured as one graph", module, lambda: self._rows, self._spread)
        outcome = replace(outcome, uncounted=self.workload.uncounted)
        is_spread = self.has_parallel_work and len(split.devices) > 1
        if is_spread or len(self._options.devices) < 2 or request.sharded:
            return outcome
        reason = _TOO_FEW_ROWS if self.has_parallel_work else _NOTHING_PER_SAMPLE
        return replace(outcome, form="single", reason=reason, spread=0.0)

    def _split_for(self, request: Request, args: Sequence[Any], conditions: Conditions) -> Split:
        """The split of this call, with what the call may use."""
        split = request.split or self._split(args[self._batch_size])
        if request.is_island and not conditions.has_saving_hooks:  # a checkpoint's second run may find no shards
            split = self._split_of_lazy_argument(split, args, request.is_pure)
        spreader = request.spreader if conditions.allows_lazy_tensors and not request.split else None
        store = request.weights if request.stores_arguments and conditions.allows_stored_weights else None
        return replace(
            split, conditions=conditions, spreader=spreader, store=store, is_pure=request.is_pure, origins={}
        )

    def _split_of_lazy_argument(self, split: Split, args: Sequence[Any], is_pure: bool) -> Split:
        """The split that a lazy argument has already, if any. Its rows may have been merged, cut or selected."""
        for position, axis in self._lazy_batches:
            if lazy.split_axis(value := args[position]) == axis:
                devices, lengths = zip(*lazy.placement_of(value, axis), strict=True)
                sizes = tuple(length // (value.shape[axis] // split.rows) for length in lengths)
                if sum(sizes) != split.rows or min(sizes) < self._least_rows:
                    continue
                if is_pure and self._runs_anywhere and set(devices) <= set(self._options.devices):
                    return Split(devices, sizes, follows=split.home)
                if devices == self._options.devices[: len(sizes)]:
                    # Fewer devices than usual are worth it only for cheap work.
                    return Split(devices, sizes) if len(sizes) == len(split.sizes) or self._is_cheap else split
        return split

    @functools.cached_property
    def _runs_anywhere(self) -> bool:
        """Whether it is cheap, and any replica's code could run on any device, with no weights and no exchange."""
        program = self._program
        has_exchange = any(map(program.analysis.is_collective, program.graph.nodes))
        is_pinned = any(len({body.code for body in bodies}) > 1 for bodies in program.bodies)
        return self._is_cheap and not (program.state or has_exchange or is_pinned)

    def _snapshot(self, args: Sequence[Any]) -> Snapshot | None:
        """What it takes to make the call again as plain Python, where an error must stop it at the right line."""
        if not self.effects.needs_rollback:
            return None
        return Snapshot([args[i] for i in self._written], self._options.devices[0] if self.effects.draws else None)

    def _step(self, split: Split, request: Request, args: Sequence[Any]) -> Step:
        if self._plan.is_watched:
            self._regions = self._shorter_regions
            self._plan = GraphPlan(self._plan.stages, bool(self._regions.numbers), self._plan.warms_up_each_shape)
        if request.graphs is None or not (self._plan.stages or self._plan.has_regions or self._options.compile):
            return Step(split, request.weights)
        lends = not (self._has_obstacle or request.is_island)
        return request.graphs.step(split, self._plan, self._key(split, args), lends)

    def _key(self, split: Split, args: Sequence[Any]) -> tuple:
        """All that a CUDA graph of this call bakes in."""
        numbers = [args[i].item() if isinstance(args[i], Tensor) else args[i] for i in self._numbers]
        return split.sizes, *numbers, *(args[i].data_ptr() for i in self._addresses)

    def _inputs_of(self, request: Request, args: Sequence[Any]) -> list[Any]:
        inputs: list[Any] = [request.sharded.get(id(args[i]), args[i]) for i in self._inputs]
        for position, value in enumerate(inputs):
            if id(value) in request.remote and self._only_scattered[position]:
                inputs[position] = request.remote[id(value)]
            elif id(value) in request.remote:
                copy_into(value.data, request.remote.pop(id(value)))  # which does not count as the code's write
        return inputs


def refuse_effects(program: Executable, *_: Any) -> None:
    """Decline a program with side effects under a checkpoint.

    A checkpoint repeats a block's effects up to its last saved tensor, and a graph cannot.
    """
    if program.effects.are_late and is_checkpointed():
        raise Declined("it has side effects, and a checkpoint runs it again in part")


class Compiled(NamedTuple):
    """What the passes have made of a trace. It holds nothing of the model, so that the nets of like models share it."""

    program: Program
    rows: list[Row]


class GraphForm:
    """Compiles what Dynamo captures, and runs it. One call at a time."""

    needs_symbolic_batch = True

    def __init__(self, options: Options) -> None:
        self._options = options
        self._request: Request | None = None
        # Through a proxy, so that dropping the net frees its device memory at once.
        self._proxy = weakref.proxy(self)
        needs = Needs(self.needs_symbolic_batch, operation=options.capture != "graph")
        backend = functools.partial(type(self)._compile, self._proxy)
        self.tracer = Tracer(backend, needs, functools.partial(type(self)._bind, self._proxy))

    def call(self, request: Request, keep_output: bool) -> Any:
        self._begin(request)
        try:
            return self.tracer(request.model, request.call, request.criterion, keep_output, request.redirect)
        finally:
            self._request = None

    def _begin(self, request: Request) -> None:
        self._request = request
        if self.tracer.kind is None:
            self.tracer.kind = type(self), request.spreader is None, kind_of_net(request.model, self._options)

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        request, options = self._request, self._options
        assert request is not None
        results: Any = module.graph.output_node().args[0]
        if any(result is None or (request.redirect and _torch.is_boxed_float(result)) for result in results):
            raise CaptureError("a float is returned or stored under a TorchFunctionMode, and Dynamo would lose it")
        references = References(request.model, request.criterion)
        program = program_for(module, inputs, request.call, references, options.devices)
        if program.batch is None:
            raise FixedBatchSize(request.call.rows, None)
        program.sync_batchnorm = options.sync_batchnorm
        # A lazy tensor cannot take on the class of an input that carries metadata.
        program.lazy_results = request.spreader is not None and not current_observer.get().subclasses.inputs
        program.inductor = options.compile and all(cost_model(device).has_inductor for device in options.devices)
        program.is_placed = options.layout == "placed"
        return Compiled(program, self._run_passes(program))

    def _run_passes(self, program: Program) -> list[Row]:
        return run_passes(program, AS_REPLICAS)

    def _bind(self, compiled: Compiled, inputs: Sequence[Any]) -> Callable:
        """Make this net's own executable, so that nothing which its calls change is shared."""
        shared = compiled.program
        vars(shared).pop("references", None)
        program = copy.copy(shared)
        program.examples = dict(zip(shared.examples, inputs, strict=True))
        shared.examples, shared.emitted = dict.fromkeys(shared.examples), {}
        return functools.partial(self.__class__._run, self._proxy, self._executable(program, list(compiled.rows)))

    def _executable(self, program: Program, rows: list[Row]) -> Executable:
        return Executable(program, rows, self._options)

    def redirect(self) -> Redirect:
        """The mode under which code is traced that does not keep its operands on one device."""
        return Redirect(self._options.devices[0], self._options.moved_from_cpu)

    def _run(self, executable: Executable, *args: Any) -> Any:
        assert self._request is not None
        return executable.run(self._request, args)
