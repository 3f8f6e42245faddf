"""Tensor subclasses that implement the operators themselves, as a lazy tensor does."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxdp._torch.names import declare, find

without_subclass_functions = find("torch._C.DisableTorchFunctionSubclass")
has_subclass_functions = find("torch._C._is_torch_function_enabled")
without_dispatch_modes = find("torch.utils._python_dispatch._disable_current_modes")
NO_TORCH_FUNCTION = find("torch._C._disabled_torch_function_impl")
CAST = find("torch.ops.aten._to_copy.default")
ITEM = find("torch.ops.aten._local_scalar_dense.default")
UNSAFE_VIEW = find("torch.ops.aten._unsafe_view.default")
_without_python_dispatch = find("torch._C._DisableTorchDispatch")

PARAMETER_MARK = "_is_param"  # what nn.Parameter sets on an instance of a subclass, in place of converting it
ENCODER_CHECK = "_nested_tensor_from_mask_left_aligned"  # nn.TransformerEncoder calls it, then chooses its path

declare(
    """
    torch._C._functorch.is_legacy_batchedtensor torch._C._functorch.is_functorch_wrapped_tensor
    torch._C._dispatch_key_for_device torch._C._storage_Use_Count
    torch._C._profiler.gather_traceback torch._C._profiler.symbolize_tracebacks
    torch.Tensor._make_subclass torch.Tensor._make_wrapper_subclass
    torch._C._set_storage_data_ptr_access_error_msg torch._C._dispatch_has_kernel_for_dispatch_key
    torch.ops.aten._has_compatible_shallow_copy_type.default._op_dk
    torch._dynamo.guards.GuardBuilder.CONSTANT_MATCH torch._dynamo.guards.install_guard torch._dynamo.source.AttrSource
    torch._dynamo.variables.builder.VariableBuilder._type_dispatch_impl
    torch._dynamo.variables.builder.VariableBuilder.wrap_tensor
    """
)


class _Wrapper(Tensor):
    """Torch makes a tensor without memory only for a class that has this method. No operator gets an instance."""

    __torch_dispatch__ = classmethod(lambda *args, **kwargs: NotImplemented)  # type: ignore[assignment]


def without_data(shape: tuple, strides: Any, dtype: torch.dtype, device: torch.device, complaint: str) -> Tensor:
    """A plain tensor that has no memory. Native code that asks for its address raises ``complaint``."""
    wrapper = Tensor._make_wrapper_subclass(_Wrapper, shape, strides, dtype=dtype, device=device)  # type: ignore[attr-defined]
    empty = plain_alias(wrapper)
    torch._C._set_storage_data_ptr_access_error_msg(empty.untyped_storage()._cdata, complaint)  # type: ignore[attr-defined]
    return empty


def alias_count(tensor: Tensor) -> int:
    """How many other tensors share this one's storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 2  # the tensor itself, and ``storage``


def with_class(subclass: type[Tensor], tensor: Tensor) -> Any:
    """An alias of ``tensor``, without its history, that is an instance of ``subclass``."""
    return Tensor._make_subclass(subclass, tensor)


def plain_alias(tensor: Tensor) -> Tensor:
    """A plain tensor without history, in the storage that torch has for an instance of a subclass."""
    return past_dispatch(Tensor.detach, tensor)


def past_dispatch(method: Callable, *args: Any, **kwargs: Any) -> Any:
    """Call a method of ``Tensor`` as if its arguments were plain tensors. Autograd still follows it."""
    with without_subclass_functions(), _without_python_dispatch():
        return method(*args, **kwargs)


def is_batched(grad: Tensor) -> bool:
    """Whether a gradient stands for several, as under ``vmap`` or ``is_grads_batched``."""
    return torch._C._functorch.is_legacy_batchedtensor(grad) or torch._C._functorch.is_functorch_wrapped_tensor(grad)


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether ``op`` is written in other operators. A subclass sees such a one only in inference mode."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def call_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def before_data_assignment(prepare: Callable[[Tensor], object]) -> Any:
    """Call ``prepare`` with both sides of ``a.data = b`` where either is a subclass. Neither is told otherwise."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def check(target: Tensor, source: Tensor) -> bool:
        prepare(target)
        prepare(source)
        return past_dispatch(op, target, source)

    library = torch.library.Library("aten", "IMPL")  # the cache keeps it alive
    library.impl(op, check, "PythonTLSSnapshot")
    return library


@functools.cache
def before_composite(op: Any, device_type: str, attempt: Callable[..., Any]) -> Any:
    """Have ``attempt`` serve a composite operator on these devices, unless it returns ``NotImplemented``."""

    def kernel(*args: Any) -> Any:
        result = attempt(*args)
        return call_composite(op, *args) if result is NotImplemented else result

    library = torch.library.Library("aten", "IMPL")  # the cache keeps it alive
    library.impl(op, kernel, "Autograd" + torch._C._dispatch_key_for_device(device_type))
    return library


def is_called_by_script() -> bool:
    """Whether the interpreter of TorchScript is running on this thread."""
    stack = torch._C._profiler.gather_traceback(python=False, script=True, cpp=False)
    return any(torch._C._profiler.symbolize_tracebacks([stack]))


def trace_as_plain(subclass: type[Tensor], is_own_trace: Callable[[], bool], preparation: str) -> None:
    """Have Dynamo take instances of ``subclass`` for plain tensors.

    Code from any trace but fxdp's own first reads the attribute ``preparation`` of each, which must be ``True``.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables.builder import VariableBuilder

    def wrap(builder: Any, tensor: Tensor) -> Any:
        if not is_own_trace() and getattr(tensor, preparation):
            install_guard(AttrSource(builder.source, preparation).make_guard(GuardBuilder.CONSTANT_MATCH))
        return wrap_as_plain(builder, tensor)

    for traces_numpy in (False, True):
        VariableBuilder._type_dispatch_impl(traces_numpy)[subclass] = wrap


def wrap_as_plain(builder: Any, tensor: Tensor) -> Any:
    """Dynamo's stand-in for a plain tensor that is otherwise like this instance of a subclass."""
    subclass = type(tensor)
    related = (tensor, tensor._base, tensor.is_leaf and tensor.grad)
    disguised = [own for own in related if type(own) is subclass]
    try:
        for own in disguised:
            own.__class__ = Tensor
        return builder.wrap_tensor(tensor)
    finally:
        for own in disguised:
            own.__class__ = subclass
