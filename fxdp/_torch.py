"""The private parts of torch that the compiler and the runtime lean on."""

import logging
import math
import operator
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._utils import _flatten_dense_tensors as flatten_tensors
from torch._utils import _unflatten_dense_tensors as unflatten_tensors
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = [
    "BatchNorm",
    "HigherOrderOperator",
    "OpOverload",
    "TorchDispatchMode",
    "core_aten_decompositions",
    "enable_python_dispatcher",
    "flatten_tensors",
    "unflatten_tensors",
]

copy_all = torch._foreach_copy_
without_torch_function = torch._C.DisableTorchFunction
without_autocast = torch._C._DisableAutocast
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
pack_padded_sequence = torch._pack_padded_sequence
check = torch._check
next_node_number = torch._C._autograd._get_sequence_nr  # counts this thread's autograd nodes
is_profiling = torch._C._autograd._profiler_enabled
HAS_NCCL = hasattr(torch._C, "_nccl_reduce")

SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
ENTER_INFERENCE_MODE = torch.autograd.grad_mode._enter_inference_mode
EXIT_INFERENCE_MODE = torch.autograd.grad_mode._exit_inference_mode
RUNTIME_ASSERTION = torch.ops.aten._assert_scalar.default
ASSERTIONS = (torch._check, torch._assert, RUNTIME_ASSERTION)
USAGE_LOG = torch._C._log_api_usage_once


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def versions(tensors: list[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def without_ownership(tensor: Tensor) -> Tensor:
    """An alias that does not keep the memory of ``tensor`` allocated."""
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def apply_directly(function: Any, *args: Any) -> Any:
    """``function.apply``, without the Python loop over all arguments that only functorch needs."""
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def saved_tensor_hooks() -> tuple[Callable, Callable] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[return-value]


def is_being_watched() -> bool:
    """Whether a dispatch mode or a functorch transform expects to see every operator."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._are_functorch_transforms_active()


def global_module_hooks() -> tuple[tuple[int, ...], ...]:
    tables = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
    return tuple(tuple(getattr(torch.nn.modules.module, f"_global_{table}")) for table in tables)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_current_stream(stream: torch.cuda.Stream) -> bool:
    """Many times quicker than comparing with ``torch.cuda.current_stream``."""
    return torch._C._cuda_getCurrentRawStream(stream.device_index) == stream.cuda_stream


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """Undo what a CUDA graph capture leaves behind when it cannot be ended."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


def _as_node(function: Callable, arity: int) -> Any:
    def emit(*args: Any) -> Any:
        args = args[:arity]  # the rest is a dtype
        proxy = next((arg for arg in args if isinstance(arg, fx.Proxy)), None)
        return function(*args) if proxy is None else proxy.tracer.create_proxy("call_function", function, args, {})

    return staticmethod(emit)


class _OnPlainNumbers(PythonReferenceAnalysis):
    """The emitted code runs on ints and floats, where torch's own version expects symbolic ones."""

    to_dtype, trunc_to_int, round_to_int = _as_node(float, 1), _as_node(math.trunc, 1), _as_node(round, 1)
    floor_to_int, ceil_to_int = _as_node(math.floor, 1), _as_node(math.ceil, 1)
    sqrt, log2, int_truediv = _as_node(math.sqrt, 1), _as_node(math.log2, 1), _as_node(operator.truediv, 2)
    minimum, maximum = _as_node(min, 2), _as_node(max, 2)


def emit_expression(graph: fx.Graph, expression: Any, symbols: Mapping[Any, fx.Node]) -> Any:
    """Append nodes that compute a sympy ``expression``; return the last one, or a constant."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(node, tracer) for symbol, node in symbols.items()}
    result = sympy_interp(_OnPlainNumbers, proxies, expression)
    return result.node if isinstance(result, fx.Proxy) else result


# --- TorchDynamo, which is slow to import and so is loaded on first use ---


def dynamo_settings(settings: dict[str, Any]) -> Callable[[], Callable[[], None]]:
    """A function that applies ``settings`` to this thread alone and returns their undoing."""
    from torch._dynamo import config

    known = {name: value for name, value in settings.items() if hasattr(config, name)}
    return config._make_closure_patcher(**known)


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


def fake_mode_of(graph: fx.Graph) -> Any:
    """The mode of a captured graph's example values, which is not the one that a backend is called under."""
    modes = (getattr(node.meta.get("example_value"), "fake_mode", None) for node in graph.nodes)
    return next((mode for mode in modes if mode is not None), None)


def source_name(placeholder: fx.Node) -> str:
    """The Python expression through which Dynamo reached a graph input."""
    name = getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "name", placeholder.name)
    return name() if callable(name) else name


def traced_side_effects() -> list[str]:
    """Inside a backend: the existing Python objects and attributes that the traced code leaves changed."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import ConstantVariable, LazyVariableTracker, ListVariable

    effects: Any = InstructionTranslator.current_tx().output.side_effects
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
        if "Existing" not in type(item.mutation_type).__name__:
            continue
        name = getattr(item.source, "name", "")
        name, original = name() if callable(name) else name, originals.get(id(item), absent)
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
    return changed


def stack_that_fixed(fake_mode: Any, value: int) -> str:
    """The user's stack at which a symbol was first found to equal ``value``, formatted as in a traceback."""
    shapes = getattr(fake_mode, "shape_env", None)
    for symbol, place in getattr(shapes, "replacements_slocs", {}).items():
        if shapes.replacements.get(symbol) == value and place.maybe_user_loc:  # type: ignore[union-attr]
            path, line = re.findall(r"(\S+):(\d+) in ", place.maybe_user_loc)[-1]
            return f'File "{path}", line {line}, in forward'
    return ""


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


class LoggerMethods(str):
    """Acts as the set of the methods of ``logging.Logger`` that it names.

    A real set will not do: torch 2.11 writes Dynamo's settings as JSON after each trace, and logs any failure.
    """

    def __iter__(self) -> Iterator[Any]:
        return (getattr(logging.Logger, name) for name in self.split() if hasattr(logging.Logger, name))

    def __contains__(self, function: object) -> bool:
        return any(function is method for method in self)


@contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a long traceback for each operator that fails in a trace, though the caller handles that."""
    logger, thread = logging.getLogger("torch._subclasses.fake_tensor"), threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.exc_info is None

    logger.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(is_from_elsewhere)


def inductor_compile(module: fx.GraphModule, tensors: list[Tensor]) -> Callable:
    from torch._functorch import config
    from torch._inductor import compile as compile_graph

    examples = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    # Donated buffers would rule out retain_graph; a backward compiled on first use could meet a CUDA graph capture.
    with config.patch(donated_buffer=False, force_non_lazy_backward_lowering=True), _unwatched():
        return compile_graph(module, examples)  # type: ignore[arg-type, return-value]


@contextmanager
def _unwatched() -> Iterator[None]:
    hooks = saved_tensor_hooks()
    if hooks:
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        if hooks:
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    """What ``torch.compile`` wrapped to make ``module``, if it did. Without Dynamo loaded there is no such wrapper."""
    wrapper = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return module._orig_mod if isinstance(module, wrapper) else None  # type: ignore[return-value]


def uncompiled(function: Any) -> Callable:
    """For a module after ``module.compile()``, its call as it was before, hooks included."""
    is_plain = isinstance(function, torch.nn.Module) and type(function).__call__ is torch.nn.Module.__call__
    return function._call_impl if is_plain and function._compiled_call_impl is not None else function


def call_hooks(module: torch.nn.Module) -> dict[str, Any]:
    """The attributes of ``module`` that hold its forward and backward hooks; empty if it has none."""
    tables = {name: table for name, table in vars(module).items() if re.match("_(for|back)ward_(pre_)?hooks", name)}
    return {**tables, "_is_full_backward_hook": module._is_full_backward_hook} if any(tables.values()) else {}


@contextmanager
def intercepted(kernels: Mapping[OpOverload, Callable]) -> Iterator[None]:
    """Put ``kernels`` before the real ones, on every device and thread. One that returns `NotImplemented` passes on.

    Unlike a dispatch mode, this changes neither what Dynamo traces nor whether CUDA graphs are used.
    """
    keys = torch._C.DispatchKey

    def before(op: OpOverload, kernel: Callable) -> Callable:
        def call(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            result = NotImplemented if keyset.has(keys.Meta) else kernel(*args, **kwargs)
            if result is NotImplemented:
                return op.redispatch(keyset.remove(keys.BackendSelect), *args, **kwargs)
            return result

        return torch.compiler.disable(call)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for op, kernel in kernels.items():
            library.impl(op, before(op, kernel), "BackendSelect", with_keyset=True)
        yield
