"""Telling which calls on fake tensors are alike, and making a fake tensor that is like another."""

import functools
from collections.abc import Hashable
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp._torch.names import find

FakeTensor: Any = find("torch._subclasses.fake_tensor.FakeTensor")
_without_fake_mode = find("torch._subclasses.fake_tensor.unset_fake_temporarily")

_LITERALS = {NoneType, EllipsisType, bool, int, str, torch.dtype, torch.device, torch.layout, torch.memory_format}
_SYMBOLIC = {torch.SymInt, torch.SymFloat, torch.SymBool}


class _Unknown(Exception):
    """More than the metadata of a value may decide what an operator does with it."""


def kind_of_arguments(arguments: Any, tensors: list[Any], stand_in: Any = ()) -> Hashable:
    """Something that is equal for arguments that no operator on fake tensors tells apart; else ``None``.

    It says nothing of shared memory, so the tensors are appended to ``tensors``. An instance of ``stand_in`` has the
    ``kind`` of a tensor, until it has a ``fake``.
    """

    def kind_of(item: Any) -> Any:
        kind = type(item)
        if kind in _LITERALS:
            return kind, item
        if kind is stand_in:
            tensors.append(item)
            return item.kind if item.fake is None else _kind_of_fake(item.fake)
        if isinstance(item, Tensor):
            tensors.append(item)
            return _kind_of_fake(item)
        if isinstance(item, (list, tuple)):
            return kind, *map(kind_of, item)
        if isinstance(item, dict):
            return dict, *((name, kind_of(part)) for name, part in item.items())
        if kind is slice:
            return kind, kind_of(item.start), kind_of(item.stop), kind_of(item.step)
        if kind in _SYMBOLIC or kind is float:
            return kind, repr(item) if kind is float else _expression(item)
        raise _Unknown

    try:
        return kind_of(arguments)
    except _Unknown:
        return None


def kind_of_fake(fake: Tensor) -> Hashable:
    return kind_of_arguments(fake, [])


def _kind_of_fake(fake: Any) -> Hashable:
    if type(fake) is not FakeTensor or fake.constant is not None or fake.layout != torch.strided or fake.is_nested:
        raise _Unknown
    sizes = tuple(map(_expression, (*fake.shape, *fake.stride(), fake.storage_offset())))
    flags = fake.requires_grad, fake.is_leaf, fake.is_conj(), fake.is_neg(), fake.is_inference(), fake.is_quantized
    return sizes, fake.dtype, fake.fake_device, flags


def _expression(number: Any) -> Hashable:
    if type(number) is int:
        return number
    if number.node.hint is None:  # it depends on the values in a tensor
        raise _Unknown
    return number.node.expr


class BlankLayout(NamedTuple):
    """All that there is to a fake tensor which shares its memory with no other."""

    shape: tuple
    strides: tuple
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    def make(self) -> Tensor:
        """Call it under the fake mode."""
        blank = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        if not self.requires_grad:
            return blank
        with torch.enable_grad():
            return _WithHistory.apply(_leaf(), [blank])


@functools.cache
def _leaf() -> Tensor:
    with _without_fake_mode(), torch.inference_mode(False):
        return torch.empty(0, device="meta", requires_grad=True)


class _WithHistory(torch.autograd.Function):
    """Makes a tensor the result of an operator, without the cost of running one."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, blank: list[Tensor]) -> Tensor:
        return blank[0]


def blank_layout(fake: Any) -> BlankLayout | None:
    """How to make a tensor like ``fake``, if a new one can be."""
    is_usual = kind_of_fake(fake) and not (fake.is_conj() or fake.is_neg() or fake.is_inference() or fake.is_quantized)
    if not is_usual or _expression(fake.storage_offset()) != 0 or (fake.requires_grad and fake.is_leaf):
        return None
    return BlankLayout(tuple(fake.shape), fake.stride(), fake.dtype, fake.fake_device, fake.requires_grad)
