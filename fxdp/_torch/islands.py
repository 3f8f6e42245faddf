"""Module calls, torch function modes and checkpoints: what islands use."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxdp._torch.eager import COMPILED_CALL, saved_tensor_hooks
from fxdp._torch.names import declare, find
from fxdp._torch.patches import SharedPatches

declare(
    """
    torch._C._autograd._pop_saved_tensors_default_hooks
    torch._C._autograd._push_saved_tensors_default_hooks
    torch._C._current_graph_task_id
    torch._C._is_fwd_grad_enabled
    torch._C._len_torch_function_stack
    torch._C._pop_torch_function_stack
    torch._C._push_on_torch_function_stack
    torch.jit._recursive.ignored_attributes
    """
)
StopRecomputation: Any = find("torch.utils.checkpoint._StopRecomputationError")
_CheckpointFrame: Any = find("torch.utils.checkpoint._CheckpointFrame")


def call_without_dispatch(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The hooks and ``forward`` of ``module``, past a ``__call__`` of its own and past ``module.compile()``."""
    return module._call_impl(*args, **kwargs)


class Attachment:
    """An object that a module keeps alive, and that its deep copies and pickles lack.

    It lies in the slot that ``module.compile()`` fills, and keeps what belongs there.
    """

    compiled: Callable | None = None

    @staticmethod
    def of(module: nn.Module) -> "Attachment | None":
        """A shallow copy of a module has the attachment of its original."""
        found = vars(module).get(COMPILED_CALL)
        return found if isinstance(found, Attachment) else None

    def attach(self, module: nn.Module) -> None:
        # TorchScript looks for the type of each attribute that is not on this list, and raises at this slot's.
        if COMPILED_CALL not in (ignored := torch.jit._recursive.ignored_attributes):
            ignored.append(COMPILED_CALL)
        found = vars(module).get(COMPILED_CALL)
        self.compiled = found.compiled if isinstance(found, Attachment) else found
        vars(module)[COMPILED_CALL] = self

    def detach(self, module: nn.Module) -> None:
        del vars(module)[COMPILED_CALL]
        if self.compiled is not None:
            vars(module)[COMPILED_CALL] = self.compiled

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Reached only from a shallow copy that has outlasted `module_calls`. Torch does not say which module calls."""
        return call_without_dispatch(sys._getframe(1).f_locals["self"], *args, **kwargs)

    def __reduce__(self) -> tuple:
        """For modules such as ``nn.LSTM``, whose ``__getstate__`` keeps the slot."""
        return type(None), ()


def is_stock_replica(module: nn.Module) -> bool:
    return vars(module).get("_is_replica", False)


def module_calls(handler_of: Callable[[nn.Module], Callable | None]) -> SharedPatches:
    """Have each call of a module first ask ``handler_of`` for a function to run in its place.

    It uses the slot that ``module.compile()`` fills, but on ``nn.Module`` itself. So no instance changes, and
    neither a copy nor a pickle can take anything along.
    """

    @torch.jit.unused  # or TorchScript would compile it with every module
    def read(module: nn.Module) -> Callable | None:
        if torch.compiler.is_dynamo_compiling():
            return None
        own = vars(module).get(COMPILED_CALL)
        return handler_of(module) or (None if isinstance(own, Attachment) else own)

    def write(module: nn.Module, value: Any) -> None:
        if (attachment := Attachment.of(module)) is None:
            vars(module)[COMPILED_CALL] = value
        else:
            attachment.compiled = value

    slot = property(read, write, lambda module: vars(module).pop(COMPILED_CALL))
    return SharedPatches(lambda: [(nn.Module, COMPILED_CALL, None, slot)])


def remove_mode(mode: TorchFunctionMode) -> list[TorchFunctionMode]:
    """Take ``mode`` off this thread's stack, wherever it stands. Returns the stack as it was."""
    stack = _take_modes()
    _push_modes([other for other in stack if other is not mode])
    return stack


def restore_modes(stack: list[TorchFunctionMode]) -> None:
    _take_modes()
    _push_modes(stack)


@contextmanager
def without_function_modes() -> Iterator[None]:
    """Turn off this thread's torch function modes. Tensor subclasses still see each call."""
    stack = _take_modes()
    try:
        yield
    finally:
        _push_modes(stack)


def _take_modes() -> list[TorchFunctionMode]:
    return [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]


def _push_modes(modes: list[TorchFunctionMode]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def saving_hooks() -> list[Callable]:
    """The pack hook of each ``saved_tensors_hooks`` block that this thread is in, outermost first."""
    stack = []
    try:
        while (pair := saved_tensor_hooks()) is not None:
            stack.append(pair)
            torch._C._autograd._pop_saved_tensors_default_hooks()
    finally:
        for pair in reversed(stack):
            torch._C._autograd._push_saved_tensors_default_hooks(*pair)
    return [pack for pack, _ in reversed(stack)]


def checkpoint_of(pack: Callable) -> Any:
    """The record of the ``checkpoint`` call that a pack hook belongs to, if any. It has a ``recompute_fn``."""
    frame = inspect.getclosurevars(pack).nonlocals.get("frame") if inspect.isfunction(pack) else None
    return frame if isinstance(frame, _CheckpointFrame) else None


def backward_id() -> int:
    """A number for the backward pass that this thread is running, or -1."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return backward_id() != -1


def enclosing_functions() -> list[Any]:
    """The ``ctx`` of each custom autograd function in whose ``forward`` this thread is; ``None`` if it gets none."""
    if torch._C._is_fwd_grad_enabled():  # which ``Function.apply`` turns off
        return []
    found, frame = [], sys._getframe()
    while frame.f_back is not None:
        code = frame.f_code
        if code.co_argcount and code.co_name == "forward":
            first = frame.f_locals.get(code.co_varnames[0])
            found += [first] * isinstance(first, torch.autograd.function.BackwardCFunction)
        frame = frame.f_back
    return found or [None] * (not torch.is_inference_mode_enabled())


def function_arguments(ctx: Any) -> list[Any]:
    """The other arguments of the ``forward`` in which this thread is, given its ``ctx`` from `enclosing_functions`."""
    frame = sys._getframe()
    while frame.f_back is not None:
        code = frame.f_code
        if code.co_argcount and code.co_name == "forward" and frame.f_locals.get(code.co_varnames[0]) is ctx:
            values, rest = frame.f_locals, inspect.getargs(code).varargs
            return [*map(values.get, code.co_varnames[1 : code.co_argcount]), *values.get(rest or "", ())]
        frame = frame.f_back
    return []


def intercept_backward(node: Any, around: Callable) -> None:
    """Have autograd call ``around(backward, *grads)`` for one call of a custom autograd function."""
    reference = weakref.ref(node)  # a cycle would keep the activations until a collection

    def apply(method: Callable, *grads: Any) -> Any:
        return around(functools.partial(method, reference()), *grads)

    for name in ("apply", "apply_boxed"):  # autograd looks these up on the node
        if hasattr(type(node), name):
            vars(node).setdefault(name, functools.partial(apply, getattr(type(node), name)))


def wrap_backward(node: Any, context: Callable[[], AbstractContextManager]) -> None:
    """Have the ``backward`` of one call of a custom autograd function run in ``context()``."""

    def around(backward: Callable, *grads: Any) -> Any:
        with context():
            return backward(*grads)

    intercept_backward(node, around)
