"""Watching Dynamo's bytecode interpreter while it traces for fxdp, and answering for it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, fx

from fxdp._torch.names import declare

declare(
    """
    torch._dynamo.guards._get_closure_vars
    torch._dynamo.symbolic_convert.InstructionTranslatorBase.call_function
    torch._dynamo.symbolic_convert.InstructionTranslatorBase.step
    torch._dynamo.utils.proxy_args_kwargs
    torch._dynamo.variables.TupleVariable
    torch._dynamo.variables.VariableTracker.build
    torch._dynamo.variables.builder.wrap_fx_proxy
    """
)

Variable = Any  # Dynamo's stand-in for one Python value

UNKNOWN: Any = object()
_BRANCHES = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT")


class Frame(NamedTuple):
    """A line that is being traced."""

    filename: str
    line: int
    function: str
    namespace: dict[str, Any]


class TracedCall:
    """A call that Dynamo is about to trace.

    Attributes:
        function: What is called, without any ``functools.partial``; `UNKNOWN` if that is not a Python object.
        receiver: The ``self`` of a method, else ``None``.
        name: The name of the function or the method.
    """

    def __init__(self, tx: Any, callee: Variable, args: list, kwargs: dict, original: Callable) -> None:
        self._tx, self._given, self._original = tx, (callee, args, kwargs), original
        callee = callee.realize()
        while type(callee).__name__ == "FunctoolsPartialVariable":
            callee, args, kwargs = callee.func.realize(), [*callee.args, *args], {**callee.keywords, **kwargs}
        parts = vars(callee)
        self.args, self.kwargs = args, kwargs
        self.is_checkpoint = type(callee).__name__ == "CheckpointHigherOrderVariable"
        self.function = python_object(callee)
        self.receiver = parts["obj"].realize() if parts.get("obj") is not None else None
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

    @property
    def root_scope(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The real arguments and globals of the function whose trace this is."""
        return self._tx.output.local_scope, self._tx.output.global_scope

    def finder_of(self, variable: Variable) -> tuple[str, Callable] | None:
        """The expression by which guards find an existing object, and a function of a `root_scope` that does so."""
        if variable.source is None:
            return None
        name = variable.source.name
        expression, helpers = name() if callable(name) else name, torch._dynamo.guards._get_closure_vars()
        return expression, eval(f"lambda L, G: {expression}", dict(helpers))

    def attribute_of_argument(self, argument: str, name: str) -> Variable:
        owner = self._tx.output.root_tx.symbolic_locals[argument]
        return self.constant(getattr).call_function(self._tx, [owner, self.constant(name)], {})

    def repeat_assignments(self, original: Variable, copy: Variable) -> bool:
        """Set and delete on ``copy`` what the trace has on ``original``. ``False`` if a value is mutable."""
        effects, original = self._tx.output.side_effects, original.realize()
        stores = effects.store_attr_mutations.get(original, {})
        kinds = getattr(effects, "attr_mutation_kinds", {}).get(original, {})  # torch 2.11 has one kind
        for name, value in stores.items():
            if not _is_kind(value, "ConstantVariable", "DeletedVariable", "SymNodeVariable"):
                return False
            effects.store_attr(copy.realize(), name, value, *([kinds[name]] if kinds else []))
        return True

    def has_tensor_operations(self) -> bool:
        calls = (node for node in self._tx.output.graph.nodes if node.op.startswith("call"))
        return any(
            not isinstance(node.meta.get("example_value", 0), (int, torch.SymInt, torch.SymBool)) for node in calls
        )

    def count_effects(self) -> tuple[int, int, int]:
        """The trace's operations, its draws from Python's ``random``, and the existing objects that it changes."""
        output = self._tx.output
        changed = (type(item.mutation_type).__name__ for item in output.side_effects._get_modified_vars())
        operations = sum(node.op != "placeholder" for node in output.graph.nodes)
        return operations, len(output.random_calls), sum("Existing" in name for name in changed)

    def trace(self) -> Variable:
        """Let Dynamo trace it as usual."""
        self._original(self._tx, *self._given)
        return self._tx.pop()

    def trace_block(self) -> tuple[Variable, bool]:
        """Trace a checkpoint whose block may set attributes of global objects, as a context variable does.

        Returns the result, and whether the block has put all of them back.
        """
        effects = self._tx.output.side_effects
        if enclosing := vars(effects).get("store_attr"):  # this block would run again without what that one has set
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

    def trace_instead(self, function: Callable, *args: Variable) -> Variable:
        return self.constant(function).call_function(self._tx, list(args), {})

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

    def constant(self, value: Any) -> Variable:
        return _constant(self._tx, value)


def _constant(tx: Any, value: Any) -> Variable:
    return torch._dynamo.variables.VariableTracker.build(tx, value)


@contextmanager
def _shadowed(owner: Any, method: str, replacement: Callable) -> Iterator[None]:
    setattr(owner, method, replacement)
    try:
        yield
    finally:
        delattr(owner, method)


def _is_kind(variable: Variable, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(variable.realize()).__mro__)


def _are_same(first: Variable, second: Variable) -> bool:
    if _is_kind(first, "ConstantVariable") and _is_kind(second, "ConstantVariable"):
        return repr(first.as_python_constant()) == repr(second.as_python_constant())
    return first.realize() is second.realize()


def _name_of(function: Any) -> str:
    return getattr(function, "__name__", "") if callable(function) and not isinstance(function, torch.nn.Module) else ""


def python_object(variable: Variable) -> Any:
    """The existing object that ``variable`` stands for, else `UNKNOWN`. Nothing is guarded."""
    parts = vars(variable.realize())
    found = next((parts[name] for name in ("wrapper_obj", "fn_cls", "fn", "value") if name in parts), UNKNOWN)
    return python_object(found) if is_variable(found) else found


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


def is_preexisting(variable: Variable) -> bool:
    """Whether the object behind ``variable`` was there before the traced call."""
    return variable.source is not None


def tuple_of(items: list[Variable]) -> Variable:
    return torch._dynamo.variables.TupleVariable(items)


def rebind(tensor: Variable, value: Variable) -> None:
    """Make every name of ``tensor`` mean ``value`` from here on."""
    tensor.proxy, tensor.requires_grad = value.proxy, value.requires_grad


class Observer(Protocol):
    def on_instruction(self, filename: str, line: int, opname: str, argument: Any, has_handler: bool) -> None: ...

    def on_call(self, call: TracedCall) -> Variable:
        """The call's result."""

    def on_branch(self, condition: fx.Node, draws: list[tuple]) -> bool | None:
        """The truth of a tensor, if it is known. ``draws`` lists the trace's calls of Python's ``random``."""


_observers: dict[int, Observer] = {}  # by thread
_originals: dict[str, Callable] = {}
_lock = threading.Lock()


def start_observing(observer: Observer) -> None:
    """Show this thread's trace to ``observer``. Other threads' traces go on as before."""
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    with _lock:
        _observers[threading.get_ident()] = observer
        for name, replacement in (("step", _step), ("call_function", _call_function)):
            _originals.setdefault(name, getattr(InstructionTranslatorBase, name))
            setattr(InstructionTranslatorBase, name, replacement)


def stop_observing() -> None:
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    with _lock:
        _observers.pop(threading.get_ident(), None)
        for name, original in () if _observers else _originals.items():
            setattr(InstructionTranslatorBase, name, original)


def _step(tx: Any) -> bool:
    observer = _observers.get(threading.get_ident())
    if observer is not None and tx.instruction_pointer is not None:
        instruction = tx.instructions[tx.instruction_pointer]
        name = instruction.opname
        line, has_handler = instruction.starts_line or tx.lineno, instruction.exn_tab_entry is not None
        observer.on_instruction(tx.f_code.co_filename, line, name, instruction.argval, has_handler)
        if (name, instruction.argval) == ("STORE_ATTR", "requires_grad") and _starts_a_leaf(*tx.stack[-2:]):
            _call_requires_grad(tx)
            return True
        if name.startswith(_BRANCHES) and not name.endswith("NONE"):
            proxy = vars(tx.stack[-1]).get("proxy")
            truth = observer.on_branch(proxy.node, tx.output.random_calls) if isinstance(proxy, fx.Proxy) else None
            if truth is not None:
                tx.stack[-1] = _constant(tx, truth)
    return _originals["step"](tx)


def _starts_a_leaf(flag: Variable, tensor: Variable) -> bool:
    example = example_of(tensor)
    return isinstance(example, Tensor) and not example.requires_grad and constant_value(flag) is True


def _call_requires_grad(tx: Any) -> None:
    """Trace ``x.requires_grad = True`` as a call of the method, since Dynamo shows no call for an assignment."""
    flag, tensor = tx.popn(2)
    method = _constant(tx, getattr).call_function(tx, [tensor, _constant(tx, "requires_grad_")], {})
    _call_function(tx, method, [flag], {})
    tx.pop()
    tx.instruction_pointer += 1


def _call_function(tx: Any, callee: Variable, args: list, kwargs: dict) -> None:
    original = _originals["call_function"]
    if (observer := _observers.get(threading.get_ident())) is None:
        return original(tx, callee, args, kwargs)
    return tx.push(observer.on_call(TracedCall(tx, callee, args, kwargs, original)))


def python_draw_index(placeholder: fx.Node) -> int | None:
    """Which of the trace's calls of Python's ``random`` gives this input, if one does."""
    return getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "random_call_index", None)


def run_while_tracing(function: Callable) -> Callable:
    """``torch.compiler.assume_constant_result``, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
