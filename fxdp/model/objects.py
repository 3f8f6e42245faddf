"""Taking Python objects apart and putting copies together: the kinds of object among a model's references.

A *holder* can be edited in place: a dict, list, deque, set or closure cell, or an object with slots. A *composite*
is made whole from its parts: a tuple, function, bound method, partial or weak reference. Any other object that is
not opaque is a shell around its ``__dict__``. None of an object's own special methods is relied on, as any may raise.
"""

import argparse
import enum
import functools
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from fxdp import tree
from fxdp.devices.subclasses import is_wrapper
from fxdp.tree import is_a

Result = TypeVar("Result")

ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size)
CONTAINERS = (dict, list, deque, set)
CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial)

ABSENT: Any = object()  # the value of an entry that a holder lacks

LARGEST_CONTAINER = 10_000  # anything longer is data, and is neither walked nor copied
OF_EVERY_MODULE = frozenset(vars(nn.Module()))  # the attributes that torch gives each module
_DEEPEST_DATA = 8
_SHARED_CLASSES = (
    type,
    enum.Enum,
    torch.optim.Optimizer,
    torch.utils.data.Dataset,
    torch.utils.data.DataLoader,
    torch.jit.ScriptModule,
)


class Entry(NamedTuple):
    """A place in a holder, and the value that is there."""

    holder: Any
    key: Any
    value: Any


def _by_class(function: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """Cache a function of a class, without keeping that class alive. Its methods may have a model in their closures."""
    results: dict[int, tuple[Result, weakref.ref]] = {}

    @functools.wraps(function)
    def cached(kind: Any) -> Result:
        if (found := results.get(key := id(kind))) is None:
            found = results[key] = function(kind), weakref.ref(kind, lambda _: results.pop(key, None))
        return found[0]

    return cached


def is_opaque(value: Any) -> bool:
    """Whether all replicas share ``value`` as it is: numbers, code, resources such as locks and files, and data."""
    if type(value) in weakref.ProxyTypes:  # first, as it passes for what it stands for
        return not is_a(_referent(value), nn.Module)
    if is_a(value, (*ATOMS, *_SHARED_CLASSES)) or tree.hides_its_class(value):
        return True
    if is_a(value, (Tensor, nn.Module, types.MethodType, functools.partial)):
        return False
    if is_a(value, (*CONTAINERS, tuple)):
        return size_of(value) > LARGEST_CONTAINER
    if is_a(value, types.FunctionType):
        return getattr(sys.modules.get(value.__module__), value.__name__, None) is value
    if is_a(value, types.BuiltinMethodType):
        return not is_a(value.__self__, (Tensor, *CONTAINERS))
    if is_a(value, weakref.ref):
        return not is_a(value(), nn.Module)
    kind: type = type(value)
    return kind is not types.CellType and not _is_plain_class(kind)


def size_of(container: Any) -> int:
    return _base(container).__len__(container)


def _referent(proxy: Any) -> Any:
    try:
        return proxy.__sizeof__.__self__
    except (ReferenceError, AttributeError):  # it is gone, or a class
        return None


def label(key: Any) -> str:
    """How the key of an entry is written in a path."""
    return repr(key) if type(key) in ATOMS else f"<{type(key).__name__}>"


def is_bulk(value: Any, sizes: dict[int, int]) -> bool:
    """Whether ``value`` is data that is nested rather than long, as a list of lists is. ``sizes`` is a memo."""
    return is_a(value, (*CONTAINERS, tuple)) and _size(value, sizes, _DEEPEST_DATA) > LARGEST_CONTAINER


def _size(value: Any, sizes: dict[int, int], depth: int) -> int:
    """The entries within ``value``, apart from those in parts that are bulk themselves. Counting stops early."""
    if not depth or is_opaque(value) or is_a(value, (Tensor, nn.Module, *CALLABLES)):
        return 0
    if id(value) not in sizes:
        held = value if is_a(value, (*CONTAINERS, tuple)) else tree.own_attributes(value)
        total = sizes[id(value)] = size_of(held)
        for part in dict.values(held) if is_a(held, dict) else _base(held).__iter__(held):
            size = _size(part, sizes, depth - 1)
            total += size * (size <= LARGEST_CONTAINER)
            if total > LARGEST_CONTAINER:
                break
        sizes[id(value)] = total
    return sizes[id(value)]


@_by_class
def _is_plain_class(kind: Any) -> bool:
    if kind in (types.SimpleNamespace, argparse.Namespace):
        return True
    package = str(kind.__module__).partition(".")[0]
    if (package in sys.stdlib_module_names and package != "abc") or package == "fxdp" or hasattr(kind, "__del__"):
        return False
    try:
        object.__new__(kind)
        return bool(kind.__dictoffset__ or slots(kind))
    except TypeError:  # it keeps state in C
        return False


@_by_class
def slots(kind: Any) -> tuple[str, ...]:
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(name for names in declared for name, item in names.items() if type(item) is types.MemberDescriptorType)


def is_holder(value: Any) -> bool:
    return is_a(value, (*CONTAINERS, types.CellType)) or (
        not is_composite(value) and bool(slots(cast(type, type(value))))
    )


def is_composite(value: Any) -> bool:
    return is_a(value, (tuple, weakref.ref, *weakref.ProxyTypes, *CALLABLES))


def attributes(value: Any) -> dict[str, Any] | None:
    """The ``__dict__`` of a shell, a tensor, or a subclass of a container."""
    if is_composite(value) or (is_a(value, Tensor) and is_wrapper(value)) or type(value) is OrderedDict:
        return None
    return tree.own_attributes(value) if type(value).__dictoffset__ else None


def entries(holder: Any) -> dict[Any, Any]:
    if is_a(holder, dict):
        return dict(_base(holder).items(holder))
    if is_a(holder, CONTAINERS):
        return dict(enumerate(_base(holder).__iter__(holder)))
    names = ("cell_contents",) if is_a(holder, types.CellType) else slots(cast(type, type(holder)))
    found = {}
    for name in names:
        try:
            found[name] = object.__getattribute__(holder, name)
        except (AttributeError, ValueError):  # not assigned yet
            continue
    return found


def reachable(value: Any, is_code: Callable[[Any], bool], seen: set[int]) -> Iterator[Any]:
    """Yield the tensors and holders within ``value``, without entering modules or what ``is_code`` accepts."""
    if id(value) in seen or is_opaque(value) or is_a(value, nn.Module) or is_code(value):
        return
    seen.add(id(value))
    if is_a(value, Tensor):
        yield value
        return
    held = list(parts(value).values()) if is_a(value, tuple) else [attributes(value)]
    if is_holder(value):
        yield value
        held += entries(value).values()
    for part in held:
        yield from reachable(part, is_code, seen)


def _base(holder: Any) -> Any:
    """The built-in class of a container, whose methods serve where a subclass forbids or redefines edits."""
    return next(kind for kind in (OrderedDict, *CONTAINERS, tuple) if is_a(holder, kind))


def fill(holder: Any, items: dict[Any, Any]) -> None:
    if not is_a(holder, CONTAINERS):
        for name in entries(holder).keys() - items.keys():
            object.__delattr__(holder, name)
        for name, item in items.items():
            object.__setattr__(holder, name, item)
        return
    base = _base(holder)
    base.clear(holder)
    if is_a(holder, dict):
        for key, item in items.items():
            base.__setitem__(holder, key, item)
    else:
        getattr(base, "update" if base is set else "extend")(holder, items.values())


def put(holder: Any, key: Any, value: Any) -> None:
    """Set one entry of a dict, list, cell or object with slots; `ABSENT` deletes it."""
    base = _base(holder) if is_a(holder, CONTAINERS) else None
    if value is not ABSENT:
        (base.__setitem__ if base else object.__setattr__)(holder, key, value)
    elif key in entries(holder):
        (base.__delitem__ if base else object.__delattr__)(holder, key)


def shell(value: Any) -> Any:
    """An empty object of the type of ``value``, made without running its code."""
    if is_a(value, (types.CellType, types.SimpleNamespace)):
        return type(value)()
    empty = (_base(value) if is_a(value, CONTAINERS) else object).__new__(type(value))
    if is_a(value, defaultdict):
        empty.default_factory = value.default_factory
    elif is_a(value, deque):
        deque.__init__(empty, (), value.maxlen)
    return empty


def parts(composite: Any) -> dict[Any, Any]:
    if is_a(composite, tuple):
        return tree.builtin_parts(composite)
    if is_a(composite, weakref.ref):
        return {"()": composite()}
    if type(composite) in weakref.ProxyTypes:
        return {"()": _referent(composite)}
    if is_a(composite, functools.partial):
        return {"func": composite.func, "args": composite.args, "keywords": composite.keywords}
    if is_a(composite, types.FunctionType):
        cells = dict(zip(composite.__code__.co_freevars, composite.__closure__ or (), strict=True))
        defaults = {"__defaults__": composite.__defaults__, "__kwdefaults__": composite.__kwdefaults__}
        return defaults | cells | {f"__dict__[{name!r}]": method for name, method in _wrapped(composite).items()}
    return {"__func__": getattr(composite, "__func__", None), "__self__": composite.__self__}


def _wrapped(function: types.FunctionType) -> dict[str, Any]:
    """The bound methods that a decorator, such as ``torch.compile``, has noted on its wrapper."""
    return {name: value for name, value in vars(function).items() if is_a(value, types.MethodType)}


def compose(like: Any, items: list[Any]) -> Any:
    """The composite ``like`` with ``items`` for its `parts`."""
    if is_a(like, tuple):
        return tree.tuple_like(like, items)
    if is_a(like, weakref.ref):
        return weakref.ref(items[0])
    if type(like) in weakref.ProxyTypes:
        return weakref.proxy(items[0])
    if is_a(like, types.MethodType):
        return types.MethodType(*items)
    if is_a(like, types.BuiltinMethodType):
        return getattr(items[1], like.__name__)
    result: Any
    if is_a(like, functools.partial):
        result = functools.partial(items[0], *items[1], **items[2])
        vars(result).update(vars(like))
        return result
    end = 2 + len(like.__code__.co_freevars)
    result = types.FunctionType(like.__code__, like.__globals__, like.__name__, items[0], tuple(items[2:end]))
    result.__kwdefaults__ = items[1]
    vars(result).update(vars(like) | dict(zip(_wrapped(like), items[end:], strict=False)))
    return result
