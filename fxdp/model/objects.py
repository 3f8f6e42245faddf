"""Taking Python objects apart and putting copies together: the kinds of object among a model's references.

A *holder* can be edited in place: a dict, list, deque, set or closure cell, or an object with slots. A *composite*
is made whole from its parts: a tuple, function, bound method, partial or weak reference. Any other object that is
not opaque is a shell around its ``__dict__``.
"""

import argparse
import enum
import functools
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxdp.devices.subclasses import is_wrapper

ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size)
CONTAINERS = (dict, list, deque, set)
CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial)

ABSENT: Any = object()  # the value of an entry that a holder lacks

LARGEST_CONTAINER = 10_000  # anything longer is data, and is neither walked nor copied
_DEEPEST_DATA = 8
_SHARED_CLASSES = (
    type,
    enum.Enum,
    torch.optim.Optimizer,
    torch.utils.data.Dataset,
    torch.utils.data.DataLoader,
    torch.jit.ScriptModule,
)


def is_opaque(value: Any) -> bool:
    """Whether all replicas share ``value`` as it is: numbers, code, resources such as locks and files, and data."""
    if type(value) in weakref.ProxyTypes:  # first, as it passes for what it stands for
        return not isinstance(_referent(value), nn.Module)
    if isinstance(value, (*ATOMS, *_SHARED_CLASSES)):
        return True
    if isinstance(value, (Tensor, nn.Module, types.MethodType, functools.partial)):
        return False
    if isinstance(value, (*CONTAINERS, tuple)):
        return len(value) > LARGEST_CONTAINER
    if isinstance(value, types.FunctionType):
        return getattr(sys.modules.get(value.__module__), value.__name__, None) is value
    if isinstance(value, types.BuiltinMethodType):
        return not isinstance(value.__self__, (Tensor, *CONTAINERS))
    if isinstance(value, weakref.ref):
        return not isinstance(value(), nn.Module)
    return not isinstance(value, types.CellType) and not _is_plain_class(value.__class__)


def _referent(proxy: Any) -> Any:
    try:
        return proxy.__sizeof__.__self__
    except (ReferenceError, AttributeError):  # it is gone, or a class
        return None


def is_bulk(value: Any, sizes: dict[int, int]) -> bool:
    """Whether ``value`` is data that is nested rather than long, as a list of lists is. ``sizes`` is a memo."""
    return isinstance(value, (*CONTAINERS, tuple)) and _size(value, sizes, _DEEPEST_DATA) > LARGEST_CONTAINER


def _size(value: Any, sizes: dict[int, int], depth: int) -> int:
    """The entries within ``value``, apart from those in parts that are bulk themselves. Counting stops early."""
    if not depth or is_opaque(value) or isinstance(value, (Tensor, nn.Module, *CALLABLES)):
        return 0
    if id(value) not in sizes:
        held = value if isinstance(value, (*CONTAINERS, tuple)) else attributes(value) or ()
        total = sizes[id(value)] = len(held)
        for part in held.values() if isinstance(held, dict) else held:
            size = _size(part, sizes, depth - 1)
            total += size * (size <= LARGEST_CONTAINER)
            if total > LARGEST_CONTAINER:
                break
        sizes[id(value)] = total
    return sizes[id(value)]


@functools.lru_cache(maxsize=1024)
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


@functools.lru_cache(maxsize=1024)
def slots(kind: Any) -> tuple[str, ...]:
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(name for names in declared for name, item in names.items() if type(item) is types.MemberDescriptorType)


def is_holder(value: Any) -> bool:
    return isinstance(value, (*CONTAINERS, types.CellType)) or (
        not is_composite(value) and bool(slots(value.__class__))
    )


def is_composite(value: Any) -> bool:
    return isinstance(value, (tuple, weakref.ref, *weakref.ProxyTypes, *CALLABLES))


def attributes(value: Any) -> dict[str, Any] | None:
    """The ``__dict__`` of a shell, a tensor, or a subclass of a container."""
    if is_composite(value) or (isinstance(value, Tensor) and is_wrapper(value)) or type(value) is OrderedDict:
        return None
    return vars(value) if type(value).__dictoffset__ else None


def entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(_base(holder).items(holder))
    if isinstance(holder, CONTAINERS):
        return dict(enumerate(holder))
    names = ("cell_contents",) if isinstance(holder, types.CellType) else slots(holder.__class__)
    found = {}
    for name in names:
        try:
            found[name] = object.__getattribute__(holder, name)
        except (AttributeError, ValueError):  # not assigned yet
            continue
    return found


def reachable(value: Any, is_code: Callable[[Any], bool], seen: set[int]) -> Iterator[Any]:
    """Yield the tensors and holders within ``value``, without entering modules or what ``is_code`` accepts."""
    if id(value) in seen or is_opaque(value) or isinstance(value, nn.Module) or is_code(value):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
        return
    held = list(value) if isinstance(value, tuple) else [attributes(value)]
    if is_holder(value):
        yield value
        held += entries(value).values()
    for part in held:
        yield from reachable(part, is_code, seen)


def _base(holder: Any) -> Any:
    """The built-in class of a container, whose methods serve where a subclass forbids or redefines edits."""
    return next(kind for kind in (OrderedDict, *CONTAINERS) if isinstance(holder, kind))


def fill(holder: Any, items: dict[Any, Any]) -> None:
    if not isinstance(holder, CONTAINERS):
        for name in entries(holder).keys() - items.keys():
            object.__delattr__(holder, name)
        for name, item in items.items():
            object.__setattr__(holder, name, item)
        return
    base = _base(holder)
    base.clear(holder)
    if isinstance(holder, dict):
        for key, item in items.items():
            base.__setitem__(holder, key, item)
    else:
        getattr(base, "update" if base is set else "extend")(holder, items.values())


def put(holder: Any, key: Any, value: Any) -> None:
    """Set one entry of a dict, list, cell or object with slots; `ABSENT` deletes it."""
    base = _base(holder) if isinstance(holder, CONTAINERS) else None
    if value is not ABSENT:
        (base.__setitem__ if base else object.__setattr__)(holder, key, value)
    elif key in entries(holder):
        (base.__delitem__ if base else object.__delattr__)(holder, key)


def shell(value: Any) -> Any:
    """An empty object of the type of ``value``, made without running its code."""
    if isinstance(value, (types.CellType, types.SimpleNamespace)):
        return type(value)()
    empty = (_base(value) if isinstance(value, CONTAINERS) else object).__new__(type(value))
    if isinstance(value, defaultdict):
        empty.default_factory = value.default_factory
    elif isinstance(value, deque):
        deque.__init__(empty, (), value.maxlen)
    return empty


def parts(composite: Any) -> dict[Any, Any]:
    if isinstance(composite, tuple):
        return dict(enumerate(composite))
    if isinstance(composite, weakref.ref):
        return {"()": composite()}
    if type(composite) in weakref.ProxyTypes:
        return {"()": _referent(composite)}
    if isinstance(composite, functools.partial):
        return {"func": composite.func, "args": composite.args, "keywords": composite.keywords}
    if isinstance(composite, types.FunctionType):
        cells = dict(zip(composite.__code__.co_freevars, composite.__closure__ or (), strict=True))
        defaults = {"__defaults__": composite.__defaults__, "__kwdefaults__": composite.__kwdefaults__}
        return defaults | cells | {f"__dict__[{name!r}]": method for name, method in _wrapped(composite).items()}
    return {"__func__": getattr(composite, "__func__", None), "__self__": composite.__self__}


def _wrapped(function: types.FunctionType) -> dict[str, Any]:
    """The bound methods that a decorator, such as ``torch.compile``, has noted on its wrapper."""
    return {name: value for name, value in vars(function).items() if isinstance(value, types.MethodType)}


def compose(like: Any, items: list[Any]) -> Any:
    """The composite ``like`` with ``items`` for its `parts`."""
    if isinstance(like, tuple):
        return getattr(type(like), "_make", type(like))(items)
    if isinstance(like, weakref.ref):
        return weakref.ref(items[0])
    if type(like) in weakref.ProxyTypes:
        return weakref.proxy(items[0])
    if isinstance(like, types.MethodType):
        return types.MethodType(*items)
    if isinstance(like, types.BuiltinMethodType):
        return getattr(items[1], like.__name__)
    result: Any
    if isinstance(like, functools.partial):
        result = functools.partial(items[0], *items[1], **items[2])
        vars(result).update(vars(like))
        return result
    end = 2 + len(like.__code__.co_freevars)
    result = types.FunctionType(like.__code__, like.__globals__, like.__name__, items[0], tuple(items[2:end]))
    result.__kwdefaults__ = items[1]
    vars(result).update(vars(like) | dict(zip(_wrapped(like), items[end:], strict=False)))
    return result
