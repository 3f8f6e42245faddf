"""The graph form with ``nn.DataParallel``'s meaning: trace the first shard, and run that graph on every shard."""

import dis
import functools
from collections.abc import Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdp import _torch, tree
from fxdp.arguments.call import Call, Slot
from fxdp.capture.blind_spots import users_code
from fxdp.capture.inputs import program_for
from fxdp.devices.links import send
from fxdp.devices.naming import require_on
from fxdp.errors import CaptureError
from fxdp.forms.graph.executable import Compiled, Executable, GraphForm, Request
from fxdp.model import objects
from fxdp.model.references import References
from fxdp.options import Options
from fxdp.passes import PER_SHARD, run_passes
from fxdp.passes.normalize.lower_attributes import side_effect
from fxdp.passes.program import Program
from fxdp.reporting import Row
from fxdp.runtime.shards import Sharded, Split, has_axis

_DEVICE_QUESTIONS = {"get_device", "current_device", "current_device_index"}


class GraphDoesNotFit(CaptureError):
    """The graph cannot serve this call. Nothing has run."""


class ShardExecutable(Executable):
    """The program of one trace, which runs the same graph on every shard.

    Attributes:
        blanks: What Dynamo is handed for the graph's results. The model's output then shows where each one belongs.
    """

    def __init__(self, program: Program, rows: list[Row], options: Options, tied: int) -> None:
        fake_mode = _torch.fake_mode_of(program.graph)
        self.blanks = [torch.empty(0) for _ in program.graph.output_node().args[0]]  # type: ignore[union-attr, arg-type]
        super().__init__(program, rows, options)
        self._batch, conditions = program.batch, _torch.conditions_with(fake_mode, program.batch)
        # The batch size may have been found equal to some other size, which another shard's would not be.
        self._is_general = program.batch is not None and _torch.symbols_equal_to(fake_mode, program.batch) <= tied
        self._holds = functools.lru_cache(64)(functools.partial(_all_hold, conditions))

    def holds_for(self, rows: int, args: Sequence[Any]) -> bool:
        """Whether the trace is also true of a shard with this many rows. Dynamo has checked the first shard."""
        values = {symbol: args[position] for symbol, position in self._symbols.items()} | {self._batch: rows}
        return self._is_general and rows > 1 and self._holds(tuple(values.items()))


def _all_hold(conditions: Sequence[Any], values: tuple) -> bool:
    return all(condition.subs(values) == True for condition in conditions)  # noqa: E712 - it may stay symbolic


class ShardForm(GraphForm):
    """Traces the first shard, and runs the graph on all. A trace must have no Python side effects."""

    needs_symbolic_batch = False
    _chosen: tuple[ShardExecutable, Sequence[Any]] | None = None

    def call(self, request: Request, keep_output: bool) -> list[Any]:
        """Run the call, and return each replica's output."""
        assert request.split is not None
        self._begin(request)
        try:
            output = self.tracer(request.model, request.call, None, False, request.redirect)
        finally:
            chosen, self._request, self._chosen = self._chosen, None, None
        shards = {key: value.parts for key, value in request.sharded.items()}
        if chosen is not None:  # else Dynamo has found every operator unused
            executable, args = chosen
            _require_fit(executable, args, request.split.sizes, output)
            with _torch.without_torch_function():
                results = executable.run(request, args)
            shards |= zip(map(id, executable.blanks), results, strict=True)

        def part(index: int, device: torch.device, leaf: Any) -> Any:
            if id(leaf) in shards:
                return shards[id(leaf)][index]
            return send(leaf, device) if isinstance(leaf, Tensor) and not leaf.is_cpu else leaf

        return [tree.map_leaves(functools.partial(part, *place), output) for place in enumerate(request.split.devices)]

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        request, options = self._request, self._options
        assert request is not None
        require_on(options.devices[0], request.model)
        if changed := side_effect():
            raise CaptureError(f"forward changes {changed}, which each replica does for itself")
        if not all(isinstance(result, fx.Node) for result in module.graph.output_node().args[0]):  # type: ignore[union-attr]
            raise CaptureError("forward returns a number")
        references = References(request.model)
        if len(set(options.devices)) > 1 and (
            references.is_keyed_by_device() or any(map(_asks_for_device, users_code()))
        ):
            raise CaptureError("forward may tell the replicas apart by their devices, and a trace knows only the first")
        program = program_for(module, inputs, request.call, references, options.devices)
        program.per_shard = True
        return Compiled(program, run_passes(program, PER_SHARD))

    def _executable(self, program: Program, rows: list[Row]) -> Executable:
        assert self._request is not None
        return ShardExecutable(program, rows, self._options, len(self._request.call.axes))

    def _run(self, executable: Any, *args: Any) -> list[Tensor]:
        """Only note the choice. The program runs once the model's output has shown that it fits every shard."""
        self._chosen = executable, args
        return executable.blanks


def first_shards_request(model: nn.Module, shards: Sequence[Call], split: Split, dim: int) -> Request:
    """The first shard's call, in which each tensor stands for all replicas' tensors."""
    if len({tuple(slot.path for slot in shard.slots) for shard in shards}) > 1 or not all(split.sizes):
        raise GraphDoesNotFit("the replicas' arguments are empty, or differ in structure")
    slots, sharded = [], dict[int, Sharded]()
    for alike in zip(*(shard.slots for shard in shards), strict=True):
        path, value, _ = alike[0]
        values = [slot.value for slot in alike]
        if isinstance(value, Tensor) and id(value) not in sharded:
            slots.append(Slot(path, value, _batch_axis(values, split, dim, path)))
            sharded[id(value)] = Sharded(values, split, 0)
        elif _is_common(values, sharded):
            slots.append(alike[0])
        else:
            raise GraphDoesNotFit(f"{tree.describe(path)} is not the same for all replicas")
    call = replace(shards[0], slots=slots)
    return Request(model, call, sharded=sharded, split=split)


def _is_common(values: Sequence[Any], sharded: dict[int, Sharded]) -> bool:
    first = values[0]
    if isinstance(first, Tensor):  # passed twice
        return all(value is part for value, part in zip(values, sharded[id(first)].parts, strict=True))
    is_atom = isinstance(first, objects.ATOMS)
    return all(value is first or (is_atom and type(value) is type(first) and value == first) for value in values)


def _batch_axis(parts: Sequence[Any], split: Split, dim: int, path: tree.Path) -> int | None:
    """The axis on which ``parts`` hold the shards' rows; ``None`` for tensors of one shape without a batch."""
    first = parts[0]
    axis = dim % first.dim() if has_axis(first, dim) else None
    kinds = [(Tensor, device, first.dtype, first.requires_grad, torch.strided) for device in split.devices]
    if all(isinstance(part, Tensor) for part in parts) and kinds == [
        (type(part), part.device, part.dtype, part.requires_grad, part.layout) for part in parts
    ]:
        shapes = [part.shape for part in parts]
        if axis is not None and shapes == [(*first.shape[:axis], n, *first.shape[axis + 1 :]) for n in split.sizes]:
            return axis
        if len(set(shapes)) == 1:
            return None
    raise GraphDoesNotFit(f"{tree.describe(path)} is not a plain tensor of the same kind on each replica's device")


def _asks_for_device(code: CodeType) -> bool:
    """Whether ``code`` asks which device it is on. Dynamo makes the answer a constant, so only names tell."""
    if not _DEVICE_QUESTIONS.isdisjoint(code.co_names):
        return True
    # ``list.index`` is called, and a device's is not. From Python 3.12 on, one instruction loads both kinds.
    loads = (load for load in dis.get_instructions(code) if (load.opname, load.argval) == ("LOAD_ATTR", "index"))
    return "device" in code.co_names and any(load.argrepr == "index" for load in loads)


def _require_fit(executable: ShardExecutable, args: Sequence[Any], sizes: Sequence[int], output: Any) -> None:
    leaves = [leaf for _, leaf in tree.leaves(output)]
    if not set(map(id, executable.blanks)) <= set(map(id, leaves)):
        raise GraphDoesNotFit("the output hides a tensor in an object that cannot be copied")
    for rows in set(sizes) - {sizes[0]}:
        # Dynamo reads a returned size from the first shard, past the graph.
        if not executable.holds_for(rows, args) or any(type(leaf) in (int, float, torch.Size) for leaf in leaves):
            raise GraphDoesNotFit(f"the trace of a shard of {sizes[0]} rows does not hold for one of {rows}")
