"""Steering one trace: each call that Dynamo would refuse or follow wrongly is rewritten, or ends the capture."""

import copy
import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.distributions import Distribution

from fxdp import _torch
from fxdp._torch import TracedCall, TracePoint, Variable, Wrapper
from fxdp.capture import backward_code, messages, scripts
from fxdp.capture.aliases import Aliases
from fxdp.capture.batchnorm import rewrite_batch_norm
from fxdp.capture.blind_spots import (
    environment_read_by,
    guard_leaf,
    guard_order,
    guard_order_of_hooks,
    has_an_order,
    takes_nested_path,
)
from fxdp.capture.branches import known_outcome
from fxdp.capture.caches import CachedCalls, NeedsCache, is_cached
from fxdp.capture.copies import copy_ahead, is_of_a_copy
from fxdp.capture.declared import trace_declared, tracing_a_pipeline
from fxdp.capture.device_hooks import trace_moving_hook
from fxdp.capture.like_layers import LikeLayers
from fxdp.capture.mixed_devices import brought_to, cross_entropy_loss, mixes_devices
from fxdp.capture.prepared import Preparations
from fxdp.capture.subclasses import HiddenSubclasses
from fxdp.devices.redirect import is_among
from fxdp.errors import CaptureError
from fxdp.passes.program import is_users
from fxdp.passes.rewrite.criterion import CRITERION_FRAME
from fxdp.reporting.paths import short_path
from fxdp.runtime.modes import as_leaf
from fxdp.runtime.ops import recurrent

BLOCK_HAS_EFFECTS = "a block that runs again in backward changes an object"
NO_OPERATION = "the code runs no tensor operation"

_GRADIENT_STATE = ("is_grad_enabled", "requires_grad", "grad_fn")
_DEPENDENT = type(torch.distributions.constraints.dependent)
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR")


class FixedBatchSize(CaptureError):
    """The trace holds for one batch size only, and so cannot run on a shard."""

    def __init__(self, rows: int, line: str | None) -> None:
        super().__init__(
            f"the code ties the batch size to {rows}{f' ({line})' if line else ''}, as a loop over the rows does, or "
            "a function that takes no symbolic size"
        )


class Needs(NamedTuple):
    """What a trace must have to be of use.

    Attributes:
        symbolic_batch: A batch size that is not tied to one number.
        operation: At least one tensor operation.
    """

    symbolic_batch: bool = False
    operation: bool = False


class TraceObserver:
    """Sees the trace that one call starts, if it starts one.

    Args:
        name: The name of that trace; ``None`` if no further trace is allowed.
        preparations: The values to compute before each call, to which the trace adds its own.
        checks_devices: End the trace at an operator whose operands lie on different devices.
        hidden: The tensor subclasses that Dynamo is to take for plain tensors.

    Attributes:
        on_start: Called whenever Dynamo begins to trace, or starts over.
        has_started: Whether Dynamo began to trace.
        refusal: Why fxdp ended the trace.
        failed_call: The name of the innermost call in the user's code that an error left.
        calls_native_code: Whether it was that of a compiled function that may take a tensor's address.
        is_in_model: Whether the trace has yet to leave the model.
        has_handlers: Whether the user's code went through a ``try`` or a ``with``.
        environment: The environment variables that the code reads. ``None`` stands for the list of all names.
        draws: Its calls of Python's ``random``, which Dynamo makes before each run of the graph.
        messages: The log records and warnings, which are emitted once the graph has run.
        caches: Its calls of functions that have a cache.
        subclasses: The tensor subclasses that it has met.
        values: The existing objects that it has read, by where Dynamo found them.
    """

    def __init__(
        self, name: str | None, needs: Needs, preparations: Preparations, checks_devices: bool, hidden: frozenset[type]
    ) -> None:
        self._preparations, self._checks_devices, self._hidden = preparations, checks_devices, hidden
        self.name, self._needs = name, needs
        self.on_start: Callable[[], None] = lambda: None
        self.has_started = False
        self.refusal: CaptureError | None = None
        self.failed_call, self.calls_native_code, self.is_in_model = "", False, False

    def start(self) -> str:
        """Begin to observe a trace. Dynamo may start over, so this resets all findings."""
        self.draws = _torch.start_protecting_generators()
        self.on_start()
        if self.name is None:
            self.refusal = CaptureError("it keeps needing new traces, as a value or a list that it reads changes")
            raise self.refusal
        self.has_started, self.is_in_model, self.has_handlers = True, True, False
        self.environment: set[str | None] = set()
        self.messages: list[messages.Message] = []
        self.caches, self.subclasses = CachedCalls(self._preparations), HiddenSubclasses(self._hidden)
        self._message_values: list[Variable] = []
        self._message_states: list[list] = []
        self._batch_size: Any = None
        self._line: str | None = None
        self._reentrant_depth = self._stores = self._copies = self._known_branches = 0
        self.values: dict[Any, Any] = {}
        self._layers, self._aliases = LikeLayers(self.values, self._marks), Aliases(self._preparations)
        self._layers.is_off = bool(self._hidden)
        _torch.start_observing(self)
        return self.name

    def _marks(self) -> tuple:
        return len(self.messages), self._copies, self._known_branches, self.caches.count

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = CaptureError(reason + (f" ({self._line})" if self._line else ""))
        raise self.refusal

    def on_instruction(self, filename: str, line: int, opname: str, argument: Any, has_handler: bool) -> None:
        if self._batch_size is not None and (rows := self._batch_size.node.expr).is_number:
            self.refusal = FixedBatchSize(int(rows), self._line)
            raise self.refusal
        self._layers.is_off |= opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
        if is_users(filename):
            self._line = f"{short_path(filename)}:{line}"
            self.has_handlers |= has_handler
            self._stores += opname in _STORES
            if self._reentrant_depth and opname.startswith("LOAD_") and argument in _GRADIENT_STATE:
                self.refuse(f"a block reads {argument}, which use_reentrant=True changes between its two runs")

    def on_branch(self, condition: fx.Node) -> bool | None:
        outcome = known_outcome(condition, self.draws)
        self._known_branches += outcome is not None
        return outcome

    def on_use(self, variable: Variable) -> None:
        self._layers.used.append(variable)

    def on_value(self, value: Any, wrap: Wrapper) -> Variable:
        self.values[wrap.source] = value
        function = value.__func__ if type(value) is MethodType else value
        if type(function) is FunctionType and is_users(function.__code__.co_filename):
            wrap.guard_globals()
        if has_an_order(value) and _torch.expression_of(wrap.source):
            guard_order(wrap.point, *_torch.finder_of_source(wrap.source), self._preparations)
        return wrap.as_plain_object() if scripts.is_script_module(value) else self.subclasses.stand_in(value, wrap)

    def on_attribute(self, point: TracePoint, owner: Variable, name: str) -> Variable:
        if self.subclasses.is_revealed_by_attribute(owner, name):
            self.refuse(f"the code reads {name} from a tensor subclass that cannot be traced")
        if name == "is_leaf":
            guard_leaf(point, owner, self._preparations)
        if name.endswith("_hooks"):
            guard_order_of_hooks(point, owner, name, self._preparations)
        if scripts.is_script_module(_torch.peek(owner)):
            return scripts.owner_of_attribute(point, owner, name, self._preparations) or owner
        return owner

    def on_identity_test(self, point: TracePoint, left: Variable, right: Variable) -> bool | None:
        return self._aliases.outcome(point, left, right)

    def on_comparison(self, operands: list[Variable]) -> None:
        self._aliases.note_comparison(operands)

    def on_store(self, owner: Variable, name: str) -> None:
        if self.subclasses.is_revealed_by_attribute(owner, name):
            self.refuse(f"the code sets {name} on a tensor subclass that cannot be traced")

    def on_call(self, call: TracedCall) -> Variable:
        try:
            result = self._rewrite(call)
            result = self._layers.trace(call) if result is None else result
        except Exception:
            if not self.failed_call and is_users(call.frames[0].filename):
                self.failed_call, self.calls_native_code = call.name, _takes_addresses(call.function)
            raise
        self.failed_call = ""
        return result

    def _rewrite(self, call: TracedCall) -> Variable | None:
        function = call.function
        if function is follow_batch_size:
            if self._needs.symbolic_batch and isinstance(size := _torch.example_of(call.args[0]), torch.SymInt):
                self._batch_size = size
            return call.constant(None)
        if function is take_messages or call.name == CRITERION_FRAME:
            self.is_in_model = False
        if function is take_messages:
            if self._needs.operation and not call.has_tensor_operations():  # no backend would see and check the trace
                self.refusal = CaptureError(NO_OPERATION)
                raise self.refusal
            if self._message_states != [messages.state_of(values, self._stores) for values in self._message_values]:
                self.refuse("a message shows a value that changes after its line")
            if name := self.caches.changed_result(call):
                self.refuse(f"the code changes what {name} has returned, and so changes its cache")
            self._aliases.guard(call, self.refuse)
            return _torch.tuple_of(self._message_values)
        self._aliases.note_call(call)
        if self._checks_devices and mixes_devices(call):
            self.refuse(f"{call.name} gets tensors on different devices")
        if self.subclasses.is_revealed_by(call):
            self.refuse(f"{call.name} gets a tensor subclass that cannot be traced")
        if scripts.is_script(function):
            return scripts.call_script(call, self._preparations)
        if (result := self._declared(call)) is not None:
            return result
        if messages.is_message(call):
            return self._defer(call)
        self.environment.update(environment_read_by(call))
        if function is copy.deepcopy:
            self._copies += 1
            made = copy_ahead(call, self._preparations, self._copies)
            if made is None and is_of_a_copy(call):
                self.refuse("copy.deepcopy gets a copy whose contents have been changed")
            return made
        elif function is torch.distributions.constraints.is_dependent:
            return call.trace_instead(_is_dependent, *call.args)
        elif function is isinstance and call.is_in(Distribution.__init__):
            return call.constant(_is_lazy_parameter(call))
        elif function is getattr and call.is_in(Distribution.__init__) and call.args[0].python_type() is type:
            return call.constant(None)  # which goes to the isinstance above
        elif function is torch.jit.isinstance and _torch.python_object(call.args[-1]) is Tensor:
            return call.trace_instead(isinstance, *call.args)
        elif function is _torch.IS_ALL_TRUE:
            self.has_handlers = True  # so that plain Python raises the real error
            call.add_node(_torch.DEVICE_ASSERTION, call.trace(), call.constant("an argument is not valid"))
            return call.constant(True)
        elif function is is_among:
            known, table = _torch.python_object(call.args[0]), _torch.peek(call.args[1])
            return call.constant(is_among(known, table)) if callable(known) and type(table) is tuple else None
        elif function is nn.CrossEntropyLoss and tracing_a_pipeline.get():
            return call.trace_instead(cross_entropy_loss, *call.args, **call.kwargs)
        elif recurrent.is_layer_function(function):
            return self._recurrent_layer(call)
        elif call.name == "get_fastpath_enabled" and (encoder := call.caller(nn.TransformerEncoder.forward)):
            if takes_nested_path(encoder, _torch.example_of(call.local("src_key_padding_mask"))):
                self.refuse("in inference an nn.TransformerEncoder zeroes its padding, which it does not in a trace")
        elif function is _torch.untranslated:
            self.refuse(f"TorchScript code uses {_torch.constant_value(call.args[0])}, which cannot be traced")
        elif _torch.is_assumed_constant(function):
            self._guard_arguments(call)
        elif function is str or function is repr:
            for value in filter(_torch.is_preexisting, call.args):
                if isinstance(_torch.peek(value), nn.Module):  # torch 2.11 guards nothing that the text shows
                    _torch.guard_identity(value)
        elif call.is_checkpoint:
            return self._checkpoint(call)
        elif is_cached(function):
            return self._cached(call)
        elif call.name == "requires_grad_" and call.receiver is not None:
            return self._requires_grad(call)
        elif call.name == "apply" and (reason := backward_code.late_reading(call)):
            self.refuse(reason)
        elif (moved := trace_moving_hook(call)) is not None:
            return moved
        return rewrite_batch_norm(call)

    def _declared(self, call: TracedCall) -> Variable | None:
        if self._batch_size is None:  # this graph will not be split
            return None
        try:
            return trace_declared(call, self._batch_size.node.expr, self._checks_devices)
        except CaptureError as obstacle:
            self.refusal = self.refusal or obstacle
            raise

    def _guard_arguments(self, call: TracedCall) -> None:
        """The trace keeps the result of this call, so it must not serve a layer or a model with other arguments."""
        for value in (call.receiver, *call.args, *call.kwargs.values()):
            if value is not None and _torch.constant_value(value) is _torch.UNKNOWN:
                if not _torch.is_preexisting(value) or _torch.example_of(value) is not None:
                    self.refuse(f"{call.name} is assumed to have a constant result, but gets a value that may vary")
                _torch.guard_identity(value)

    def _defer(self, call: TracedCall) -> Variable:
        if reason := messages.obstacle(call):
            self.refuse(reason)
        message, values = messages.deferred(call)
        self.messages.append(message)
        self._message_values.append(values)
        self._message_states.append(messages.state_of(values, self._stores))
        return call.constant(None)

    def _recurrent_layer(self, call: TracedCall) -> Variable:
        """One node for the whole layer: Dynamo would unroll it, and so trace again for each length."""
        if call.kwargs or _torch.items_of(call.args[2]) is None:
            self.refuse("a recurrent layer gets a PackedSequence")
        x, states, weights = (list(_torch.tensors_of(arg)) for arg in call.args[:3])
        has_bias, depth, _, training, both, _ = map(_torch.constant_value, call.args[3:])
        dtypes = recurrent.result_dtypes(call.name, x[0], states, weights, has_bias, depth, training, both)
        operands = [*(brought_to(call, arg, weights[0].device) for arg in call.args[:2]), *call.args[2:]]
        return call.add_node(recurrent.run_layer, call.constant(call.name), call.constant(dtypes), *operands)

    def _checkpoint(self, call: TracedCall) -> Variable:
        """Trace a checkpoint, and refuse one that the graph would follow wrongly.

        The graph runs a block with gradients on, where ``use_reentrant=True`` runs it without and then with.
        """
        option = call.kwargs.get("use_reentrant")
        if option is not None and _torch.constant_value(option) is False:
            return self._trace_block(call)
        self._reentrant_depth += 1
        try:
            result = self._trace_block(call)
        finally:
            self._reentrant_depth -= 1
        is_tuple = _torch.items_of(result) is not None and issubclass(result.python_type(), tuple)
        for value in (*call.args[1:], *(_torch.items_of(result) or () if is_tuple else [result])):
            if _torch.items_of(value) and any(tensor.requires_grad for tensor in _torch.tensors_of(value)):
                self.refuse("a checkpoint cuts off the gradients of tensors in a list unless use_reentrant=False")
        return result

    def _trace_block(self, call: TracedCall) -> Variable:
        result, is_restored = call.trace_block()
        if not is_restored:
            self.refuse(BLOCK_HAS_EFFECTS)
        return result

    def _cached(self, call: TracedCall) -> Variable:
        known = len(self.messages)
        try:
            result = self.caches.trace(call, lambda: len(self.messages) > known)
        except NeedsCache:
            self.refuse(f"{call.name} has a cache, which a trace would not use")
        for table in (self.messages, self._message_values, self._message_states):
            del table[known:]  # the real call has emitted them
        return result

    def _requires_grad(self, call: TracedCall) -> Variable | None:
        tensor, flags = call.receiver, [*call.args, *call.kwargs.values()]
        example = _torch.example_of(tensor)
        if not isinstance(example, Tensor) or example.requires_grad == all(map(_torch.constant_value, flags)):
            return None
        is_from_outside = call.is_in_block and not call.is_made_in_this_checkpoint(tensor)
        if example.requires_grad or _torch.is_preexisting(tensor) or is_from_outside:
            self.refuse("requires_grad_ changes a tensor that was made elsewhere")
        _torch.rebind(tensor, call.add_node(as_leaf, tensor))
        return tensor


def _takes_addresses(function: Any) -> bool:
    """Whether this is compiled code that reads tensors past torch's operators."""
    library = (getattr(function, "__module__", None) or "builtins").partition(".")[0]
    is_foreign = library not in ("torch", "numpy") and library not in sys.stdlib_module_names
    return inspect.isbuiltin(function) and (is_foreign or function is torch.utils.dlpack.to_dlpack)


def _is_lazy_parameter(call: TracedCall) -> bool:
    """Whether the parameter that a distribution is about to check is computed on demand. Dynamo cannot tell."""
    kind, name = call.local("self").python_type(), _torch.constant_value(call.local("param"))
    return isinstance(inspect.getattr_static(kind, name), torch.distributions.utils.lazy_property)


def _is_dependent(constraint: Any) -> bool:
    """Is traced in place of the function of that name in ``torch.distributions``, which Dynamo skips."""
    return isinstance(constraint, _DEPENDENT)


current_observer: ContextVar[TraceObserver] = ContextVar("current_observer")


@_torch.run_while_tracing
def start_trace() -> str:
    """Tell the observer that Dynamo has begun to trace. Returns the name of that trace."""
    return current_observer.get().start()


def follow_batch_size(size: int) -> None:
    """In a trace, show the observer the batch size."""


def take_messages() -> tuple:
    """In a trace, the receiver and the arguments of each message so far."""
    return ()
