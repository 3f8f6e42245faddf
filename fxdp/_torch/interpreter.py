"""What an observer can ask of Dynamo's bytecode interpreter at one instruction or call of a trace."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import FunctionType, MethodDescriptorType, MethodType, WrapperDescriptorType
from typing import Any, NamedTuple

import torch
from torch import fx

from fxdp._torch.names import declare, declare_attributes
from fxdp._torch.subclass import wrap_as_plain
from fxdp._torch.variables import (
    Variable,
    existed_before,
    expression_of,
    has_value,
    node_of,
    python_object,
)

declare(
    """
    torch._dynamo.guards.GuardBuilder.TYPE_MATCH
    torch._dynamo.guards.GuardBuilder.ID_MATCH
    torch._dynamo.guards._get_closure_vars
    torch._dynamo.guards.install_guard
    torch._dynamo.source.AttrSource
    torch._dynamo.utils.proxy_args_kwargs
    torch._dynamo.utils.warn_once
    torch._dynamo.variables.DeletedVariable
    torch._dynamo.variables.TorchInGraphFunctionVariable
    torch._dynamo.variables.builder.wrap_fx_proxy
    torch._dynamo.variables.higher_order_ops.CheckpointHigherOrderVariable
    """
)
for _owner, _names in {
    "bytecode_transformation.Instruction": "argval exn_tab_entry opname starts_line",
    "output_graph.OutputGraph": """
        create_proxy current_tracer global_scope graph local_scope random_calls root_tx side_effects
    """,
    "output_graph.SubgraphTracer": "create_proxy graph parent source_target",
    "side_effects.SideEffects": """
        _get_modified_vars load_attr mutation should_allow_side_effects_in_hop store_attr store_attr_mutations
    """,
    "source.RandomValueSource": "random_call_index",
    "symbolic_convert.InstructionTranslator": "current_tx",
    "symbolic_convert.InstructionTranslatorBase": """
        call_function f_code f_globals instruction_pointer instructions lineno output parent pop popn push stack step
        symbolic_locals
    """,
    "variables.higher_order_ops.CheckpointHigherOrderVariable": "_call_function",
    "variables.builder.GraphArg": "source",
    "variables.builder.VariableBuilder": "_wrap install_guards source tx",
}.items():
    declare_attributes(f"torch._dynamo.{_owner}", _names)
declare_attributes("torch.fx.experimental.symbolic_shapes.ShapeEnv()", "var_to_sources")


class Frame(NamedTuple):
    """A line that is being traced."""

    filename: str
    line: int
    function: str
    namespace: dict[str, Any]


class TracePoint:
    """The instruction that Dynamo is about to trace."""

    def __init__(self, tx: Any) -> None:
        self._tx = tx

    @property
    def root_scope(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The real arguments and globals of the function whose trace this is."""
        return self._tx.output.local_scope, self._tx.output.global_scope

    def finder_of(self, variable: Variable) -> tuple[str, Callable] | None:
        """The expression by which guards find an existing object, and a function of a `root_scope` that does so."""
        return None if variable.source is None else finder_of_source(variable.source)

    def finder_of_symbol(self, size: Any, symbol: Any) -> Callable | None:
        """A function of a `root_scope` that gives the value of one of the symbols in ``size``."""
        sources = size.node.shape_env.var_to_sources.get(symbol)
        return finder_of_source(sources[0])[1] if sources else None

    def guarded_expressions(self) -> set[str]:
        """The expressions of all that the trace has guarded so far, and of the objects on the way there."""
        found = set[str]()
        for source in (guard.originating_source for guard in self._tx.output.guards):
            while source is not None:
                found.add(expression_of(source))
                source = source.base if isinstance(source, torch._guards.ChainedSource) else None
        return found - {""}

    def has_value(self, variable: Variable, value: Any) -> bool:
        """Whether ``variable`` is known to equal ``value`` in the call that is being traced."""
        return has_value(variable, value, self._tx.output.side_effects.store_attr_mutations)

    def attribute_of_argument(self, argument: str, name: str) -> Variable:
        owner = self._tx.output.root_tx.symbolic_locals[argument]
        return self.constant(getattr).call_function(self._tx, [owner, self.constant(name)], {})

    def constant(self, value: Any) -> Variable:
        return traced_constant(self._tx, value)


class TracedCall(TracePoint):
    """A call that Dynamo is about to trace.

    Attributes:
        function: What is called, without any ``functools.partial``; `UNKNOWN` if that is not a Python object.
        receiver: The ``self`` of a method, else ``None``.
        name: The name of the function or the method.
    """

    def __init__(self, tx: Any, callee: Variable, args: list, kwargs: dict, original: Callable) -> None:
        super().__init__(tx)
        self._given, self._original = (callee, args, kwargs), original
        callee, kinds = callee.realize(), torch._dynamo.variables
        while isinstance(callee, kinds.functions.FunctoolsPartialVariable):
            callee, args, kwargs = callee.func.realize(), [*callee.args, *args], {**callee.keywords, **kwargs}
        parts = vars(callee)
        self.callee, self.args, self.kwargs = callee, args, kwargs
        self.is_checkpoint = isinstance(callee, kinds.higher_order_ops.CheckpointHigherOrderVariable)
        self.function = python_object(callee)
        receiver = parts.get("obj", parts.get("im_self"))
        self.receiver = None if receiver is None else receiver.realize()
        self.name = parts.get("method_name") or parts.get("name") or _name_of(self.function)

    @property
    def is_in_block(self) -> bool:
        """Whether it stands in a checkpointed block or a custom autograd function."""
        return self._tx.output.current_tracer.parent is not None

    def is_made_in_this_checkpoint(self, tensor: Variable) -> bool:
        tracer, node = self._tx.output.current_tracer, node_of(tensor)
        is_own = node is not None and node.graph is tracer.graph and node.op != "placeholder"
        return is_own and "checkpoint" in str(tracer.source_target)

    @property
    def frames(self) -> list[Frame]:
        """The traced stack, innermost first."""
        found, tx = [], self._tx
        while tx is not None:
            found.append(Frame(tx.f_code.co_filename, tx.lineno, tx.f_code.co_name, tx.f_globals))
            tx = tx.parent
        return found

    def is_in(self, function: Callable) -> bool:
        """Whether the call stands in the body of ``function``."""
        return self._tx.f_code is function.__code__

    def caller(self, method: Callable) -> Any:
        """The ``self`` of ``method``, if the call stands in that method."""
        return python_object(self.local("self")) if self.is_in(method) else None

    def local(self, name: str) -> Variable:
        """A variable of the calling function."""
        return self._tx.symbolic_locals[name]

    def repeat_assignments(self, original: Variable, copy: Variable) -> bool:
        """Set and delete on ``copy`` what the trace has on ``original``. ``False`` if a value is mutable."""
        effects, original = self._tx.output.side_effects, original.realize()
        stores = effects.store_attr_mutations.get(original, {})
        kinds = getattr(effects, "attr_mutation_kinds", {}).get(original, {})  # torch 2.11 has one kind
        known = torch._dynamo.variables
        for name, value in stores.items():
            if not isinstance(value.realize(), (known.ConstantVariable, known.DeletedVariable, known.SymNodeVariable)):
                return False
            effects.store_attr(copy.realize(), name, value, *([kinds[name]] if kinds else []))
        return True

    def has_tensor_operations(self) -> bool:
        calls = (node for node in self._tx.output.graph.nodes if node.op.startswith("call"))
        return any(
            not isinstance(node.meta.get("example_value", 0), (int, torch.SymInt, torch.SymBool)) for node in calls
        )

    def trace(self) -> Variable:
        """Let Dynamo trace it as usual."""
        if self.is_checkpoint:  # Dynamo would hand it to a TorchFunctionMode, which is then off within the block
            return self.callee._call_function(self._tx, list(self.args), dict(self.kwargs))
        self._original(self._tx, *self._given)
        return self._tx.pop()

    def trace_watching_effects(self) -> tuple[Variable, bool]:
        """Trace it as usual, and tell whether it was pure.

        It was if it added no tensor operation, drew no random number and changed only objects that it made itself.
        """
        output, effects = self._tx.output, self._tx.output.side_effects
        graph, draws, changed = output.graph, len(output.random_calls), list[Variable]()
        last = next(iter(reversed(graph.nodes)), None)
        stored = {id(value) for stores in effects.store_attr_mutations.values() for value in stores.values()}

        def watched(method: Callable) -> Callable:
            def note(item: Variable, *args: Any, **kwargs: Any) -> Any:
                changed.append(item)
                return method(item, *args, **kwargs)

            return note

        with (
            _shadowed(effects, "store_attr", watched(effects.store_attr)),
            _shadowed(effects, "mutation", watched(effects.mutation)),
        ):
            result = self.trace()
        added = takewhile(lambda node: node is not last, reversed(graph.nodes))
        has_effects = any(existed_before(item) or id(item) in stored for item in changed)
        return result, not (has_effects or any(map(_is_tensor_operation, added)) or len(output.random_calls) > draws)

    def trace_block(self) -> tuple[Variable, bool]:
        """Trace a checkpoint whose block may set attributes of global objects, as a context variable does.

        Returns the result, and whether the block has put all of them back.
        """
        effects = self._tx.output.side_effects
        # Inside another block, this one would run again without what that one has set.
        if hasattr(enclosing := effects.store_attr, "before"):
            is_unaffected = not enclosing.before
            return self.trace(), is_unaffected
        store, before = effects.store_attr, dict[tuple[Variable, str], Variable]()

        def store_in_block(item: Variable, name: str, *args: Any, **kwargs: Any) -> None:
            is_global = (found := self.finder_of(item)) and found[0].startswith("G[")
            if not (is_global and name in getattr(python_object(item), "__dict__", ())):
                return store(item, name, *args, **kwargs)
            if (item, name) not in before:
                before[item, name] = self.trace_instead(getattr, item, self.constant(name))
            with _shadowed(effects, "should_allow_side_effects_in_hop", lambda: True):
                return store(item, name, *args, **kwargs)

        vars(store_in_block)["before"] = before
        with _shadowed(effects, "store_attr", store_in_block):
            result = self.trace()
        return result, all(_are_same(effects.load_attr(*key, deleted_ok=True), old) for key, old in before.items())

    def trace_instead(self, function: Callable, /, *args: Variable, **kwargs: Variable) -> Variable:
        return self.constant(function).call_function(self._tx, list(args), kwargs)

    def trace_call_of(self, function: Variable) -> Variable:
        """Trace a call of ``function`` with this call's arguments."""
        return function.call_function(self._tx, list(self.args), dict(self.kwargs))

    def add_node(self, function: Callable, *args: Variable) -> Variable:
        """Put ``function`` into the graph as one node, without tracing into it."""
        from torch._dynamo.utils import proxy_args_kwargs
        from torch._dynamo.variables.builder import wrap_fx_proxy

        proxy = self._tx.output.create_proxy("call_function", function, *proxy_args_kwargs(args, {}))
        return wrap_fx_proxy(self._tx, proxy)

    def variable_for(self, node: fx.Node) -> Variable:
        """A copy of the tensor that ``node`` gives."""
        from torch._dynamo.variables.builder import wrap_fx_proxy

        tracer = self._tx.output.current_tracer
        return wrap_fx_proxy(self._tx, tracer.create_proxy("call_method", "clone", (fx.Proxy(node, tracer),), {}))


def _is_tensor_operation(node: fx.Node) -> bool:
    is_number = isinstance(node.meta.get("example_value"), (int, torch.SymInt, torch.SymBool, torch.Size))
    return node.op.startswith("call") and not is_number


def finder_of_source(source: Any) -> tuple[str, Callable]:
    expression = expression_of(source)
    return expression, eval(f"lambda L, G: {expression}", dict(torch._dynamo.guards._get_closure_vars()))


def finder_of_all(expressions: Iterable[str]) -> Callable:
    """A function of a `root_scope` that gives the values of the expressions of some sources."""
    return eval(f"lambda L, G: [{', '.join(expressions)}]", dict(torch._dynamo.guards._get_closure_vars()))


def traced_constant(tx: Any, value: Any) -> Variable:
    return torch._dynamo.variables.VariableTracker.build(tx, value)


@contextmanager
def _shadowed(owner: Any, method: str, replacement: Callable) -> Iterator[None]:
    outer = vars(owner).get(method)
    setattr(owner, method, replacement)
    try:
        yield
    finally:
        delattr(owner, method)
        vars(owner).update({method: outer} if outer else {})


def _are_same(first: Variable, second: Variable) -> bool:
    if all(isinstance(own.realize(), torch._dynamo.variables.ConstantVariable) for own in (first, second)):
        return repr(first.as_python_constant()) == repr(second.as_python_constant())
    return first.realize() is second.realize()


def _name_of(function: Any) -> str:
    return getattr(function, "__name__", "") if callable(function) and not isinstance(function, torch.nn.Module) else ""


def _has_closure(value: Any) -> bool:
    return type(value) is FunctionType and value.__closure__ is not None


class Wrapper:
    """The ways to make a stand-in for one existing object."""

    def __init__(self, builder: Any, value: Any, original: Callable) -> None:
        self._builder, self._value, self._original = builder, value, original
        self.source = builder.source

    @property
    def point(self) -> TracePoint:
        return TracePoint(self._builder.tx)

    def as_usual(self) -> Variable:
        is_method = type(self._value) in (MethodDescriptorType, WrapperDescriptorType)
        if is_method and issubclass(torch.Tensor, self._value.__objclass__) and self._value.__objclass__ is not object:
            # Older releases do not guard a method that is held as a value, such as ``self.reduce = Tensor.sum``.
            self._builder.install_guards(torch._dynamo.guards.GuardBuilder.ID_MATCH)
        variable = self._original(self._builder, self._value)
        if type(variable) is torch._dynamo.variables.TorchInGraphFunctionVariable and _has_closure(self._value):
            # Dynamo guards only its code, which such functions as ``F.max_pool2d`` and ``F.adaptive_max_pool2d`` share.
            self._builder.install_guards(torch._dynamo.guards.GuardBuilder.ID_MATCH)
        return variable

    def guard_globals(self) -> None:
        """Guard the globals of a function or a method from the arguments. Dynamo takes them to go with its code."""
        from torch._dynamo.guards import install_guard
        from torch._dynamo.source import AttrSource

        if expression_of(self.source).startswith("L["):
            source = AttrSource(self.source, "__func__") if type(self._value) is MethodType else self.source
            install_guard(AttrSource(source, "__globals__").make_guard(_match_identity))

    def as_plain_tensor(self) -> Variable:
        """The trace treats it as a plain tensor, and its guards still check its real class."""
        return wrap_as_plain(self._builder, self._value)

    def as_plain_object(self) -> Variable:
        """The trace treats it as any other object, although it is a module."""
        self._builder.install_guards(torch._dynamo.guards.GuardBuilder.TYPE_MATCH)
        return torch._dynamo.variables.UserDefinedObjectVariable(self._value, source=self._builder.source)


def python_draw_index(placeholder: fx.Node) -> int | None:
    """Which of the trace's calls of Python's ``random`` gives this input, if one does."""
    return getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "random_call_index", None)


def run_while_tracing(function: Callable) -> Callable:
    """``torch.compiler.assume_constant_result``, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _match_identity(builder: Any, guard: Any) -> None:
    """Dynamo's guard of identity. Older releases put the value's ``repr`` into its text, which here is all globals."""
    namespace = vars(torch._dynamo.guards)
    namespace["repr"] = object.__repr__
    try:
        builder.ID_MATCH(guard)
    finally:
        del namespace["repr"]
