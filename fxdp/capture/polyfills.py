"""Plain Python that Dynamo traces in place of a function that it cannot."""

import enum
import types
from typing import Any

import torch

from fxdp import _torch

_ATOMS = (bool, int, float, str, bytes, type, enum.Enum, types.FunctionType, torch.dtype, torch.device)
_DEPENDENT = type(torch.distributions.constraints.dependent)
_OWN_WAYS = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__", "__new__")


def is_dependent(constraint: Any) -> bool:
    """``torch.distributions.constraints.is_dependent``, which Dynamo skips."""
    return isinstance(constraint, _DEPENDENT)


def deep_copy(value: Any) -> Any:
    """``copy.deepcopy`` for settings: numbers, strings, plain containers and plain objects."""
    return _copy(value, [])


def _copy(value: Any, memo: list[tuple[Any, Any]]) -> Any:
    if value is None or isinstance(value, _ATOMS):
        return value
    kind = type(value)
    if kind is tuple:
        return tuple([_copy(item, memo) for item in value])
    for original, copied in memo:
        if type(original) is kind and original is value:
            return copied
    if kind not in (list, dict, set) and not _is_plain(kind):
        raise TypeError("only settings can be copied in a trace")
    result: Any = kind() if kind in (list, dict, set) else object.__new__(kind)
    memo.append((value, result))
    if kind is list:
        result.extend([_copy(item, memo) for item in value])
    elif kind is set:
        result.update([_copy(item, memo) for item in value])
    elif kind is dict:
        for key, item in value.items():
            result[_copy(key, memo)] = _copy(item, memo)
    else:
        for name, item in value.__dict__.items():
            object.__setattr__(result, name, _copy(item, memo))
    return result


@_torch.run_while_tracing
def _is_plain(kind: type) -> bool:
    """Whether its instances are nothing but their ``__dict__``."""
    return not any(name in vars(base) for base in kind.__mro__[:-1] for name in _OWN_WAYS)
