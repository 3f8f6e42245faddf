"""Patching Dynamo's bytecode interpreter, so that an observer sees this thread's trace and can answer for it."""

import functools
import threading
import traceback
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from fxdp._torch.identities import guard_of_alias, guard_untraced_function
from fxdp._torch.interpreter import TracedCall, TracePoint, Wrapper, traced_constant
from fxdp._torch.patches import ThreadPatch
from fxdp._torch.shortcuts import Shortcuts
from fxdp._torch.variables import (
    Variable,
    constant_value,
    example_of,
)

_BRANCHES = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT")
# What each instruction compares or hashes, given the stack and its argument.
_COMPARED: dict[str, Callable[[list, Any], list]] = {
    **dict.fromkeys(("CONTAINS_OP", "MAP_ADD"), lambda stack, _: stack[-2:-1]),
    **dict.fromkeys(("COMPARE_OP", "BINARY_SUBSCR", "STORE_SUBSCR", "SET_ADD"), lambda stack, _: stack[-1:]),
    "BUILD_SET": lambda stack, count: stack[len(stack) - count :],
    "BUILD_MAP": lambda stack, count: stack[len(stack) - 2 * count :: 2],
}


class Observer(Protocol):
    def on_instruction(self, filename: str, line: int, opname: str, argument: Any, has_handler: bool) -> None: ...

    def on_call(self, call: TracedCall) -> Variable:
        """The call's result."""

    def on_attribute(self, point: TracePoint, owner: Variable, name: str) -> Variable:
        """The object whose attribute is to be read, which is usually ``owner``."""

    def on_identity_test(self, point: TracePoint, left: Variable, right: Variable) -> bool | None:
        """The outcome of an ``is`` between two existing objects, unless Dynamo is to find it."""

    def on_comparison(self, operands: list[Variable]) -> None:
        """See values that are about to be compared, looked up or used as keys."""

    def on_store(self, owner: Variable, name: str) -> None:
        """See an attribute that is about to be set or deleted."""

    def on_value(self, value: Any, wrap: Wrapper) -> Variable:
        """The stand-in for an existing object that the trace is about to use."""

    def on_use(self, variable: Variable) -> None:
        """See the stand-in for an existing object that an instruction has left on the stack."""

    def on_branch(self, condition: fx.Node) -> bool | None:
        """The truth of a tensor, if it is known."""


_current = threading.local()


@functools.cache
def _patches() -> list[ThreadPatch]:
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables.builder import VariableBuilder

    return [
        ThreadPatch(VariableBuilder, "_wrap", _wrap),
        ThreadPatch(InstructionTranslatorBase, "step", _step),
        ThreadPatch(InstructionTranslatorBase, "call_function", _call_function),
        ThreadPatch(torch._dynamo.variables.builder, "make_dupe_guard", guard_of_alias),
        ThreadPatch(torch._dynamo.utils, "warn_once", _warn_once),
        ThreadPatch(torch._dynamo.utils, "run_node", _by_shortcut(Shortcuts.run_node)),
        ThreadPatch(torch._dynamo.symbolic_convert, "get_funcname", _by_shortcut(Shortcuts.function_name)),
        ThreadPatch(traceback.StackSummary, "format_frame_summary", _by_shortcut(Shortcuts.format_frame)),
    ]


def _by_shortcut(method: Callable) -> Callable:
    return lambda *args, **kwargs: method(_current.shortcuts, *args, **kwargs)


def start_observing(observer: Observer) -> None:
    """Show this thread's trace to ``observer``, until `stop_observing`. Other threads' traces go on as before."""
    _current.observer, _current.shortcuts = observer, Shortcuts()
    for patch in _patches():
        patch.start()


def stop_observing() -> None:
    for patch in _patches():
        patch.stop()
    _current.observer = _current.shortcuts = None


def _step(original: Callable, tx: Any) -> bool:
    observer = _current.observer
    if tx.stack and getattr(tx.stack[-1], "source", None) is not None:
        observer.on_use(tx.stack[-1])
    if tx.instruction_pointer is not None:
        instruction = tx.instructions[tx.instruction_pointer]
        name = instruction.opname
        line, has_handler = instruction.starts_line or tx.lineno, instruction.exn_tab_entry is not None
        observer.on_instruction(tx.f_code.co_filename, line, name, instruction.argval, has_handler)
        if (name, instruction.argval) == ("STORE_ATTR", "requires_grad") and _starts_a_leaf(*tx.stack[-2:]):
            _call_requires_grad(tx)
            return True
        if name in ("STORE_ATTR", "DELETE_ATTR"):
            observer.on_store(tx.stack[-1], instruction.argval)
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            tx.stack[-1] = observer.on_attribute(TracePoint(tx), tx.stack[-1], instruction.argval)
        if name == "IS_OP" and all(getattr(own, "source", None) is not None for own in tx.stack[-2:]):
            is_same = observer.on_identity_test(TracePoint(tx), *tx.stack[-2:])
            if is_same is not None:  # Dynamo takes one tuple or partial that it finds in two places for two
                for operand in tx.stack[-2:]:
                    operand.realize()
                tx.stack[-2:] = traced_constant(tx, True), traced_constant(tx, is_same)
        if name in _COMPARED:
            observer.on_comparison(_COMPARED[name](tx.stack, instruction.argval))
        if name.startswith(_BRANCHES) and not name.endswith("NONE"):
            proxy = vars(tx.stack[-1]).get("proxy")
            truth = observer.on_branch(proxy.node) if isinstance(proxy, fx.Proxy) else None
            if truth is not None:
                tx.stack[-1] = traced_constant(tx, truth)
    return original(tx)


def _starts_a_leaf(flag: Variable, tensor: Variable) -> bool:
    example = example_of(tensor)
    return isinstance(example, Tensor) and not example.requires_grad and constant_value(flag) is True


def _call_requires_grad(tx: Any) -> None:
    """Trace ``x.requires_grad = True`` as a call of the method, since Dynamo shows no call for an assignment."""
    flag, tensor = tx.popn(2)
    method = traced_constant(tx, getattr).call_function(tx, [tensor, traced_constant(tx, "requires_grad_")], {})
    tx.call_function(method, [flag], {})
    tx.pop()
    tx.instruction_pointer += 1


def _call_function(original: Callable, tx: Any, callee: Variable, args: list, kwargs: dict) -> None:
    tx.push(_current.observer.on_call(TracedCall(tx, callee, args, kwargs, original)))


def _wrap(original: Callable, builder: Any, value: Any) -> Variable:
    variable = _current.observer.on_value(value, Wrapper(builder, value, original))
    guard_untraced_function(value, variable)
    return variable


def _warn_once(original: Callable, message: str, *args: Any, **kwargs: Any) -> None:
    """Drop Dynamo's warning that it ignores a function's cache, since the observer takes care of that."""
    if "lru_cache" not in message:
        original(message, *args, **kwargs)
