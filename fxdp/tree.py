"""Nested arguments and results: entering containers and rebuilding them with their type."""

import copy
import dataclasses
import enum
import functools
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Path = tuple[Any, ...]

_LEAVES = (Tensor, str, int, float, type(None), torch.Size, PackedSequence, enum.Enum, ModuleType, type)
_DEEPEST_PLAIN_OBJECT = 4


def children(value: Any) -> dict[Any, Any] | None:
    """The parts of a container by key, or ``None`` for a leaf."""
    if isinstance(value, _LEAVES):
        return None
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})
    return dict(vars(value)) if _holds_tensor(value, _DEEPEST_PLAIN_OBJECT) else None


def _holds_tensor(value: Any, depth: int) -> bool:
    """Whether a plain object, such as a key-value cache, has a tensor within it and so is worth entering."""
    if isinstance(value, _LEAVES) or callable(value) or depth == 0:
        return isinstance(value, Tensor)
    parts = value if isinstance(value, (list, tuple, dict)) else getattr(value, "__dict__", ())
    return any(_holds_tensor(part, depth - 1) for part in (parts.values() if isinstance(parts, dict) else parts))


def rebuild(like: Any, parts: dict[Any, Any]) -> Any:
    """A container of the type of ``like`` that holds ``parts``; ``like`` is left as it is."""
    if isinstance(like, tuple):
        return getattr(type(like), "_make", type(like))(list(parts.values()))
    if isinstance(like, Mapping) and not isinstance(like, (dict, UserDict)):
        return type(like)(parts)  # type: ignore[call-arg]  # a shallow copy would share its storage
    result = copy.copy(like)
    if isinstance(like, list):
        result[:] = parts.values()
    else:
        assign: Callable = type(like).__setitem__ if isinstance(like, (dict, UserDict)) else object.__setattr__
        for key, part in parts.items():
            assign(result, key, part)
    return result


def leaves(
    value: Any, path: Path = (), children: Callable[[Any], dict | None] = children, within: tuple[int, ...] = ()
) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with its path. A container that holds itself is a leaf the second time."""
    parts = None if id(value) in within else children(value)
    if parts is None:
        yield path, value
        return
    for key, part in parts.items():
        yield from leaves(part, (*path, key), children, (*within, id(value)))


def tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor)]


def map_leaves(function: Callable[[Any], Any], value: Any, within: tuple[int, ...] = ()) -> Any:
    """Apply ``function`` to every leaf. A container in which nothing changes is returned itself."""
    parts = None if id(value) in within else children(value)
    if parts is None:
        return function(value)
    mapped = {key: map_leaves(function, part, (*within, id(value))) for key, part in parts.items()}
    return value if all(mapped[key] is part for key, part in parts.items()) else rebuild(value, mapped)


def subtree(spec: Any, key: Any, default: Any) -> Any:
    """One step down a prefix tree, in which a leaf applies to everything below it."""
    if isinstance(spec, Mapping):
        return spec.get(key, default)
    if isinstance(spec, (list, tuple)):
        return spec[key] if isinstance(key, int) and key < len(spec) else default
    return spec


def subtree_at(spec: Any, path: Path, default: Any) -> Any:
    """The part of a prefix tree that applies to ``path``."""
    return functools.reduce(lambda part, key: subtree(part, key, default), path, spec)


def nest(path: Path, leaf: Any) -> Any:
    """The prefix tree that holds only ``leaf``, at ``path``."""
    return {path[0]: nest(path[1:], leaf)} if path else leaf


def describe(path: Path) -> str:
    """Write a path as an expression: ``("batch", "ids", 0)`` as ``batch['ids'][0]``."""
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])
