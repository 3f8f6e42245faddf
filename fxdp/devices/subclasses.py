"""Copying a tensor's class and Python attributes along with its values, as quantized weights need."""

from torch import Tensor, nn

from fxdp import _torch


def is_wrapper(tensor: Tensor) -> bool:
    """Whether ``tensor`` implements the operators itself, and so knows best how it is copied."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_own_class(tensor: Tensor) -> bool:
    """Whether ``tensor`` is ordinary memory under a subclass, whose ``to`` may do more than copy."""
    return type(tensor) not in (Tensor, nn.Parameter) and not is_wrapper(tensor) and not nn.parameter.is_lazy(tensor)


def stripped(tensor: Tensor) -> Tensor:
    """A differentiable alias of a subclass as a plain tensor. Any other tensor is returned itself."""
    if not has_own_class(tensor):
        return tensor
    with _torch.without_torch_function():
        return tensor.as_subclass(Tensor)


def with_class_of(original: Tensor, values: Tensor) -> Tensor:
    """``values``, which are a copy of ``original``, with its class and its attributes."""
    if has_own_class(original):
        values = values.as_subclass(type(original))
    if vars(original) and not is_wrapper(original):
        vars(values).update(vars(original))
    return values
