"""TorchDynamo, which is slow to import and so is loaded on first use."""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from fxdp._torch.names import declare, declare_attributes
from fxdp._torch.variables import existed_before, expression_of

declare(
    """
    torch._dynamo.config._make_closure_patcher
    torch._dynamo.eval_frame.TorchPatcher.patch
    torch._dynamo.eval_frame._debug_get_cache_entry_list
    torch._dynamo.eval_frame._stance.backend
    torch._dynamo.eval_frame._stance.skip_guard_eval_unsafe
    torch._dynamo.eval_frame._stance.stance
    torch._dynamo.eval_frame.set_code_exec_strategy
    torch._dynamo.exc.InternalTorchDynamoError
    torch._dynamo.maybe_mark_dynamic
    torch._dynamo.reset_code
    torch._dynamo.types.FrameAction.DEFAULT
    torch._dynamo.types.FrameExecStrategy
    torch._guards.TracingContext.get_traced_code
    torch.nn.modules.module._global_backward_hooks
    torch.nn.modules.module._global_backward_pre_hooks
    torch.nn.modules.module._global_forward_hooks
    torch.nn.modules.module._global_forward_pre_hooks
    """
)
declare("torch._C._dynamo.eval_frame._CacheEntry.guard_manager torch._dynamo.guards.GuardManagerWrapper.check")
declare_attributes("torch._dynamo.exc.BackendCompilerFailed", "inner_exception")
declare_attributes("torch._dynamo.side_effects.SideEffects", "id_to_variable is_modified keepalive")
declare_attributes("torch._subclasses.fake_tensor.FakeTensorMode", "shape_env")
declare_attributes("torch.fx.experimental.sym_node.SymNode", "expr hint pytype shape_env")
declare_attributes("torch.fx.experimental.symbolic_shapes.ShapeEnv()", "guards replace replacements")
declare("torch._subclasses.fake_tensor.log torch._C._ensureCUDADeviceGuardSet")

_FAKE_TENSOR_LOG = logging.getLogger("torch._subclasses.fake_tensor")
_PATCHING = threading.Lock()
_SAFE_STANCES = ("default", "eager_on_recompile", "fail_on_recompile")


_SETTINGS = {
    # By default Dynamo takes these for granted, and would miss an edit between calls.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "trace_numpy": False,  # it would draw NumPy's random numbers from torch's generator
    "optimize_ddp": False,
    "suppress_errors": False,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": False,  # one device repeats them in backward
    "allow_unspec_int_on_nn_module": True,  # a counter must not cost a trace per call
    "allow_rnn": True,
    "run_gc_after_compile": False,  # too early: what is still in use then would age, and outlive fxdp's collection
    "recompile_limit": 128,  # twice as many traces as a `Tracer` keeps
}
declare(" ".join(f"torch._dynamo.config.{name}" for name in _SETTINGS))


def pin_fake_cuda() -> None:
    """Set up fake CUDA on the main thread. Torch 2.11 lets the first tracing thread do so, and crashes once it ends."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and torch.__version__ < "2.14" and not torch.cuda.is_available():
        torch._C._ensureCUDADeviceGuardSet()  # type: ignore[attr-defined]


def dynamo_settings() -> Callable[[], Callable[[], None]]:
    """A function that applies fxdp's settings and returns their undoing. On torch 2.11 all threads share settings."""
    from torch._dynamo import config

    return config._make_closure_patcher(**_SETTINGS)


def ignore_grad_warning() -> None:
    """Dynamo reads each input's ``grad`` and hides the warning, which does not stop ``-W error`` from raising it."""
    warnings.filterwarnings("ignore", r"The \.grad attribute of a Tensor that is not a leaf", module=r"torch\._")


def compile_whole(function: Callable, backend: Callable) -> Callable:
    """``torch.compile`` without its patches to the process, one of which ends the checks in ``torch.distributions``."""
    from torch._dynamo.eval_frame import TorchPatcher

    with _PATCHING:
        patch = vars(TorchPatcher)["patch"]
        TorchPatcher.patch = staticmethod(lambda: None)  # type: ignore[assignment, method-assign]
        try:
            return torch.compile(function, backend=backend, fullgraph=True)
        finally:
            TorchPatcher.patch = patch  # type: ignore[method-assign]


def stance_is_safe() -> bool:
    """Whether ``torch.compiler.set_stance`` leaves graphs with the caller's backend, and keeps their guards."""
    stance = torch._dynamo.eval_frame._stance
    return stance.stance in _SAFE_STANCES and stance.backend is None and not stance.skip_guard_eval_unsafe


def global_module_hooks() -> tuple[tuple[int, ...], ...]:
    tables = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
    return tuple(tuple(getattr(torch.nn.modules.module, f"_global_{table}")) for table in tables)


@contextmanager
def dynamic_axes(axes: list[tuple[Tensor, int]]) -> Iterator[None]:
    """Have Dynamo trace these axes as symbols, and leave no mark for the user's own ``torch.compile``."""
    from torch._dynamo import maybe_mark_dynamic

    def marks(tensor: Tensor) -> list[str]:
        return [name for name in vars(tensor) if "_dynamo_" in name]

    saved = [(tensor, {name: vars(tensor).pop(name) for name in marks(tensor)}) for tensor, _ in axes]
    try:
        for tensor, axis in axes:
            maybe_mark_dynamic(tensor, axis)
        yield
    finally:
        for tensor, own in reversed(saved):
            for name in marks(tensor):
                delattr(tensor, name)
            vars(tensor).update(own)


def forget_compiled(code: Any) -> None:
    from torch._dynamo import reset_code

    reset_code(code)


def has_trace_for(code: Any, arguments: dict[str, Any]) -> bool:
    """Whether the guards of a trace of ``code`` hold for these arguments. Asking changes nothing."""
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list

    return any(entry.guard_manager.check(arguments) for entry in _debug_get_cache_entry_list(code))


def stop_skipping(code: Any) -> None:
    """Have Dynamo trace ``code`` again. Having skipped it once, as under a dispatch mode, 2.11 would for good."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    set_code_exec_strategy(code, FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT))


def fake_mode_of(graph: fx.Graph) -> Any:
    """The mode of a captured graph's example values, which is not the one that a backend is called under."""
    modes = (getattr(node.meta.get("example_value"), "fake_mode", None) for node in graph.nodes)
    return next((mode for mode in modes if mode is not None), None)


def source_name(placeholder: fx.Node) -> str:
    """The Python expression through which Dynamo reached a graph input."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return placeholder.name if source is None else expression_of(source)


def backend_error(error: Exception) -> BaseException | None:
    """What the backend raised, if that is why Dynamo raised ``error``."""
    return error.inner_exception if isinstance(error, torch._dynamo.exc.BackendCompilerFailed) else None


def is_internal_error(error: BaseException) -> bool:
    """Whether Dynamo itself has failed, as opposed to turning down some code."""
    return isinstance(error, torch._dynamo.exc.InternalTorchDynamoError)


def traced_code() -> list[Any]:
    """The code object of each function that was traced. Call it inside a backend."""
    from torch._guards import TracingContext

    return TracingContext.get_traced_code() or []


def current_output() -> Any:
    """All that Dynamo has recorded of this thread's trace."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def traced_objects() -> list[tuple[Any, int | None, list[str]]]:
    """Each existing object that the traced code used. Call it inside a backend.

    With it come the length that the trace leaves it with, if it is a sequence, and the attributes that the trace sets.
    """
    effects = current_output().side_effects
    found = []
    for value in effects.keepalive:
        variable = effects.id_to_variable.get(id(value))
        if variable is not None and existed_before(variable):
            items = vars(variable).get("items")
            stored = list(effects.store_attr_mutations.get(variable, ()))
            found.append((value, len(items) if isinstance(items, list) else None, stored))
    return found


def is_changed(*values: Any) -> bool:
    """Whether the traced code has changed any of these existing objects. Call it in a trace or a backend."""
    effects = current_output().side_effects
    tracked = effects.id_to_variable.keys() & map(id, values)
    return any(effects.is_modified(effects.id_to_variable[key]) for key in tracked)


def traced_side_effects() -> list[str]:
    """The existing objects and attributes that the traced code leaves changed. Call it inside a backend."""
    from torch._dynamo.variables import ConstantVariable, LazyVariableTracker, ListVariable

    effects = current_output().side_effects
    originals = {id(effects.id_to_variable.get(id(value))): value for value in effects.keepalive}
    absent = object()

    def stands_for(item: Any, value: Any) -> bool:
        if type(item) is LazyVariableTracker and not item.is_realized():
            return item.peek_value() is value
        item = item.realize()
        if isinstance(item, ConstantVariable):
            return type(item.value) is type(value) and item.value == value
        return value is not absent and originals.get(id(item), absent) is value

    changed = []
    for item in effects._get_modified_vars():
        if not existed_before(item):
            continue
        name, original = "" if item.source is None else expression_of(item.source), originals.get(id(item), absent)
        stores = effects.store_attr_mutations.get(item)
        if stores and hasattr(original, "__dict__") and not hasattr(type(original), "__contains__"):
            before = vars(type(original)) | vars(original)
            changed += [f"{name}.{key}" for key, new in stores.items() if not stands_for(new, before.get(key, absent))]
        elif not (
            type(item) is ListVariable
            and type(original) is list
            and len(item.items) == len(original)
            and all(map(stands_for, item.items, original))
        ):
            changed.append(name)
    return [name for name in changed if "fxdp_copy_" not in name]  # each call has its own


def conditions_with(fake_mode: Any, symbol: Any) -> list[Any]:
    """What a trace assumed about ``symbol``, alone or beside others, as sympy expressions."""
    if symbol is None:
        return []
    shapes = fake_mode.shape_env
    conditions = (shapes.replace(guard.expr) for guard in shapes.guards)
    return list(dict.fromkeys(condition for condition in conditions if symbol in condition.free_symbols))


def symbols_equal_to(fake_mode: Any, symbol: Any) -> int:
    """How many sizes and numbers among a trace's inputs it expresses by ``symbol``."""
    shapes = fake_mode.shape_env
    return 1 + sum(symbol in shapes.replace(other).free_symbols for other in shapes.replacements)


@contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """Silence the traceback that fake tensors log for each operator that fails in a trace."""
    logger, thread = _FAKE_TENSOR_LOG, threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.exc_info is None

    logger.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(is_from_elsewhere)
