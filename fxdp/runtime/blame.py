"""Saying which replica raised an error. The error keeps its type and its traceback, and gains notes."""

import functools
import linecache
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from fxdp import _torch, tree
from fxdp.runtime.history import nodes_behind

Place = tuple[int, torch.device]

current_replica: ContextVar[Place | None] = ContextVar("current_replica", default=None)

_REMEMBERED_COUNTS = 256


def add_note(error: BaseException, note: str) -> None:
    """Add a note to ``error``, even to a frozen dataclass, which refuses the attribute that holds the notes."""
    vars(error).setdefault("__notes__", [])
    error.add_note(note)


def blame(error: BaseException, index: int, device: torch.device) -> BaseException:
    add_note(error, f"Raised in replica {index} on {device}.")
    return error


def require(condition: Tensor, message: str, line: str) -> None:
    """Run the user's ``assert`` at ``line``."""
    if not condition:
        error = AssertionError(message)
        error.add_note(f"Asserted at {line}, of the whole batch.")
        raise error


@contextmanager
def as_replica(place: Place | None, body: Any = None) -> Iterator[None]:
    """Name the replica, and the user's line behind the generated module ``body``, in any error of the block."""
    token = current_replica.set(place)
    try:
        yield
    except Exception as error:
        if isinstance(body, fx.GraphModule) and (stack := _traced_stack(error, body)):
            add_note(error, f"The operation was traced at:\n{stack}")
        if place:
            blame(error, *place)
        raise
    finally:
        current_replica.reset(token)


def _traced_stack(error: Exception, body: fx.GraphModule) -> str:
    """The user's frames behind the line of generated code that failed."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_code is body.forward.__code__:
            name = linecache.getline(frame.f_code.co_filename, line).partition("=")[0].strip()
            stack = next((node.stack_trace or "" for node in body.graph.nodes if node.name == name), "")
            frames = re.split(r'(?m)^(?= *File ")', stack)
            return "".join(frame for frame in frames if ", in call_model" not in frame).rstrip()
    return ""


class BackwardBlame:
    """Makes a replica's custom functions and hooks name it in errors, as autograd calls them outside `as_replica`."""

    def __init__(self) -> None:
        # Finding them takes a walk, which is skipped for an autograd history with as many nodes as one without.
        self._counts_without: set[int] = set()
        # Seeing hooks takes a mode that slows every operator, so it stays on only for a model that registers any.
        self._hookless: set[int] = set()

    def call(self, replica: Callable[[], Any], given: Any, index: int, devices: Sequence[torch.device]) -> Any:
        """Run ``replica`` and mark what it leaves for backward. ``given`` holds the tensors made before it."""
        first = _torch.next_node_number()
        hooks = _HookMarker((index, devices[index]))
        is_watching = torch.is_grad_enabled() and index not in self._hookless
        with hooks if is_watching else nullcontext():
            output = replica()
        if is_watching and not hooks.has_marked:
            self._hookless.add(index)
        count = _torch.next_node_number() - first
        if count and count not in self._counts_without:
            behind = nodes_behind(tree.tensors(output), stop=tree.tensors(given))
            nodes = [node for node in behind if isinstance(node, torch.autograd.function.BackwardCFunction)]
            for node in nodes:
                _torch.intercept_backward(node, functools.partial(_run_backward, index, devices))
            if not nodes and len(self._counts_without) < _REMEMBERED_COUNTS:
                self._counts_without.add(count)
        return output


class _HookMarker(TorchFunctionMode):
    def __init__(self, place: Place) -> None:
        super().__init__()
        self.has_marked, self._place = False, place

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.register_hook and not isinstance(args[0], nn.Parameter):  # whose hooks outlive the call
            self.has_marked = True
            return func(args[0], functools.partial(_run_hook, self._place, args[1]))
        return func(*args, **(kwargs or {}))


# Not `as_replica`, for contextlib assigns to an error on its way out. A frozen dataclass refuses that.
def _run_hook(place: Place, hook: Callable, grad: Tensor) -> Any:
    try:
        return hook(grad)
    except Exception as error:
        blame(error, *place)
        raise


def _run_backward(index: int, devices: Sequence[torch.device], backward: Callable, *grads: Any) -> Any:
    try:
        return backward(*grads)
    except Exception as error:
        # Under sync_batchnorm one replica's walk reaches the nodes of the others.
        device = next((t.device for t in tree.tensors(grads) if t.device in devices), devices[index])
        blame(error, index if devices[index] == device else devices.index(device), device)
        raise
