"""`per_sample`, and the declarations that it has recorded."""

import inspect
import keyword
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import nn

from fxdp import _torch, tree
from fxdp.errors import FxdpError

Target = TypeVar("Target")
InDims = Mapping[str, int | None] | Sequence[int | None] | int
OutDims = Mapping[str, int | None] | Sequence[int | None] | int

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(eq=False)
class Declaration:
    """What is known about one target.

    Attributes:
        name: What the report calls it.
        function: Calls the target. For a module class it is ``forward``, whose first argument is the module.
        signature: That of ``function``.
        in_dims: The batch axis of each argument that has one, by the parameter's name.
        replacement: A function that fxdp calls and traces in the target's place. It may return
            ``NotImplemented`` to leave a call as it is. There are no ``in_dims`` then.
        fake: Gives the results for fake tensors, from the same arguments, so that no probe is needed.
        multiply_adds: Counts the work from the same arguments, of which it may read the shapes alone.
        is_replayable: Whether a CUDA graph can hold it, since it never waits for the device or reads the host.
        is_traced: A trace looks into it as usual, so the declaration only makes it an island of an opened model.
        is_ordinary: It calls only light torch functions, on the device of its arguments, and never touches ``.data``.
            So an opened model need not intercept them, which would cost the host more than some of them do.
        is_for_pipelines: Only a pipeline's trace uses it, and looks into the code as usual where it cannot.
        applies_to: Says from the graph's nodes for the positional arguments whether a trace uses the declaration.
        context: Makes the context in which it runs on a shard.
        probes: What each probe has found, by the kind of call.
        is_irregular: Whether a result has had another shape than a probe at other sizes led fxdp to expect.
    """

    target: Any
    name: str
    function: Callable
    signature: inspect.Signature
    in_dims: dict[str, int] = field(default_factory=dict)
    out_dims: Any = 0
    replacement: Callable | None = None
    fake: Callable | None = None
    multiply_adds: Callable | None = None
    is_replayable: bool = False
    is_traced: bool = False
    is_ordinary: bool = False
    is_for_pipelines: bool = False
    applies_to: Callable[..., bool] | None = None
    context: Callable[[], AbstractContextManager] = nullcontext
    probes: dict[Any, Any] = field(default_factory=dict)
    is_irregular: bool = False

    def __post_init__(self) -> None:
        function = self.function

        def run(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        run.__name__ = self.name
        self.run = run  # a trace knows it by its identity, whatever kind the target is

    @property
    def is_operator(self) -> bool:
        return _torch.operator_overloads(self.target) is not None

    def axes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int | str, tuple[str, int | None]]:
        """The name and the declared axis of each argument, by its position or its keyword."""
        parameters = self.signature.parameters.values()
        positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        rest = {p.kind: p.name for p in parameters if p.kind in _VARIADIC}
        found: dict[int | str, tuple[str, int | None]] = {}
        for index in range(len(args)):
            name = positional[index] if index < len(positional) else rest.get(_VARIADIC[0], "")
            own = f"{name}[{index - len(positional)}]" if index >= len(positional) else name
            found[index] = own, self.in_dims.get(own, self.in_dims.get(name))
        for name in kwargs:
            shared = None if name in self.signature.parameters else self.in_dims.get(rest.get(_VARIADIC[1], ""))
            found[name] = name, self.in_dims.get(name, shared)
        return found


_by_target: dict[int, Declaration] = {}
_by_callee: dict[int, tuple[Any, Declaration]] = {}  # it holds the callee, so that no id recurs
_revision = 0


def per_sample(target: Target, in_dims: InDims, out_dims: OutDims = 0) -> Target:
    """Declare that code which fxdp cannot look into treats the samples of a batch apart.

    fxdp then runs it once per shard, as it is, and sums the gradients of the arguments that go whole to every
    device. The declaration holds for the rest of the process. `fxdp.check` exposes one that is false.

    Args:
        target: An operator from ``torch.ops`` or ``torch.library.custom_op``, a subclass of
            ``torch.autograd.Function``, a Python function, or a subclass of ``nn.Module``.
        in_dims: The batch axis of each argument, as a dict by name or a tuple by position. An argument that is left
            out or has ``None`` goes whole to every device. One integer is the axis of every argument.
        out_dims: The batch axis of every result, or a tuple or a dict with the axis of each.

    Returns:
        ``target`` itself.

    Raises:
        FxdpError: If the target is of another kind, or the axes do not fit it. Nothing is declared then.

    Example:
        >>> fxdp.per_sample(torch.ops.mylib.scan, in_dims={"x": 0, "weight": None})
    """
    declare(target, in_dims, out_dims)
    return target


def declare(target: Any, in_dims: InDims, out_dims: OutDims = 0, **facts: Any) -> None:
    """`per_sample` for fxdp's own declarations, which may state further attributes of a `Declaration`."""
    declaration = Declaration(target, *_describe(target), out_dims=out_dims, **facts)
    declaration.in_dims = _checked_in_dims(declaration, in_dims)
    _check_out_dims(declaration)
    _record(declaration)


def replace(target: Any, replacement: Callable, **facts: Any) -> None:
    """Have fxdp call and trace ``replacement`` for ``target``, to put the arguments into a form that can be split."""
    _record(Declaration(target, *_describe(target), replacement=replacement, **facts))


def declare_ordinary(target: Any) -> None:
    """Declare nothing about ``target`` but that it is ordinary, as `Declaration` defines that."""
    _record(Declaration(target, *_describe(target), is_traced=True, is_ordinary=True))


def declarations() -> list[Declaration]:
    """Those that hold for plain Python too."""
    return [own for own in _by_target.values() if not own.is_for_pipelines]


def declaration_of(callee: Any, first_type: Any = None) -> Declaration | None:
    """The declaration of what is being called, whose first argument has the type ``first_type``."""
    if found := _by_callee.get(id(callee)):
        return found[1]
    kinds = getattr(first_type, "__mro__", ()) if isinstance(callee, FunctionType) else ()
    declared = (_by_target.get(id(kind)) for kind in kinds if issubclass(kind, nn.Module))
    return next((own for own in declared if own and own.function is callee), None)


def is_declared_forward(callee: Any) -> bool:
    return isinstance(callee, FunctionType) and any(own.function is callee for own in _by_target.values())


def declaration_of_class(kind: Any) -> Declaration | None:
    return _by_target.get(id(kind))


def revision() -> int:
    """A number that changes whenever earlier traces may no longer agree with the declarations."""
    return _revision


def outdate_traces() -> None:
    global _revision
    _revision += 1


def _record(declaration: Declaration) -> None:
    target = declaration.target
    _by_target[id(target)] = declaration
    callees = _torch.operator_callees(target) if declaration.is_operator else [target]
    for callee in (declaration.run, *(() if isinstance(target, type) else callees)):
        _by_callee[id(callee)] = callee, declaration
    outdate_traces()


def _describe(target: Any) -> tuple[str, Callable, inspect.Signature]:
    """The name of ``target``, the function that calls it, and that function's signature."""
    if overloads := _torch.operator_overloads(target):
        schemas = [_torch.schema(overload) for overload in overloads]
        names = [[argument.name for argument in schema.arguments] for schema in schemas]
        if any(own != max(names, key=len)[: len(own)] for own in names):
            raise FxdpError(
                f"The overloads of {schemas[0].name} take different arguments. Declare each by itself, as in "
                f"fxdp.per_sample(torch.ops.{overloads[0]}, ...)."
            )
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name + "_" * keyword.iskeyword(name), kind) for name in max(names, key=len)]
        return schemas[0].name, target, inspect.Signature(parameters)
    if isinstance(target, type) and issubclass(target, torch.autograd.Function):
        signature = inspect.signature(target.forward)
        parameters = list(signature.parameters.values())
        takes_context = target.setup_context is torch.autograd.Function.setup_context
        skipped = takes_context and bool(parameters) and parameters[0].kind not in _VARIADIC
        return target.__name__, target.apply, signature.replace(parameters=parameters[skipped:])
    if isinstance(target, type) and issubclass(target, nn.Module):
        if target.forward is nn.Module.forward or not isinstance(target.forward, FunctionType):
            raise FxdpError(f"{target.__name__} has no forward method, so fxdp.per_sample has nothing to declare.")
        return target.__name__, target.forward, inspect.signature(target.forward)
    if isinstance(target, FunctionType):
        return target.__name__, target, inspect.signature(target)
    owner = getattr(target, "__self__", target)
    if isinstance(owner, nn.Module) or (isinstance(owner, type) and issubclass(owner, torch.autograd.Function)):
        fix = f"Pass the class, {getattr(owner, '__name__', type(owner).__name__)}."
    else:
        fix = "Call it in a Python function of your own, and declare that." if callable(target) else ""
    raise FxdpError(
        "fxdp.per_sample takes an operator, a subclass of torch.autograd.Function, a Python function or a subclass "
        f"of nn.Module, but its target is of type {type(target).__name__}. {fix}".strip()
    )


def _checked_in_dims(declaration: Declaration, given: Any) -> dict[str, int]:
    subject, parameters = f"in_dims of {declaration.name}", dict(declaration.signature.parameters)
    is_method = isinstance(declaration.target, type) and issubclass(declaration.target, nn.Module)
    skipped = is_method and next(iter(parameters.values())).kind not in _VARIADIC
    names = list(parameters)[skipped:]
    kinds = {parameter.kind for parameter in parameters.values()}
    if _is_axis(given):
        given = dict.fromkeys(names, given)
    elif isinstance(given, (list, tuple)):
        placed = declaration.axes(range(is_method + len(given)), {})
        if any(name.startswith("[") for name, _ in placed.values()):
            raise FxdpError(f"{subject} has {len(given)} entries, but its arguments are {', '.join(names) or 'none'}.")
        given = {placed[is_method + index][0]: axis for index, axis in enumerate(given)}
    elif not isinstance(given, Mapping):
        raise FxdpError(f"{subject} must be a dict such as {{'x': 0}}, a tuple or an integer, but it is {given!r}.")
    elif unknown := [
        name for name in given if name not in names and not (isinstance(name, str) and _VARIADIC[1] in kinds)
    ]:
        raise FxdpError(f"{subject} names {unknown[0]!r}, but its arguments are {', '.join(names) or 'none'}.")
    for name, axis in given.items():
        if axis is not None and not _is_axis(axis):
            raise FxdpError(f"{subject} gives {axis!r} for {name}. Give the batch axis as an integer, or None.")
    if all(axis is None for axis in given.values()):
        raise FxdpError(f"{subject} gives no argument a batch axis. Give at least one, as in {{'x': 0}}.")
    return {name: axis for name, axis in given.items() if axis is not None}


def _check_out_dims(declaration: Declaration) -> None:
    given = declaration.out_dims
    axes = [axis for _, axis in tree.leaves(given)]
    if not any(map(_is_axis, axes)) or not all(axis is None or _is_axis(axis) for axis in axes):
        raise FxdpError(
            f"out_dims of {declaration.name} must be the batch axis of its results, as an integer or as a tuple or "
            f"a dict of integers, but it is {given!r}."
        )


def _is_axis(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)
