"""A function in the role of a model, whose children are the modules that the function reaches."""

import dis
import functools
import inspect
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, cast

from torch import nn

from fxdp import _torch, tree
from fxdp.model import objects
from fxdp.tree import is_a

_DEEPEST = 4  # steps from the function to a module, as in ``helper``, ``trainer``, ``.models``, ``["teacher"]``
_LONGEST = 64  # a longer container is data


class Function(nn.Module):
    """Plays a model whose ``forward`` is ``function``. It has no children until `adopt` names them."""

    def __init__(self, function: Callable) -> None:
        super().__init__()
        vars(self)["function"] = function
        self.is_running = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Not by way of ``nn.Module``, whose global hooks would see a call that the user did not make."""
        return self.function(*args, **kwargs)  # type: ignore[operator]

    @property
    def forward(self) -> Callable:  # type: ignore[override]
        return vars(self)["function"]

    @property  # type: ignore[override]
    def training(self) -> tuple[bool, ...]:
        """Calls are of one kind only if each of the modules is in the same mode."""
        return tuple(module.training for module in self.children())

    @training.setter
    def training(self, mode: bool) -> None:
        """The modes are the modules'."""

    def adopt(self, modules: Mapping[str, nn.Module]) -> None:
        _torch.replace_children(self, dict(modules))

    def holding(self, modules: Mapping[str, nn.Module]) -> AbstractContextManager:
        """Adopt ``modules`` for one call. Afterwards the report can still name them, but they are not kept alive."""
        outer = dict(self.named_children()) if self.is_running else None  # the function may call itself
        self.adopt(modules)
        self.is_running = True
        (stack := ExitStack()).callback(self._leave, outer)
        return stack

    def _leave(self, outer: dict[str, nn.Module] | None) -> None:
        self.is_running = outer is not None
        children = weakref.WeakValueDictionary(self.named_children()) if outer is None else outer
        _torch.replace_children(self, cast(dict, children))


def reached_modules(function: Callable, arguments: Mapping[str, Any]) -> dict[str, nn.Module]:
    """The modules that ``function`` gets or names, by the user's name for each. They are for placing and reporting.

    One that is missed is spread all the same, since calls are followed as they happen.
    """
    found: dict[str, nn.Module] = {}
    pending = deque([("", function, 0), *((name, value, 1) for name, value in arguments.items())])
    seen: dict[int, Any] = {}
    attributes = {"__call__"}  # those that the code seen so far reads
    package = _package(function)
    while pending:
        name, value, depth = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if is_a(value, nn.Module):
            found[name if name not in found else f"{name} ({len(found) + 1})"] = cast(nn.Module, value)
        elif depth < _DEEPEST:
            if is_a(value, types.FunctionType):
                attributes.update(names_in(value.__code__))
            for path, part, is_step in _members(name, value, attributes, package):
                (pending.append if is_step else pending.appendleft)((path, part, depth + is_step))
    return found


def leads_to_modules(function: Callable, argument: Any) -> bool:
    """Whether ``function`` reaches more modules with ``argument`` than without."""
    return len(reached_modules(function, {"argument": argument})) > len(reached_modules(function, {}))


def _members(name: str, value: Any, attributes: set[str], package: str) -> Iterator[tuple[str, Any, bool]]:
    """What ``value`` leads to: its name, itself, and whether that is a step further or only the inside of a wrapper."""
    if is_a(value, types.MethodType):
        yield name.rpartition(".")[0] or "self", value.__self__, True
        yield name, value.__func__, False
    elif is_a(value, functools.partial):
        yield from ((key, part, True) for key, part in named_arguments(value.func, value.args, value.keywords).items())
        yield name, value.func, False
    elif is_a(value, types.FunctionType):
        if (inner := getattr(value, "__wrapped__", None)) is not None:
            yield name, inner, False
        if _package(value) == package:  # a library's own functions hold none of the user's models
            yield from ((key, part, True) for key, part in _variables(value).items())
    elif is_a(value, (list, tuple, dict)):
        items = tree.builtin_parts(value).items() if objects.size_of(value) <= _LONGEST else ()
        yield from ((f"{name}[{objects.label(key)}]", part, True) for key, part in items)
    elif not is_a(value, (type, types.ModuleType)) and (own := tree.own_attributes(value)):
        if is_a(own.get("_model"), Function):  # a parallel function, whose own modules are fxdp's
            yield name, own["__wrapped__"], False
            return
        _add_those_of_methods(attributes, type(value))
        yield from ((f"{name or 'self'}.{key}", part, True) for key, part in own.items() if key in attributes)


def _add_those_of_methods(attributes: set[str], kind: type) -> None:
    """The attributes that are read by the methods of ``kind`` among ``attributes``, and by those that they call."""
    members = (member for base in kind.__mro__ for member in vars(base).items())
    methods = [(name, method.__code__) for name, method in members if is_a(method, types.FunctionType)]
    while new := {read for name, code in methods if name in attributes for read in names_in(code)} - attributes:
        attributes |= new


def named_arguments(function: Callable, args: tuple, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = code.co_varnames[inspect.ismethod(function) : code.co_argcount] if code else ()
    return {names[n] if n < len(names) else f"args[{n}]": value for n, value in enumerate(args)} | dict(kwargs)


def _variables(function: types.FunctionType) -> dict[str, Any]:
    """The globals that ``function`` reads, its closure and its defaults."""
    code, defaults = function.__code__, function.__defaults__ or ()
    found = {name: function.__globals__[name] for name in _globals_in(code) if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    found |= zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
    return found | (function.__kwdefaults__ or {})


@functools.lru_cache(maxsize=256)
def names_in(code: types.CodeType) -> frozenset[str]:
    """All names that ``code`` and the functions within it use, attributes included."""
    return frozenset(name for own in code_within(code) for name in own.co_names)


@functools.lru_cache(maxsize=256)
def _globals_in(code: types.CodeType) -> tuple[str, ...]:
    steps = (step for own in code_within(code) for step in dis.get_instructions(own))
    return tuple(step.argval for step in steps if step.opname == "LOAD_GLOBAL")


def code_within(code: types.CodeType) -> list[types.CodeType]:
    """``code``, and that of the functions which it defines at any depth."""
    return [code, *(own for inner in code.co_consts if is_a(inner, types.CodeType) for own in code_within(inner))]


def _package(function: Any) -> str:
    while is_a(function, functools.partial):
        function = function.func
    return str(getattr(function, "__module__", "")).partition(".")[0]
