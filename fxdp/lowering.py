"""`lower`: a model as one plain ``GraphModule``."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdp import _torch, tree
from fxdp.api import require_module
from fxdp.arguments.call import Call
from fxdp.arguments.roles import Roles
from fxdp.arguments.stand_in import stand_in
from fxdp.capture.failures import Uncaptured
from fxdp.capture.inputs import program_for
from fxdp.capture.observer import Needs
from fxdp.capture.scripts import is_script_module
from fxdp.capture.tracer import Tracer
from fxdp.devices.naming import CPU
from fxdp.devices.redirect import Redirect
from fxdp.errors import CaptureError
from fxdp.model.references import References
from fxdp.passes import LOWERING, run_passes
from fxdp.passes.codegen.emit_plain import BLANK_ROWS, blanks_for, emit_plain
from fxdp.passes.normalize.lower_attributes import side_effect
from fxdp.passes.program import Program
from fxdp.runtime.lowered import LoweredModule


def lower(model: nn.Module, /, *args: Any, **kwargs: Any) -> fx.GraphModule:
    """Trace ``model`` on example arguments into a module that even ``nn.DataParallel`` can run.

    The result shares the model's parameters and buffers. Hidden tensors are non-persistent buffers, bound methods
    are inlined, devices follow the input, and ``train()`` and ``eval()`` switch between two graphs. It takes any
    batch size, and raises for arguments that differ from the example in anything else. The model is not run.

    Dtypes and the mode of each part are fixed by the trace, and a call raises if they have changed. A branch on
    ``torch.is_grad_enabled()`` is not checked: it always goes as with gradients on.

    Raises:
        CaptureError: The model cannot be traced, or changes Python objects, which a graph would drop.
    """
    require_module(model, "lower")
    if path := next((name or "the model" for name, part in model.named_modules() if is_script_module(part)), None):
        raise CaptureError(f"fxdp.lower cannot lower {path}, which is TorchScript. Pass the module that it came from.")
    roles = Roles(model, 0, {}, None)
    call = roles.read(args, kwargs)
    if call.rows == 1:  # a trace of one row would hold for no other number
        doubled = tree.map_leaves(lambda x: torch.cat([x, x]) if _has_one_row(x) else x, (args, kwargs))
        with suppress(CaptureError):
            return _lower(model, roles.read(*doubled))
    return _lower(model, call)


def _has_one_row(value: Any) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (1,)


def _lower(model: nn.Module, call: Call) -> LoweredModule:
    root, graphs, modes = _skeleton(model, {}), {}, {}
    for training in (model.training, not model.training):
        with _in_mode(model, training), torch.enable_grad():
            graphs[training] = _trace(model, call, root)
            modes[training] = {path: part.training for path, part in model.named_modules()} | {"": training}
    return LoweredModule(root, graphs, modes, model.training).train(model.training)


def _skeleton(module: nn.Module, made: dict[int, nn.Module]) -> nn.Module:
    """Empty modules that hold the same tensors under the same names."""
    if id(module) not in made:
        bare = made[id(module)] = nn.Module()
        vars(bare).update({table: copy.copy(vars(module)[table]) for table in _torch.MODULE_TABLES})
        children = _torch.child_table(bare)
        for name, child in list(children.items()):
            if child is None:
                del children[name]
            else:
                children[name] = _skeleton(child, made)
    return made[id(module)]


@contextmanager
def _in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    before = {module: module.training for module in model.modules()}
    try:
        if training != model.training:
            model.train(training)
        yield
    finally:
        if model.training != before[model]:
            model.train(before[model])
        for module, flag in before.items():
            module.training = flag


def _own_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


@contextmanager
def _with_blank_rows(tensor: Tensor, axis: int) -> Iterator[None]:
    """Give ``tensor`` a blank batch size, since Dynamo reads a returned ``x.shape`` from it after the graph ran."""
    data, tensor.data = tensor.data, stand_in(tensor, axis, BLANK_ROWS, tensor.device)
    try:
        yield
    finally:
        tensor.data = data


def _trace(model: nn.Module, call: Call, root: nn.Module) -> fx.Graph:
    """Trace one mode into a plain graph.

    Dynamo is handed blanks for the graph's results, and the model's output shows where each one belongs.
    """
    home = next((tensor.device for tensor in [*model.parameters(), *tree.tensors(call.values)]), CPU)
    # Dynamo makes one input of a tensor that it meets twice, among the arguments or in the model.
    call = call.to(home).map(lambda slot: tree.map_leaves(_own_copy, slot.value))
    traced: list[tuple[Program, list[Any]]] = []
    stretched = ExitStack()

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable:
        if path := side_effect():
            raise CaptureError(f"forward changes {path}, and a graph would drop that")
        program = program_for(module, inputs, call, References(model), (home,))
        blanks = blanks_for(module.graph)
        run_passes(program, LOWERING)
        traced.append((program, blanks))

        def run(*_: Any) -> list[Any]:
            for tensor, axis in call.axes:
                stretched.enter_context(_with_blank_rows(tensor, axis))
            return blanks

        return run

    try:
        try:
            output = Tracer(backend, Needs())(model, call, None, False, None)
        except Uncaptured as error:
            if not error.mixes_devices:
                raise
            output = Tracer(backend, Needs())(model, call, None, False, Redirect(home, moved_from_cpu=True))
    except Uncaptured as error:
        mode = "training" if model.training else "eval"
        raise CaptureError(
            f"fxdp cannot lower the model in {mode} mode: {error}. {error.fix}, or use fxdp.parallelize, which "
            "keeps side effects and has a form for models that cannot be captured."
        ) from error
    finally:
        stretched.close()
    if not traced:
        raise CaptureError("fxdp cannot lower a model that runs no tensor operation. Use it as it is.")
    return emit_plain(*traced[0], call, output, root)
