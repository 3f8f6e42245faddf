"""Nested arguments and results: entering containers and rebuilding them with their type.

The objects are the user's, and any special method of theirs may raise or never end. So this module asks for real types,
and reads built-in containers through the methods of the built-in class.
"""

import copy
import dataclasses
import enum
import functools
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Path = tuple[Any, ...]

_LEAVES = (Tensor, str, int, float, type(None), torch.Size, PackedSequence, enum.Enum, ModuleType, type)
_DEEPEST_PLAIN_OBJECT = 4


def is_a(value: Any, kinds: Any) -> bool:
    """``isinstance`` by the real type. It does not ask for ``__class__``, which a proxy may fake or fail to give."""
    return issubclass(type(value), kinds)


def hides_its_class(value: Any) -> bool:
    """Whether ``isinstance`` would raise for ``value``, as for a proxy that is not bound to anything.

    Walks pass such a value on without showing it to their callers.
    """
    try:
        value.__class__  # noqa: B018
    except Exception:
        return True
    return False


def own_attributes(value: Any) -> dict[str, Any]:
    """The ``__dict__`` of ``value``, read past its ``__getattr__``; an empty one if it has none."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:  # it may be a property
        return {}
    return found if is_a(found, dict) else {}


def length(value: Any) -> int | None:
    """``len(value)``, or ``None`` if it has no length or refuses to give it."""
    try:
        return len(value)
    except Exception:
        return None


def builtin_parts(container: list | tuple | dict) -> dict[Any, Any]:
    """The items of a list, tuple or dict by key, whatever a subclass does in ``__iter__`` or ``items``."""
    if is_a(container, dict):
        return dict((OrderedDict if is_a(container, OrderedDict) else dict).items(container))  # type: ignore[arg-type]
    return dict(enumerate((list if is_a(container, list) else tuple).__iter__(container)))  # type: ignore[arg-type]


def children(value: Any) -> dict[Any, Any] | None:
    """The parts of a container by key, or ``None`` for a leaf. One whose own code refuses to list them is a leaf."""
    if is_a(value, _LEAVES):
        return None
    if is_a(value, (list, tuple)):
        return builtin_parts(value)
    try:
        if is_a(value, Mapping):
            return dict(value.items())
        if dataclasses.is_dataclass(type(value)):
            names = [field.name for field in dataclasses.fields(type(value)) if hasattr(value, field.name)]
            return {name: getattr(value, name) for name in names} | own_attributes(value)
    except Exception:
        return builtin_parts(value) if is_a(value, dict) else None
    return dict(own_attributes(value)) if _holds_tensor(value, _DEEPEST_PLAIN_OBJECT) else None


def _holds_tensor(value: Any, depth: int) -> bool:
    """Whether a plain object, such as a key-value cache, has a tensor within it and so is worth entering."""
    if is_a(value, _LEAVES) or callable(value) or depth == 0:
        return is_a(value, Tensor)
    parts = builtin_parts(value if is_a(value, (list, tuple, dict)) else own_attributes(value))
    return any(_holds_tensor(part, depth - 1) for part in parts.values())


def rebuild(like: Any, parts: dict[Any, Any]) -> Any:
    """A container of the type of ``like`` that holds ``parts``; ``like`` is left as it is."""
    if is_a(like, tuple):
        return tuple_like(like, list(parts.values()))
    if is_a(like, Mapping) and not is_a(like, (dict, UserDict)):
        return type(like)(parts)  # a shallow copy would share its storage
    result = _shallow_copy(like)
    if is_a(like, list):
        list.__setitem__(result, slice(None), list(parts.values()))
    else:
        assign: Callable = type(like).__setitem__ if is_a(like, (dict, UserDict)) else object.__setattr__
        for key, part in parts.items():
            assign(result, key, part)
    return result


def tuple_like(like: tuple, items: list[Any]) -> tuple:
    """A tuple of the class of ``like`` that holds ``items``, although its constructor may take other arguments."""
    kind, made = type(like), None
    with suppress(Exception):  # the constructor comes first, since it may derive attributes from the items
        made = getattr(kind, "_make", kind)(items)
    if made is None or list(map(id, builtin_parts(made).values())) != list(map(id, items)):
        made = tuple.__new__(kind, items)
    own_attributes(made).update(own_attributes(like) | own_attributes(made))
    return made


def _shallow_copy(value: Any) -> Any:
    """``copy.copy``; if the object's own code refuses that, a new one with its attributes and none of its items."""
    try:
        return copy.copy(value)
    except Exception:
        base: Any = next(kind for kind in (OrderedDict, dict, list, object) if is_a(value, kind))
        own_attributes(result := base.__new__(type(value))).update(own_attributes(value))
        if is_a(value, UserDict):
            result.data = {}
        return result


def leaves(
    value: Any, path: Path = (), children: Callable[[Any], dict | None] = children, within: tuple[int, ...] = ()
) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with its path. A container that holds itself is a leaf the second time."""
    parts = None if id(value) in within else children(value)
    if parts is None:
        if not hides_its_class(value):
            yield path, value
        return
    for key, part in parts.items():
        yield from leaves(part, (*path, key), children, (*within, id(value)))


def tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(value) if is_a(leaf, Tensor)]


def map_leaves(function: Callable[[Any], Any], value: Any, within: tuple[int, ...] = ()) -> Any:
    """Apply ``function`` to every leaf. A container in which nothing changes is returned itself."""
    parts = None if id(value) in within else children(value)
    if parts is None:
        return value if hides_its_class(value) else function(value)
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
