"""Reading the objects that stand for Python values while Dynamo traces. Dynamo calls them variable trackers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from fxdp._torch.names import declare, declare_attributes

_VARIABLES = "torch._dynamo.variables"
for _kind, _names in {
    "VariableTracker": """
        as_python_constant build call_function is_python_constant mutation_type python_type realize source unwrap
    """,
    "ConstantVariable": "value",
    "ConstDictVariable": "items keys_as_python_constant",
    "GetAttrVariable": "name obj",
    "LazyVariableTracker": "is_realized peek_value",
    "ListVariable": "items",
    "TupleVariable": "items",
    "UserDefinedObjectVariable": "value",
    "UserFunctionVariable": "fn",
    "functions.FunctoolsPartialVariable": "args func keywords",
    "functions.WrapperUserFunctionVariable": "wrapper_obj",
    "misc.AutogradFunctionVariable": "fn_cls",
    "tensor.SymNodeVariable": "proxy",
    "tensor.TensorVariable": "proxy requires_grad",
}.items():
    declare_attributes(f"{_VARIABLES}.{_kind}", _names)
declare(
    """
    torch._dynamo.variables.base.AttributeMutationExisting
    torch._dynamo.variables.base.ValueMutationExisting
    """
)
declare_attributes("torch._guards.Source", "make_guard name")
if torch.__version__ >= "2.16":  # earlier releases call these parts of a bound method ``name``, ``fn`` and ``obj``
    declare_attributes(f"{_VARIABLES}.misc.CallMethodVariable", "method_name obj")
    declare_attributes(f"{_VARIABLES}.UserMethodVariable", "im_func im_self")

Variable = Any  # Dynamo's stand-in for one Python value

UNKNOWN: Any = object()
_HOLDERS = ("wrapper_obj", "fn_cls", "im_func", "fn", "value")  # where each kind of variable keeps its object


def python_object(variable: Variable) -> Any:
    """The existing object that ``variable`` stands for, else `UNKNOWN`. Nothing is guarded."""
    parts = vars(variable.realize())
    found = next((parts[name] for name in _HOLDERS if name in parts), UNKNOWN)
    return python_object(found) if is_variable(found) else found


def peek(variable: Variable) -> Any:
    """`python_object`, without making Dynamo wrap and guard a value that it has not looked at yet."""
    is_lazy = type(variable) is torch._dynamo.variables.LazyVariableTracker and not variable.is_realized()
    return variable.peek_value() if is_lazy else vars(variable.unwrap()).get("value", UNKNOWN)


def is_variable(value: Any) -> bool:
    return issubclass(type(value), torch._dynamo.variables.VariableTracker)


def node_of(variable: Variable) -> fx.Node | None:
    proxy = vars(variable.realize()).get("proxy")
    return proxy.node if isinstance(proxy, fx.Proxy) else None


def constant_value(variable: Variable) -> Any:
    """The value of ``variable`` if that is the same in every call that the guards admit, else `UNKNOWN`."""
    return variable.as_python_constant() if variable.is_python_constant() else UNKNOWN


def example_of(variable: Variable) -> Any:
    """The fake tensor or the symbolic number behind ``variable``, else ``None``."""
    return None if (node := node_of(variable)) is None else node.meta.get("example_value")


def items_of(variable: Variable) -> list[Variable] | None:
    """The entries of a list or a tuple, or the values of a dict; ``None`` for anything else."""
    items = vars(variable.realize()).get("items")
    return list(items.values()) if isinstance(items, dict) else items if isinstance(items, list) else None


def tensors_of(variable: Variable) -> Iterator[Tensor]:
    if isinstance(example := example_of(variable), Tensor):
        yield example
    for item in items_of(variable) or ():
        yield from tensors_of(item)


def existing_objects_in(variable: Variable) -> Iterator[Any]:
    """The existing object behind ``variable``, or those in it if it is a list or a tuple. Nothing is guarded."""
    if isinstance(items := vars(variable.unwrap()).get("items"), list):
        for item in items:
            yield from existing_objects_in(item)
    elif variable.source is not None:
        value = peek(variable)
        value = python_object(variable) if value is UNKNOWN else value
        yield from value if type(value) in (list, tuple) else () if value is UNKNOWN else [value]


def is_preexisting(variable: Variable) -> bool:
    """Whether the object behind ``variable`` was there before the traced call."""
    return variable.source is not None


def tuple_of(items: list[Variable]) -> Variable:
    return torch._dynamo.variables.TupleVariable(items)


def rebind(tensor: Variable, value: Variable) -> None:
    """Make every name of ``tensor`` mean ``value`` from here on."""
    tensor.proxy, tensor.requires_grad = value.proxy, value.requires_grad


def existed_before(variable: Variable) -> bool:
    """Whether Dynamo tracks changes to ``variable`` as changes to an object that the trace did not make."""
    kinds = torch._dynamo.variables.base
    return isinstance(variable.mutation_type, (kinds.AttributeMutationExisting, kinds.ValueMutationExisting))


def expression_of(source: Any) -> str:
    """The Python expression by which guards find a value. ``L`` and ``G`` are the traced arguments and globals."""
    try:
        return source.name() if callable(source.name) else source.name
    except NotImplementedError:  # as for the stack of torch function modes, which no expression reaches
        return ""


def has_value(variable: Variable, value: Any, attributes: dict[Variable, dict[str, Variable]]) -> bool:
    """Whether ``variable`` is known to equal ``value`` in the call that is being traced.

    Args:
        attributes: What the trace has assigned to each object.
    """
    variable = variable.realize()
    if isinstance(example := example_of(variable), (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return not isinstance(value, Tensor) and example.node.hint == value
    if python_object(variable) is value:
        return True
    if example is not None or variable.python_type() is not type(value):
        return False
    if variable.is_python_constant():
        return variable.as_python_constant() == value
    if isinstance(value, (list, tuple)):
        parts, others = items_of(variable), list(value)
    elif isinstance(value, dict) and isinstance(variable, torch._dynamo.variables.ConstDictVariable):
        parts = items_of(variable) if _constant_keys(variable) == list(value) else None
        others = list(value.values())
    elif not is_preexisting(variable) and list(stored := attributes.get(variable, {})) == list(_attributes(value)):
        parts, others = list(stored.values()) or None, list(_attributes(value).values())
    else:
        return False
    if parts is None or len(parts) != len(others):
        return False
    return all(has_value(part, other, attributes) for part, other in zip(parts, others, strict=True))


def _constant_keys(table: Variable) -> list[Any] | None:
    try:
        return list(table.keys_as_python_constant())
    except NotImplementedError:
        return None


def _attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})
