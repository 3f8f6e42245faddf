"""Adding to a trace, for one module, the nodes and the guards that Dynamo has made for a like one."""

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import takewhile
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdp._torch.eager import storage_id
from fxdp._torch.fakes import BlankLayout, blank_layout, kind_of_arguments
from fxdp._torch.interpreter import TracedCall, finder_of_source
from fxdp._torch.names import declare, declare_attributes
from fxdp._torch.shortcuts import modes_of
from fxdp._torch.variables import UNKNOWN, Variable, example_of, existed_before, expression_of, node_of, python_object

declare(
    """
    torch._dynamo.variables.UnspecializedNNModuleVariable
    torch._dynamo.variables.builder.handle_traced_output
    torch._dynamo.variables.nn_module.record_nn_module_stack
    torch._guards.ChainedSource
    """
)
for _owner, _names in {
    "_dynamo.output_graph.OutputGraph": "guard_on_key_order guards install_subgraph nn_modules shape_env",
    "_dynamo.side_effects.SideEffects": "save_for_backward tensor_hooks",
    "_dynamo.symbolic_convert.InstructionTranslatorBase": "nn_module_stack symbolic_torch_function_state",
    "_dynamo.variables.torch_function.SymbolicTorchFunctionState": """
        mode_stack torch_function_mode_enabled torch_function_subclass_enabled
    """,
    "_guards.ChainedSource": "base",
    "_guards.Guard": "_hash create_fn inner_create_fn originating_source",
    "fx.Node": "_erased",
    "fx.experimental.symbolic_shapes.ShapeEnv()": "var_to_range var_to_sources",
}.items():
    declare_attributes(f"torch.{_owner}", _names)

# The guards that hold alike for two objects of one structure. Any other may be one of identity.
_OF_STRUCTURE = re.compile(
    r"(TYPE|BOOL|NONE|NOT_NONE|CLOSURE|FUNCTION_CODE|(ORDERED_)?DICT_KEYS|ORDERED_DICT_ORDER|NO_TANGENT)_MATCH|HASATTR"
    r"|NOT_PRESENT_IN_GENERIC_DICT|(DICT|SET)(_NOT)?_CONTAINS|SEQUENCE_LENGTH|EMPTY_NN_MODULE_HOOKS_DICT"
)
_OF_VALUE = ("CONSTANT_MATCH", "EQUALS_MATCH")
_FIXED = (NoneType, bool, float, CodeType)  # like modules never differ in such a value

Assignments = dict[tuple[Variable, str], Variable]  # what a trace has set so far, by existing object and attribute


class NotRepeatable(Exception):
    """What Dynamo did for one call cannot stand for another. The graph is as it was."""


def called_module(call: TracedCall) -> nn.Module | None:
    """The existing module that ``call`` calls, outside any checkpoint or autograd function."""
    is_module = isinstance(call.callee, torch._dynamo.variables.UnspecializedNNModuleVariable)
    return call.function if is_module and call.callee.source is not None and not call.is_in_block else None


class LayerCall:
    """A call of a module that Dynamo is about to trace.

    Attributes:
        kind: Equal for calls from one line whose arguments no trace tells apart.
        operands: The variables of the tensors and the symbolic numbers in the arguments.

    Raises:
        NotRepeatable: If an argument is an object that the trace has made, and could change.
    """

    def __init__(self, call: TracedCall) -> None:
        self.call, self.tx, self.source = call, call._tx, call.callee.source
        self.operands: list[Variable] = []
        arguments = tuple(map(self._kind_of, call.args)), tuple((k, self._kind_of(v)) for k, v in call.kwargs.items())
        self.kind = arguments, tuple(frame[:3] for frame in call.frames), self.state()

    def _kind_of(self, variable: Variable) -> Any:
        """Dynamo guards a value once it is used, so one that is unused so far must come from the same place."""
        known, variable = torch._dynamo.variables, variable.unwrap()
        if type(variable) in (known.TensorVariable, known.SymNodeVariable):
            self.operands.append(variable)
            return variable.source
        if issubclass(type(variable), known.ConstantVariable):
            return type(variable.value), repr(variable.value)
        if type(variable) is known.TupleVariable:
            return tuple(map(self._kind_of, variable.items))
        if variable.source is None:
            raise NotRepeatable
        return variable.source

    def state(self) -> Hashable:
        """The modes, and the operands' metadata and shared memory."""
        tensors: list[Tensor] = []
        kind = kind_of_arguments([example_of(operand) for operand in self.operands], tensors)
        if kind is None or any(
            operand in self.tx.output.side_effects.store_attr_mutations for operand in self.operands
        ):
            raise NotRepeatable
        shared: Any = list(map(id, self.operands)), list(map(node_of, self.operands)), list(map(storage_id, tensors))
        own = self.tx.symbolic_torch_function_state
        overrides = own.torch_function_subclass_enabled, own.torch_function_mode_enabled, *map(id, own.mode_stack)
        return kind, *(tuple(map(names.index, names)) for names in shared), modes_of(tensors), overrides

    def marks(self) -> Hashable:
        """Something that changes if the trace does more than add nodes that leave the operands alone."""
        output = self.tx.output
        fakes = (example_of(operand) for operand in self.operands)
        counts = map(len, (output.random_calls, output.shape_env.var_to_range, output.side_effects.tensor_hooks))
        writes = (_writes(fake) for fake in fakes if isinstance(fake, Tensor))
        return *counts, *writes, *map(node_of, self.operands), self.state()

    def assignments(self) -> Assignments:
        changed = self.tx.output.side_effects.store_attr_mutations
        return {(own, name): new for own in changed if existed_before(own) for name, new in changed[own].items()}

    def value_at(self, source: Any) -> Any:
        try:
            return finder_of_source(source)[1](*self.call.root_scope)
        except Exception:
            raise NotRepeatable from None

    def has_symbols(self) -> bool:
        """Whether the trace has made a symbol of a number or a size within the module, such as a counter."""
        return any(self.owns(source) for own in self.tx.output.shape_env.var_to_sources.values() for source in own)

    def owns(self, source: Any) -> bool:
        """Whether ``source`` leads through the called module."""
        name, own = expression_of(source), self.source.name
        while own in name and name != own and isinstance(source, torch._guards.ChainedSource):
            name = expression_of(source := source.base)
        return name == own


def _writes(fake: Tensor) -> int:
    return 0 if fake.is_inference() else fake._version


class TracedLayer:
    """A call that Dynamo has traced.

    Attributes:
        result: Its variable.
    """

    def __init__(self, layer: LayerCall) -> None:
        graph = layer.tx.output.graph
        last, marks, before = next(iter(reversed(graph.nodes)), None), layer.marks(), layer.assignments()
        self.layer, self.result = layer, layer.call.trace()
        self._assignments = before, layer.assignments()
        added = list(takewhile(lambda node: node is not last and node.op != "placeholder", reversed(graph.nodes)))
        self._nodes, self._depth = added[::-1], len(layer.tx.nn_module_stack)
        self._blanks: dict[Any, BlankLayout] = {}
        self._inputs = {source for node in added for source in node.all_input_nodes} - set(added)
        self._taken = {storage_id(fake) for node in self._inputs if isinstance(fake := _example(node), Tensor)}
        try:
            self._build = self._builder(self.result) if layer.marks() == marks and not (last and last._erased) else None
        except NotRepeatable:
            self._build = None

    @property
    def is_repeatable(self) -> bool:
        return self._build is not None

    def _builder(self, variable: Variable) -> Callable[[dict[Any, Variable]], Variable]:
        """A function that makes a like result, from the variables that stand for this call's nodes."""
        known, variable = torch._dynamo.variables, variable.unwrap()
        if issubclass(type(variable), known.ConstantVariable) and variable.source is None:
            return lambda _: variable
        if type(variable) is known.TupleVariable and variable.source is None:
            parts = list(map(self._builder, variable.items))
            return lambda made: known.TupleVariable([part(made) for part in parts])
        if (
            type(variable) is not known.TensorVariable
            or variable in self.layer.tx.output.side_effects.store_attr_mutations
        ):
            raise NotRepeatable
        node, fake = node_of(variable), example_of(variable)
        if not any(variable is operand for operand in self.layer.operands) and node not in self._blanks:
            if node not in self._nodes or storage_id(fake) in self._taken or not (layout := blank_layout(fake)):
                raise NotRepeatable
            self._blanks[node] = layout
            self._taken.add(storage_id(fake))
        return lambda made: made[node]

    @functools.cached_property
    def _guards(self) -> list[tuple[Any, str, Any]]:
        """Each guard within the module, with what a repetition has to do about it, and the guarded value."""
        layer, found = self.layer, []
        for guard in (own for own in layer.tx.output.guards if layer.owns(own.originating_source)):
            name, other = guard.inner_create_fn().__name__, _other_source(guard)
            if _OF_STRUCTURE.fullmatch(name) or (other is not None and layer.owns(other)):
                found.append((guard, "copy", None))
                continue
            value = layer.value_at(guard.originating_source)
            # Dynamo has to see a number itself, to notice that it varies from trace to trace.
            is_wrapped = name == "TENSOR_MATCH" or (name in _OF_VALUE and type(value) in (int, float))
            found.append((guard, "wrap" if is_wrapped else "copy" if name in _OF_VALUE else "compare", value))
        return found

    def finds_unchanged(self, layer: LayerCall, shared: Mapping[int, Any]) -> bool:
        """Whether a later call finds globals and these objects, by ``id``, just as this one found and left them."""
        effects, kind = layer.tx.output.side_effects, torch._dynamo.variables.UserDefinedObjectVariable
        variables = map(effects.id_to_variable.get, effects.id_to_variable.keys() & shared.keys())
        if any(effects.is_modified(own) and type(own) is not kind for own in variables):  # such as a list
            return False

        def matters(variable: Variable) -> bool:
            value = python_object(variable)
            return value is UNKNOWN or id(value) in shared or isinstance(value, (type, ModuleType, FunctionType))

        states = [
            {key: _identity(value) for key, value in own.items() if matters(key[0])}
            for own in (*self._assignments, layer.assignments())
        ]
        return states[0] == states[1] == states[2] and None not in states[0].values()

    def has_read_other(self, layer: LayerCall, labels: set[Any]) -> bool:
        """Whether the trace relies on a value that a like module does not have. They differ only in ``labels``."""
        moved = _Move(self.layer.source, layer.source)
        for guard, _, value in self._guards if labels else ():
            is_in_doubt = value in labels if type(value) in (int, str) else type(value) not in _FIXED
            is_read = guard.inner_create_fn().__name__ in _OF_VALUE
            if is_in_doubt and is_read and layer.value_at(moved(guard.originating_source)) != value:
                return True
        return False

    def repeat(self, layer: LayerCall, counterpart: Callable[[Any], Any]) -> Variable:
        """The result of the same call of a like module, whose objects ``counterpart`` gives for this module's."""
        from torch._dynamo.guards import install_guard

        assert self._build is not None
        moved, output = _Move(self.layer.source, layer.source), layer.tx.output
        if self.layer.has_symbols():  # the nodes and the conditions on them would still be about the traced module
            raise NotRepeatable
        for guard, action, value in self._guards:
            if action == "compare" and layer.value_at(moved(guard.originating_source)) is not value:
                raise NotRepeatable
        made = dict(zip(map(node_of, self.layer.operands), layer.operands, strict=True))
        copies = {node: node_of(variable) for node, variable in made.items()} | self._wrap(layer, moved, counterpart)
        is_known = (node in copies or isinstance(_example(node), torch.SymInt) for node in self._inputs)
        used = {source for node in self._nodes for source in node.all_input_nodes}
        if not all(is_known) or not used <= self._inputs.union(self._nodes) or any(n._erased for n in self._nodes):
            raise NotRepeatable
        install_guard(*(moved.guard(guard) for guard, action, _ in self._guards if action != "wrap"))
        output.guard_on_key_order |= set(map(moved, self._ordered))
        made |= self._copy_nodes(layer, copies)
        return self._build(made)

    @functools.cached_property
    def _ordered(self) -> list[Any]:
        return list(filter(self.layer.owns, self.layer.tx.output.guard_on_key_order))

    def _wrap(self, layer: LayerCall, moved: "_Move", counterpart: Callable) -> dict[Any, Any]:
        """Have Dynamo take in the other module's tensors and numbers. Returns each input's counterpart."""
        known, found = torch._dynamo.variables, {}
        for guard, value in ((guard, value) for guard, action, value in self._guards if action == "wrap"):
            source = guard.originating_source
            new = known.VariableTracker.build(layer.tx, counterpart(value), moved(source)).realize()
            if isinstance(value, Tensor):
                old = known.VariableTracker.build(layer.tx, value, source).realize()
                kinds = [kind_of_arguments(example_of(own), []) for own in (old, new)]
                if type(old) is not type(new) or kinds[0] is None or kinds[0] != kinds[1]:
                    raise NotRepeatable
                if _writes(example_of(old)) != _writes(example_of(new)):
                    torch.autograd.graph.increment_version(example_of(new))
                found[node_of(old)] = node_of(new)
            elif not isinstance(new, known.ConstantVariable):
                raise NotRepeatable
        return found

    def _copy_nodes(self, layer: LayerCall, copies: dict[Any, Any]) -> dict[Any, Variable]:
        """Append the nodes to the graph. Returns the variables of the new tensors that the call returns."""
        from torch._dynamo.variables.builder import handle_traced_output
        from torch._dynamo.variables.nn_module import record_nn_module_stack

        tx, module = layer.tx, layer.call.function
        with record_nn_module_stack(str(id(module)), layer.source, tx, module):
            stack = _ModuleStack(dict(tx.nn_module_stack), self._depth)
        for node in self._nodes:
            copy = copies[node] = stack.copy_node(tx.output.graph, node, lambda source: copies.get(source, source))
            if node.op == "get_attr" and isinstance(body := tx.output.nn_modules.get(node.target), fx.GraphModule):
                copy.target = tx.output.install_subgraph(node.target.rpartition("_")[0], stack.copy_body(body))
        made, kind = {}, torch._dynamo.variables.TensorVariable
        for node, layout in self._blanks.items():
            with tx.output.fake_mode:
                blank = layout.make()
            made[node] = handle_traced_output(
                blank, tx, fx.Proxy(copies[node], tx.output.current_tracer), {}, None, kind
            )
        return made


def _identity(variable: Variable) -> Hashable:
    """What a variable stands for; ``None`` for an object that the trace has made, and may have changed since."""
    own = variable.unwrap()
    return repr(own.value) if issubclass(type(own), torch._dynamo.variables.ConstantVariable) else own.source


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _other_source(guard: Any) -> Any:
    """The second source of a guard that two are the same object."""
    return getattr(guard.create_fn, "keywords", {}).get("source_b")


class _Move:
    """Turns the sources that lead through one module into those that lead through another."""

    def __init__(self, old: Any, new: Any) -> None:
        # Dynamo wraps a module's source in another of the same name, and uses both.
        olds, news = list(_namesakes(old)), list(_namesakes(new))
        self._name, self._moved = old.name, dict.fromkeys(olds, news[-1]) | {old: new}

    def __call__(self, source: Any) -> Any:
        if not isinstance(source, torch._guards.Source) or self._name not in expression_of(source):
            return source
        if source not in self._moved:
            names = [field.name for field in dataclasses.fields(source) if field.init]  # type: ignore[arg-type]
            self._moved[source] = type(source)(**{name: self(getattr(source, name)) for name in names})
        return self._moved[source]

    def guard(self, guard: Any) -> Any:
        create = guard.create_fn
        if (other := _other_source(guard)) is not None:
            create = functools.partial(create, source_b=self(other))
        return dataclasses.replace(
            guard, originating_source=self(guard.originating_source), create_fn=create, _hash=None
        )


def _namesakes(source: Any) -> Iterator[Any]:
    yield source
    if isinstance(source, torch._guards.ChainedSource) and source.base.name == source.name:
        yield from _namesakes(source.base)


class _ModuleStack:
    """Copies nodes, and notes in them the modules of the new call in place of those of the traced one."""

    def __init__(self, outer: dict[str, Any], depth: int) -> None:
        self._outer, self._depth = outer, depth
        self._key, (self._path, _) = list(outer.items())[-1]

    def copy_node(self, graph: fx.Graph, node: fx.Node, lookup: Callable) -> fx.Node:
        copy = graph.node_copy(node, lookup)
        if entries := list(node.meta.get("nn_module_stack", {}).items())[self._depth :]:
            old = entries[0][1][0]
            inner = {f"{self._key}.{k}": (path.replace(old, self._path), kind) for k, (path, kind) in entries[1:]}
            copy.meta["nn_module_stack"] = self._outer | inner
        return copy

    def copy_body(self, body: fx.GraphModule) -> fx.GraphModule:
        """A copy of the graph of a checkpointed block or an autograd function, which the passes will edit."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in body.graph.nodes:
            copies[node] = self.copy_node(graph, node, copies.__getitem__)
        copy = fx.GraphModule(body, graph)
        copy.meta.update(body.meta)
        for name, inner in list(copy.named_children()):
            setattr(copy, name, self.copy_body(inner) if isinstance(inner, fx.GraphModule) else inner)
        return copy


def sources_of(variable: Variable) -> Iterator[tuple[Any, Any]]:
    """Where a variable has been found, with the object if the variable holds it. An object may be found twice."""
    if (realized := variable.unwrap()) is not variable:
        yield variable.source, UNKNOWN
    is_lazy = issubclass(type(realized), torch._dynamo.variables.LazyVariableTracker)
    if realized.source is not None:
        yield realized.source, realized.peek_value() if is_lazy else python_object(realized)
