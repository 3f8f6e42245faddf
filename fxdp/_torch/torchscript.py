"""Translating TorchScript's intermediate representation back into a Python function, which Dynamo can trace.

A node that has no translation becomes a call of `untranslated`. So it only matters if a trace reaches it.
"""

import functools
import keyword
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F

from fxdp._torch.names import declare, declare_attributes

declare("torch._C._dispatch_has_kernel torch._C.parse_schema torch.ops.prim.dtype")
for _owner, _names in {
    "Block": "inputs nodes outputs",
    "Graph": "inputs nodes outputs",
    "Node": "blocks inputs kind output outputs s schema",
    "ScriptFunction": "inlined_graph schema",
    "ScriptMethod": "inlined_graph owner schema",
    "ScriptModule": "getattr",
    "Value": "node toIValue type unique",
}.items():
    declare_attributes(f"torch._C.{_owner}", _names)

# As a part of fxdp, the translation is passed over in the report, which then names the line that calls the script.
_FILE = os.path.join(os.path.dirname(__file__), "<TorchScript>")

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "remainder": "%"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGIC = {"__and__": "&", "__or__": "|", "__xor__": "^"}
# Python for the operators that work on numbers, strings and containers.
_PLAIN = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_ARITHMETIC | _COMPARISONS | _LOGIC).items()},
    **{name: f"math.{name}({{all}})" for name in ("ceil", "exp", "floor", "log", "sqrt")},
    **{name: f"{name}({{all}})" for name in ("abs", "len", "list", "max", "min", "sum")},
    **{name: f"list({{0}}.{name}())" for name in ("items", "keys", "values")},
    **{name: f"{{0}}.{name}({{rest}})" for name in ("append", "extend", "format", "get", "insert", "pop")},
    "__contains__": "{1} in {0}",
    "__derive_index": "{1} + {0} * {2}",
    "__getitem__": "{0}[{1}]",
    "__is__": "{0} is {1}",
    "__isnot__": "{0} is not {1}",
    "__not__": "not {0}",
    "__range_length": "len(range({all}))",
    "_set_item": "{0}.__setitem__({rest})",
    "DictConstruct": "dict(zip([{all}][::2], [{all}][1::2]))",
    "dict": "dict({all})",
    "ListConstruct": "[{all}]",
    "ListUnpack": "{0}",
    "neg": "-{0}",
    "pow": "{type}({0} ** {1})",
    "slice": "{0}[{1}:{2}:{3}]",
    "TupleConstruct": "tuple([{all}])",
    "TupleIndex": "{0}[{1}]",
    "TupleUnpack": "{0}",
    "unchecked_cast": "{0}",
    "Uninitialized": "None",
}
# These also hold for tensors.
_GENERAL = {
    **{name: f"{{0}}.{name}()" for name in ("dim", "is_floating_point", "numel")},
    **{name: f"{{0}}.{name}" for name in ("data", "is_cpu", "is_cuda", "is_nested", "requires_grad")},
    **{name: _PLAIN[name] for name in ("__is__", "__isnot__", "len", "unchecked_cast")},
    **{name: _PLAIN[name] for name in ("DictConstruct", "ListConstruct", "TupleConstruct")},
    "Bool": "bool({0})",
    "device": "{0}.device",
    "dtype": "DTYPE_CODES[{0}.dtype]",
    "Float": "float({0})",
    "Int": "int({0})",
    "is_grad_enabled": "torch.is_grad_enabled()",
    "is_scripting": "True",
    "shape": "list({0}.shape)",
}
# fxdp's passes know these by their public names.
_PUBLIC = {
    "_convolution": "torch.convolution({0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}, {8})",
    "batch_norm": "F.batch_norm({0}, {3}, {4}, {1}, {2}, {5}, {6}, {7})",
    "gru": "torch.gru({all})",
    "lstm": "torch.lstm({all})",
}
# ``torch.jit.trace`` records arithmetic on sizes as operators on tensors. Here it becomes arithmetic on integers again.
_ON_SIZES = {
    "add": "{0} + {1} * {2}",
    "floor_divide": "{0} // {1}",
    "Int": "{0}",
    "IntImplicit": "{0}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "remainder": "{0} % {1}",
    "rsub": "{1} - {0} * {2}",
    "ScalarImplicit": "{0}",
    "sub": "{0} - {1} * {2}",
}
# The steps of ``with torch.no_grad()``. The variable of that object holds the mode to return to.
_NO_GRAD = {
    "prim::CreateObject": "pass",
    "prim::Enter": "{0} = torch.is_grad_enabled(); torch.set_grad_enabled(False)",
    "prim::Exit": "torch.set_grad_enabled({0})",
    "prim::SetAttr": "pass",
}
_CHANGES_CONTAINER = ("append", "extend", "insert", "pop", "_set_item")


class Translation(NamedTuple):
    """A TorchScript method or function in Python.

    Attributes:
        function: Takes the `state`, followed by the original arguments.
        paths: The attributes that it reads, each as the position of its owner in this list and its name there.
        constants: The values that cannot be written as Python source, such as tensors.
    """

    function: Callable
    paths: list[tuple[int, str]]
    constants: list[Any]

    def state(self, script: Any) -> list[Any]:
        """The present values of the attributes, followed by the constants."""
        values: list[Any] = [getattr(script, "owner", None)]
        for owner, name in self.paths:
            values.append(values[owner].getattr(name))
        return [None if isinstance(value, torch._C.ScriptModule) else value for value in values] + self.constants[::-1]


def untranslated(what: str) -> NoReturn:
    """Stands in the translation where it cannot go on. A trace ends when it meets this call."""
    raise NotImplementedError(what)


def translate(script: Any) -> Translation:
    """Translate a ``ScriptMethod`` or a ``ScriptFunction``."""
    graph = script.inlined_graph
    writer = _Writer(graph)
    source = writer.function(script.schema.arguments, isinstance(script, torch.ScriptMethod))
    return Translation(_compiled(source), writer.paths, writer.constants)


@functools.lru_cache(128)
def _compiled(source: str) -> Callable:
    """Layers with the same code get the same function, and so can share a trace."""
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bfloat16, torch.half]
    dtypes += [torch.float, torch.double, torch.cfloat, torch.cdouble]
    codes = {dtype: torch.ops.prim.dtype(torch.empty(0, dtype=dtype, device="cpu")) for dtype in dtypes}
    namespace = {"DTYPE_CODES": codes, "F": F, "math": math, "torch": torch, "untranslated": untranslated}
    exec(compile(source, _FILE, "exec"), namespace)
    return namespace["forward"]  # type: ignore[return-value]


class _Writer:
    """Writes the source of one graph's function. No text of the user's enters it except as a string or a parameter."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self.paths: list[tuple[int, str]] = []
        self.constants: list[Any] = []
        self._names: dict[int, str] = {}  # the Python for each value
        self._positions: dict[int, int] = {}  # of the attributes in the state
        self._integers: dict[int, str] = {}  # the Python for each tensor that only holds an integer
        self._shared_types: set[str] = set()  # of arguments and attributes, which Python and TorchScript copy

    def function(self, parameters: list[Any], is_method: bool) -> str:
        values = list(self._graph.inputs())
        if is_method:
            self._positions[values.pop(0).unique()], parameters = 0, parameters[1:]
        self._shared_types |= {str(value.type()) for value in values}
        header, names = ["state_", "/"], []
        for position, parameter in enumerate(parameters):
            is_usable = parameter.name.isidentifier() and not keyword.iskeyword(parameter.name)
            name = parameter.name if is_usable and parameter.name != "state_" else f"argument_{position}_"
            default = f"={_literal(parameter.default_value)}" if parameter.has_default_value() else ""
            header.append(name + default)
            names.append(name)
        # The body is a function of its own, so that a parameter cannot hide a name that the body uses.
        results = list(self._graph.outputs())
        inputs = ", ".join(["state", *map(self._name, values)])
        floats = [f"{self._name(v)} = float({self._name(v)})" for v in values if v.type().kind() == "FloatType"]
        body = [*floats, *self._block(self._graph), f"return {', '.join(map(self._name, results))}"]
        call = f"    return body_({', '.join(['state_', *names])})"
        return "\n".join([f"def body_({inputs}):", *_indented(body), f"def forward({', '.join(header)}):", call])

    def _name(self, value: Any) -> str:
        number = value.unique()
        if number in self._integers and number not in self._names:
            return f"torch.scalar_tensor({self._integers[number]}, dtype=torch.int64, device='cpu')"
        return self._names.setdefault(number, f"v{len(self._names)}")

    def _block(self, block: Any) -> list[str]:
        return [line for node in block.nodes() for line in self._node(node)]

    def _assign(self, targets: Any, values: Any) -> list[str]:
        left, right = ", ".join(map(self._name, targets)), ", ".join(map(self._name, values))
        return [f"{left} = {right}"] if left else []

    def _node(self, node: Any) -> Iterator[str]:
        kind, inputs, outputs = node.kind(), list(node.inputs()), list(node.outputs())
        if kind == "prim::Constant":
            yield f"{self._name(outputs[0])} = {self._constant(outputs[0])}"
        elif kind == "prim::GetAttr" and inputs[0].unique() in self._positions:
            if (path := (self._positions[inputs[0].unique()], node.s("name"))) not in self.paths:
                self.paths.append(path)
            position = self._positions[outputs[0].unique()] = self.paths.index(path) + 1
            self._names[outputs[0].unique()] = f"state[{position}]"
            self._shared_types.add(str(outputs[0].type()))
        elif kind in _NO_GRAD and _is_no_grad(owner := (inputs or outputs)[0]):
            yield _NO_GRAD[kind].format(self._name(owner))
        elif kind == "prim::If":
            for opening, block in zip((f"if {self._name(inputs[0])}:", "else:"), node.blocks(), strict=True):
                yield opening
                yield from _indented([*self._block(block), *self._assign(outputs, block.outputs()), "pass"])
        elif kind == "prim::Loop":
            yield from self._loop(next(node.blocks()), inputs, outputs)
        elif (size := self._on_sizes(kind.partition("::")[2], inputs)) is not None:
            name = f"n{len(self._integers)}_{len(self._names)}"
            (self._integers if _is_tensor(outputs[0]) else self._names)[outputs[0].unique()] = name
            yield f"{name} = {size}"
        else:
            expression = self._expression(node, inputs) or f"untranslated({kind!r})"
            targets = ", ".join(map(self._name, outputs)) + "," * kind.endswith("Unpack")
            yield f"{targets} = {expression}" if outputs else expression

    def _constant(self, value: Any) -> str:
        constant = None if value.type().kind() == "FunctionType" else value.toIValue()
        if isinstance(constant, torch.Tensor) and (constant.dim(), constant.dtype) == (0, torch.int64):
            self._integers[value.unique()] = f"({int(constant)})"
        if type(constant) in (type(None), bool, int, float, str, torch.device):
            return _literal(constant)
        self.constants.append(constant)
        self._shared_types.add(str(value.type()))
        return f"state[-{len(self.constants)}]"

    def _loop(self, block: Any, inputs: list[Any], outputs: list[Any]) -> Iterator[str]:
        limit, goes_on, *initial = inputs
        counter, *carried = block.inputs()
        goes_on_next, *carried_next = block.outputs()
        index = self._name(counter)
        yield from self._assign(carried, initial)
        yield f"{index}, {index}_goes_on = 0, {self._name(goes_on)}"
        yield f"while {index}_goes_on and {index} < {self._name(limit)}:"
        body = [*self._block(block), f"{index}_goes_on = {self._name(goes_on_next)}"]
        yield from _indented([*body, *self._assign(carried, carried_next), f"{index} += 1"])
        yield from self._assign(outputs, carried)

    def _on_sizes(self, name: str, inputs: list[Any]) -> str | None:
        """The Python for this operator, if it only computes with integers that are held in tensors."""
        if name == "NumToTensor":
            return self._name(inputs[0]) if inputs[0].type().kind() == "IntType" else None
        if name == "div" and len(inputs) == 3 and inputs[2].toIValue() in ("floor", "trunc"):
            is_floor = inputs[2].toIValue() == "floor"
            template, inputs = (
                "{0} // {1}" if is_floor else "{0} // {1} if {0} * {1} >= 0 else -(-{0} // {1})",
                inputs[:2],
            )
        else:
            template = _ON_SIZES.get(name, "")
        is_known = (value.unique() in self._integers or value.type().kind() == "IntType" for value in inputs)
        if not (template and inputs[0].unique() in self._integers and all(is_known)):
            return None
        return template.format(*(self._integers.get(value.unique()) or self._name(value) for value in inputs))

    def _expression(self, node: Any, inputs: list[Any]) -> str | None:
        space, _, name = node.kind().partition("::")
        args = list(map(self._name, inputs))
        if space not in ("aten", "prim"):
            return self._operator(node, args)
        if name in _CHANGES_CONTAINER and any(str(inputs[0].type()) in shared for shared in self._shared_types):
            return None
        if name == "TupleConstruct" and not node.output().type().annotation_str.startswith("Tuple["):
            return None  # a named tuple
        if name.endswith("_") and not name.endswith("__") and inputs[0].unique() in self._integers:
            return None
        if name == "size":
            return f"{args[0]}.size({args[1]})" if len(args) > 1 else f"list({args[0]}.shape)"
        if name in _GENERAL and not (name == "device" and not _is_tensor(inputs[0])):
            template = _GENERAL[name]
        elif name in _PUBLIC:
            template = _PUBLIC[name]
        elif (operator := self._operator(node, args)) is not None:
            return operator
        elif name in _PLAIN and (name in (*_CHANGES_CONTAINER, "get") or not any(map(_is_tensor, inputs))):
            template = _PLAIN[name]
        else:
            return None
        kind = "int" if name == "pow" and node.output().type().kind() == "IntType" else "float"
        return template.format(*args, all=", ".join(args), rest=", ".join(args[1:]), type=kind)

    def _operator(self, node: Any, args: list[str]) -> str | None:
        """A call of the dispatcher's operator; ``None`` for one that only TorchScript's interpreter has."""
        if "->" not in node.schema():
            return None
        schema = torch._C.parse_schema(node.schema())
        if not torch._C._dispatch_has_kernel(".".join(filter(None, (schema.name, schema.overload_name)))):
            return None
        given = (
            f"{own.name}={arg}" if own.kwarg_only else arg for own, arg in zip(schema.arguments, args, strict=True)
        )
        return f"torch.ops.{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}({', '.join(given)})"


def _is_tensor(value: Any) -> bool:
    return value.type().kind() == "TensorType"


def _is_no_grad(value: Any) -> bool:
    return str(value.type()).endswith(".no_grad") and "torch.autograd" in str(value.type())


def _literal(value: Any) -> str:
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, float):
        return f"({value!r})" if math.isfinite(value) else f"float({str(value)!r})"
    if isinstance(value, (list, tuple)):
        return f"{type(value).__name__}([{', '.join(map(_literal, value))}])"
    if value is None or isinstance(value, (bool, int, str)):
        return repr(value)
    raise NotImplementedError(f"a default of type {type(value).__name__}")


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
