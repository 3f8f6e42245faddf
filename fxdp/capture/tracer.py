"""Dynamo, set up so that its guards can be trusted and nothing of the user's own ``torch.compile`` is touched."""

import itertools
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import fx

from fxdp import _torch
from fxdp.capture import entry
from fxdp.capture.blind_spots import ExtraGuards, refuse_mistakes
from fxdp.capture.failures import Incompatible, SwitchedOff, explain, incompatible
from fxdp.runtime.arguments import Call
from fxdp.runtime.redirect import Redirect

# Turns a captured graph and its example inputs into the function that runs in its place.
Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable]

_MOST_VARIANTS = 64
_numbers = itertools.count()


class Tracer:
    """Calls a model through Dynamo, which traces when no earlier trace's guards hold.

    Attributes:
        traces: How many graphs it has compiled.
        streak: How many calls in a row needed a new trace.

    Raises:
        Uncaptured: Also from the constructor, if this torch cannot serve.
    """

    def __init__(self, backend: Backend) -> None:
        self.streak = self.traces = 0
        self._backend, self._variants = backend, list[Callable]()
        self._has_run, self._guards = False, ExtraGuards()
        # Dynamo keeps its cache, its limit and its memory of which sizes vary per code object.
        name = f"call_model_{next(_numbers)}"
        self._code = entry.call_model.__code__.replace(co_name=name)
        function = types.FunctionType(self._code, dict(vars(entry)), name)
        try:
            _torch.load_dynamo()
            if not (absent := _torch.missing(_torch.Feature.GRAPH_FORM)):
                self._apply_settings = _torch.dynamo_settings()
                self._compiled = torch.compile(function, backend=_weak_backend(weakref.ref(self)), fullgraph=True)
        except Exception as error:
            raise incompatible("TorchDynamo cannot be set up", error) from error
        if absent:
            raise Incompatible(_torch.lack(absent))
        weakref.finalize(self, _torch.forget_compiled, self._code).atexit = False

    def __call__(self, model: Any, call: Call, criterion: Any, keep: bool, redirect: Redirect | None) -> Any:
        if not _torch.stance_is_safe():
            raise SwitchedOff
        if len(self._variants) >= _MOST_VARIANTS or not self._guards.hold():
            _torch.forget_compiled(self._code)
            self._variants, self._guards = [], ExtraGuards()
        self._has_run, known = False, len(self._variants)
        hooks = str(_torch.global_module_hooks())
        axes = [
            (tensor, axis)
            for path, tensor, axis in call.slots
            if type(axis) is int and (criterion is not None or path[0] != call.target_key)
        ]
        target = None if criterion is None else call.target
        restore = self._apply_settings()
        try:
            with _torch.dynamic_axes(axes), _torch.quiet_fake_tensors(), redirect or nullcontext():
                return self._compiled(axes, hooks, model, call.args, call.kwargs, criterion, target, keep)
        except entry.NotTraced:
            _torch.stop_skipping(self._code)
            raise SwitchedOff from None
        except Exception as error:
            if self._has_run:
                raise
            raise explain(error) from error
        finally:
            restore()
            self.streak = self.streak + 1 if len(self._variants) > known else 0

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> int:
        refuse_mistakes()
        _torch.modernize_graph(module)
        # Dynamo has inlined every override, and the hooks of a checkpoint around the net must not see fake tensors.
        with _torch.without_torch_function(), _hiding_saved_tensors():
            self._variants.append(self._backend(module, inputs))
        self._guards.add_trace()
        self.traces += 1
        return len(self._variants) - 1

    def _run(self, variant: int, inputs: tuple) -> Any:
        self._has_run = True
        with _torch.without_torch_function():
            return self._variants[variant](*inputs)


def _hiding_saved_tensors() -> AbstractContextManager:
    if _torch.saved_tensor_hooks() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def _weak_backend(tracer: Callable[[], Any]) -> Backend:
    """Dynamo keeps a backend for the life of the process; the programs and their memory must not stay with it."""

    def fxdp_backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable:
        variant = tracer()._compile(module, inputs)
        return lambda *args: tracer()._run(variant, args)

    return fxdp_backend
