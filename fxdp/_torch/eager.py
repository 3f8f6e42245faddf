"""Tensors, modules and autograd: what both forms use."""

import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxdp._torch.names import HAS_CUDA, declare, find

BatchNorm: Any = find("torch.nn.modules.batchnorm._BatchNorm")
copy_all = find("torch._foreach_copy_")
flatten_tensors = find("torch._utils._flatten_dense_tensors")
unflatten_tensors = find("torch._utils._unflatten_dense_tensors")
with_torch_function = find("torch._C._EnableTorchFunction")
without_torch_function = find("torch._C.DisableTorchFunction")
next_node_number = find("torch._C._autograd._get_sequence_nr")  # counts a thread's autograd nodes
elementwise_kernel = find("torch.cuda.jiterator._create_jit_fn")
grouped_mm = find("torch._grouped_mm")
pack_padded_sequence = find("torch._pack_padded_sequence")
without_autocast = find("torch._C._DisableAutocast")
is_transforming = find("torch._C._are_functorch_transforms_active")
_top_saving_hooks = find("torch._C._autograd._top_saved_tensors_default_hooks")
_raw_stream: Any = find("torch._C._cuda_getCurrentRawStream") if HAS_CUDA else None

# Not every build has NCCL, so its absence is no fault.
HAS_NCCL = hasattr(torch._C, "_nccl_reduce")

MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
COMPILED_CALL = "_compiled_call_impl"  # the attribute that ``module.compile()`` sets
COMPILED_MODULE = "_orig_mod"  # the child in which ``torch.compile`` keeps a module
STATE_VERSIONS = "_metadata"  # the attribute of a ``state_dict`` with each module's version, by its path

_OF_A_MODULE = """
    _forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks _is_full_backward_hook _call_impl
    _apply _load_from_state_dict
"""  # `ParallelModule` overrides the last two
for _name in (*MODULE_TABLES, COMPILED_CALL, *_OF_A_MODULE.split()):
    declare(f"torch.nn.Module().{_name}")
declare("torch.Tensor._backward_hooks torch.Tensor._post_accumulate_grad_hooks")
declare("torch.autograd.Variable._execution_engine.queue_callback")
declare("torch.Tensor._base torch.Tensor._version")
declare("torch.UntypedStorage._cdata")
declare("torch.nn.Module().state_dict()._metadata torch._dynamo.eval_frame.OptimizedModule")
declare("torch.nn.Module()._replicate_for_data_parallel()._is_replica")


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def versions(tensors: list[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def gradient_hook_tables(tensor: Tensor) -> tuple[Any, Any]:
    """The hooks that get its gradient, and those that run once that is accumulated. Either may be ``None``."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def after_backward(callback: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks() -> tuple[Callable, Callable] | None:
    return _top_saving_hooks(False)


def is_current_stream(stream: torch.cuda.Stream) -> bool:
    """Whether ``stream`` is its device's current one, many times quicker than by ``torch.cuda.current_stream``."""
    return _raw_stream(stream.device_index) == stream.cuda_stream


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def forward_hook_tables(module: nn.Module) -> tuple[dict, dict]:
    return module._forward_hooks, module._forward_pre_hooks


def backward_hook_tables(module: nn.Module) -> tuple[dict, dict]:
    return module._backward_hooks, module._backward_pre_hooks


def call_hooks(module: nn.Module) -> dict[str, Any]:
    """The attributes of ``module`` that hold its forward and backward hooks; empty if it has none."""
    tables = {name: table for name, table in vars(module).items() if re.match("_(for|back)ward_(pre_)?hooks", name)}
    return {**tables, "_is_full_backward_hook": module._is_full_backward_hook} if any(tables.values()) else {}


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """The children of ``module`` by name. Unlike ``named_children``, it has a shared one under each name."""
    return module._modules


def mark_as_replica(module: nn.Module) -> None:
    """Mark ``module`` as ``nn.DataParallel`` expects of the copy that a module makes of itself."""
    vars(module).update(_parameters={}, _is_replica=True)


def compiled_original(module: nn.Module) -> nn.Module | None:
    """What ``torch.compile`` wrapped to make ``module``, if it did. Without Dynamo loaded there is no such wrapper."""
    wrapper = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return getattr(module, COMPILED_MODULE) if isinstance(module, wrapper) else None


def call_past_compile(module: nn.Module) -> Callable | None:
    """For a wrapper from ``torch.compile``, its call without the compilation, hooks included.

    It is ``None`` for another module, and for a wrapper whose ``forward`` has been replaced, as accelerate does.
    """
    if (original := compiled_original(module)) is None:
        return None
    source = getattr(getattr(module.forward, "__code__", None), "co_filename", None)
    if source != sys.modules["torch._dynamo.eval_frame"].__file__:
        return None
    if not call_hooks(module):
        return original.__call__
    twin = object.__new__(type(module))  # other threads must go on seeing the wrapper as it is
    vars(twin).update(vars(module), forward=original)
    return twin._call_impl


def is_compiled(value: Any) -> bool:
    """Whether ``torch.compile`` made this module or function. ``torch.compiler.disable`` makes similar wrappers."""
    return "get_compiler_config" in getattr(value, "__dict__", ())


def uncompiled(function: Any) -> Callable:
    """For a module after ``module.compile()``, its call as it was before, hooks included."""
    is_plain = isinstance(function, nn.Module) and type(function).__call__ is nn.Module.__call__
    if isinstance(function, torch.jit.ScriptModule):  # its call must stay visible, as no mode sees its operators
        return function
    return function._call_impl if is_plain and function._compiled_call_impl is not None else function
