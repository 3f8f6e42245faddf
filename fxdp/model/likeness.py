"""Whether two modules are alike in everything but the numbers in their tensors."""

import functools
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fxdp.model.objects import ATOMS
from fxdp.tree import is_a

_VALUES = {*ATOMS, torch.device}
_LABELS = (int, str)
_MOST_OBJECTS = 100_000
_PLAIN_SIZE = type("Plain", (), {}).__basicsize__


@dataclass
class Likeness:
    """How the objects of one module correspond to those of another.

    Attributes:
        pairs: Each object with its counterpart, by the former's ``id``. What both modules share is its own.
        labels: The first one's integers and strings that differ, such as a layer's number or name.
    """

    pairs: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    labels: set[int | str] = field(default_factory=set)

    def counterpart(self, value: Any) -> Any:
        return self.pairs.get(id(value), (value, value))[1]


class _Differs(Exception):
    pass


def likeness(first: nn.Module, second: nn.Module) -> Likeness | None:
    """``None`` if the modules differ in more than labels, or in which of their objects are the same."""
    found, taken, pending = Likeness(), set[int](), [(first, second)]
    try:
        while pending:
            one, other = pending.pop()
            if type(one) is not type(other) or len(taken) > _MOST_OBJECTS:
                return None
            if type(one) in _VALUES:
                _require(one is other or repr(one) == repr(other))
            elif type(one) is tuple:  # whether two equal ones are the same is up to Python
                pending += _zipped(one, other)
            elif id(one) in found.pairs:
                _require(found.counterpart(one) is other)
            else:
                _require(id(other) not in taken)
                found.pairs[id(one)] = one, other
                taken.add(id(other))
                pending += () if one is other else _parts(one, other, found.labels)
    except _Differs:
        return None
    return found


def _parts(one: Any, other: Any, labels: set[int | str]) -> Iterable[tuple[Any, Any]]:
    """The pairs of what two objects of one class hold."""
    kind = type(one)
    if kind in (dict, OrderedDict):
        _require(kind is dict or len(one) < 2)  # a copied call would lack the guard on its order
        _require(len(one) == len(other) and all(map(_is_same_key, one, other)))
        return _without_labels(zip(one.values(), other.values(), strict=True), labels) if one else ()
    if kind is list:
        return _zipped(one, other)
    if kind in (set, frozenset):
        _require(all(type(item) in _VALUES for item in one) and sorted(map(repr, one)) == sorted(map(repr, other)))
        return ()
    if is_a(one, Tensor):
        _require(not nn.parameter.is_lazy(one) and one.layout == other.layout == torch.strided and not one.is_nested)
        _require(_metadata(one) == _metadata(other))
        return [(_own_attributes(one), _own_attributes(other))]
    if kind is MethodType:
        return [(one.__func__, other.__func__), (one.__self__, other.__self__)]
    if kind is functools.partial:
        return [(getattr(one, name), getattr(other, name)) for name in ("func", "args", "keywords", "__dict__")]
    if kind is FunctionType:
        _require(one.__code__ is other.__code__ and one.__globals__ is other.__globals__)
        names = "__closure__", "__defaults__", "__kwdefaults__", "__dict__", "__name__"
        return [(getattr(one, name), getattr(other, name)) for name in names]
    if kind is CellType:
        try:
            return [(one.cell_contents, other.cell_contents)]
        except ValueError:  # one is empty
            raise _Differs from None
    _require(_is_plain(kind) and hasattr(one, "__dict__") and not is_a(one, torch.jit.ScriptModule))
    return [(vars(one), vars(other))]


def _is_same_key(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _LABELS and one == other)


def _without_labels(pairs: Iterable[tuple[Any, Any]], labels: set[int | str]) -> list[tuple[Any, Any]]:
    rest = []
    for one, other in pairs:
        if type(one) in _LABELS and type(other) is type(one):
            labels.update([one] if one != other else [])
        else:
            rest.append((one, other))
    return rest


def _is_plain(kind: type) -> bool:
    """Whether an instance is nothing but its ``__dict__``."""
    return kind is SimpleNamespace or (kind.__basicsize__ == _PLAIN_SIZE and kind.__new__ is object.__new__)


def _metadata(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


def _own_attributes(tensor: Tensor) -> dict[str, Any]:
    """Dynamo marks the tensors that it has traced."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_dynamo_")}


def _zipped(one: Any, other: Any) -> Iterable[tuple[Any, Any]]:
    _require(len(one) == len(other))
    return zip(one, other, strict=True)


def _require(condition: bool) -> None:
    if not condition:
        raise _Differs
