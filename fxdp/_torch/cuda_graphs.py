"""Memory pools, pytrees and autograd's state, for CUDA graphs."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from fxdp._torch.eager import is_transforming
from fxdp._torch.names import HAS_CUDA, declare, find

backward_keeps_graph = find("torch._C._autograd._get_current_graph_task_keep_graph")
is_profiling = find("torch._C._autograd._profiler_enabled")
tree_flatten = find("torch.utils._pytree.tree_flatten")
tree_unflatten = find("torch.utils._pytree.tree_unflatten")
tree_map_only = find("torch.utils._pytree.tree_map_only")
declare("torch.autograd.graph.Node._sequence_nr")
storage_at = find("torch._C._construct_storage_from_data_pointer")

declare("torch._C._len_torch_dispatch_stack torch.autograd.forward_ad._current_level")
declare("torch._C._functions.MulBackward0._raw_saved_self torch.autograd._is_checkpoint_valid")
declare("torch._C._will_engine_execute_node")
if HAS_CUDA:
    declare("torch._C._cuda_endAllocateToPool torch._C._cuda_releasePool")
    declare("torch._C._cuda_beginAllocateCurrentThreadToPool")


def without_ownership(tensor: Tensor) -> Tensor:
    """An alias that does not keep the memory of ``tensor`` allocated."""
    storage = tensor.untyped_storage()
    memory = storage_at(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def apply_directly(function: Any, *args: Any) -> Any:
    """``function.apply``, without the Python loop over all arguments that only functorch needs."""
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def age_rank(node: Any) -> int:
    """A number that is higher for an autograd node that this thread has made later."""
    return node._sequence_nr()


def saves_tensors(node: Any) -> bool:
    """Whether an autograd node is of a kind that saves tensors, which a backward through it frees."""
    return _kind_saves_tensors(node.__class__)


@functools.cache
def _kind_saves_tensors(kind: type) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(kind))


def backward_has_targets() -> bool:
    """Whether this backward was asked for certain gradients, as by ``torch.autograd.grad``."""
    return not torch.autograd._is_checkpoint_valid()


def will_run(node: Any) -> bool:
    """Whether this backward needs the gradients of ``node``, which is not a leaf's."""
    return torch._C._will_engine_execute_node(node)


def is_wanted(node: Any) -> bool:
    """Whether this backward needs the gradients of ``node``, which may be a leaf's."""
    try:
        return will_run(node)
    except RuntimeError:  # torch refuses to answer for a leaf whose gradient ``autograd.grad`` is to return
        return True


def is_being_watched() -> bool:
    """Whether a dispatch mode, a functorch transform or forward-mode AD expects to see every operator."""
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    return has_tangents or torch._C._len_torch_dispatch_stack() > 0 or is_transforming()


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """Undo what a CUDA graph capture leaves behind when it cannot be ended."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


@contextmanager
def allocating_to_pool(device: torch.device, pool: Any) -> Iterator[None]:
    """``torch.cuda.use_mem_pool`` for the pool of another CUDA graph."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
