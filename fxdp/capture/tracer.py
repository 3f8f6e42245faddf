"""Dynamo, set up so that its guards can be trusted and nothing of the user's own ``torch.compile`` is touched."""

import functools
import itertools
import random
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import fx

from fxdp import _torch
from fxdp.arguments.call import Call
from fxdp.capture import entry
from fxdp.capture.batchnorm import process_group_name
from fxdp.capture.blind_spots import ExtraGuards, refuse_mistakes
from fxdp.capture.caches import Lookup
from fxdp.capture.declared import Interrupted
from fxdp.capture.failures import SwitchedOff, Uncaptured, explain
from fxdp.capture.garbage import TRACE_GARBAGE
from fxdp.capture.messages import Message
from fxdp.capture.observer import Needs, TraceObserver, current_observer
from fxdp.capture.prepared import Preparations, Prepared
from fxdp.capture.subclass_replay import SubclassReplay, with_metadata
from fxdp.devices.redirect import Redirect
from fxdp.model.naming import display_name
from fxdp.progress import Activity
from fxdp.runtime.lazy.tensor import LazyTensor

# Turns a captured graph and its example inputs into the function that runs in its place.
Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable]

_MOST_VARIANTS = 64
_numbers = itertools.count()


class _Variant(NamedTuple):
    """One compiled graph.

    Attributes:
        draws: The calls of Python's ``random`` that Dynamo makes just before it runs the graph.
        lookups: The entries of caches that the graph has computed anew.
        replay: Finds the results' classes, if the trace has taken a tensor subclass for a plain tensor.
    """

    run: Callable
    draws: list[_torch.Draw]
    lookups: list[Lookup]
    replay: SubclassReplay | None


class Tracer:
    """Calls a model through Dynamo, which traces when no earlier trace's guards hold.

    Attributes:
        traces: How many graphs it has compiled.
        attempts: How many traces it has begun.
        latest: The name of the trace that served the latest call.
        may_trace: Whether a call may begin a trace.
        preferred: The name of the only trace that may serve a call, where several could.
    """

    def __init__(self, backend: Backend, needs: Needs) -> None:
        _torch.check_torch()
        self.attempts = self.traces = 0
        self.latest, self.may_trace = "", True
        self.preferred: str | None = None
        self._backend, self._needs = backend, needs
        self._variants: list[_Variant] = []
        self._messages: dict[str, list[Message]] = {}  # by trace
        self._preparations, self._guards = Preparations(), ExtraGuards()
        self._hidden: frozenset[type] = frozenset()
        self._has_run = False
        self._activity: Activity | None = None
        self._arguments: dict[str, Any] = {}  # of the call in progress
        self._draws: list[_torch.Draw] = []
        # Dynamo keeps its cache, its limit and its memory of which sizes vary per code object.
        name = f"call_model_{next(_numbers)}"
        self._code = entry.call_model.__code__.replace(co_name=name)
        self._namespace = dict(vars(entry))
        function = types.FunctionType(self._code, self._namespace, name)
        _torch.ignore_grad_warning()
        self._apply_settings = _torch.dynamo_settings()
        self._compiled = _torch.compile_whole(function, _weak_backend(weakref.ref(self)))
        _torch.trace_as_plain(LazyTensor, lambda: current_observer.get(None) is not None, "_fxdp_has_data")
        weakref.finalize(self, _torch.forget_compiled, self._code).atexit = False

    def __call__(self, model: Any, call: Call, criterion: Any, keep: bool, redirect: Redirect | None) -> Any:
        """Call the model. If a trace with a tensor subclass fails, trace once more with that subclass hidden."""
        hidden = self._hidden
        try:
            return self._call(model, call, criterion, keep, redirect)
        except Uncaptured as failure:
            # The metadata is found for the whole batch, so the trace of one shard cannot use it.
            if failure.subclasses <= hidden or not self._needs.symbolic_batch:
                raise
            self._hidden |= failure.subclasses
        try:
            return self._call(model, call, criterion, keep, redirect)
        except Uncaptured as failure:
            if failure.subclasses:  # so they were not the cause
                self._hidden = hidden
            raise

    def _call(self, model: Any, call: Call, criterion: Any, keep: bool, redirect: Redirect | None) -> Any:
        if not _torch.stance_is_safe():
            raise SwitchedOff
        if len(self._messages) >= _MOST_VARIANTS or not self._guards.hold():
            _torch.forget_compiled(self._code)
            self._variants, self._messages, self._preparations, self._guards = [], {}, Preparations(), ExtraGuards()
        self._has_run, self._draws, self._random_state = False, [], random.getstate()
        hooks, skipped = str((_torch.global_module_hooks(), process_group_name())), entry.SkippedTraces()
        if self.preferred:
            vars(skipped).update(dict.fromkeys(self._messages.keys() - {self.preferred}))
        left_out = call.target_key if criterion is None else None
        axes: list[Any] = [(tensor, axis) for path, tensor, axis in call.marks if path[0] != left_out]
        batch = axes[:1] if call.open_axes else axes
        target = None if criterion is None else call.target
        name = f"trace_{self.attempts}" if self.may_trace else None
        observer = TraceObserver(name, self._needs, self._preparations, call.checks_devices, self._hidden)
        observer.on_start = functools.partial(self._note_start, model)
        given = batch, hooks, skipped, Prepared(), model, call.args, call.kwargs, criterion, target, keep
        self._arguments = dict(zip(self._code.co_varnames, given, strict=False))
        self._preparations.fill(self._arguments, self._namespace)
        token, restore = current_observer.set(observer), self._apply_settings()
        try:
            with _torch.dynamic_axes(axes), _torch.quiet_fake_tensors(), redirect or nullcontext():
                result, self.latest, values = self._compiled(*given)
        except entry.NotTraced:
            _torch.stop_skipping(self._code)
            raise SwitchedOff from None
        except Exception as error:
            if self._has_run:
                raise
            self.undo_draws()
            if isinstance(observer.refusal, Interrupted):
                self._note_end("it will start over")
                raise Interrupted(observer.refusal.action) from None
            raise self._note_failure(explain(error, observer)) from error
        finally:
            self._note_end()
            self._arguments = {}
            restore()
            _torch.stop_protecting_generators()
            current_observer.reset(token)
            if observer.has_started:
                _torch.stop_observing()
                self.attempts += not isinstance(observer.refusal, Interrupted)
        if observer.has_started:  # a trace without a tensor operation reaches no backend
            self._messages[self.latest] = observer.messages
            self._guards.add_environment(observer.environment)
        for message, arguments in zip(self._messages.get(self.latest, ()), values, strict=False):
            message.emit(*arguments)
        return result

    def _note_start(self, model: Any) -> None:
        TRACE_GARBAGE.note_trace()
        if self._activity is None:
            self._activity = Activity(f"tracing {display_name(model)}")
            self._activity.start()

    def _note_end(self, failure: str | None = None) -> None:
        if self._activity is not None:
            activity, self._activity = self._activity, None
            activity.stop(failure)

    def _note_failure(self, failure: Exception) -> Exception:
        self._note_end(str(failure))
        return failure

    def undo_draws(self) -> None:
        """Take back the latest call's draws from Python's ``random``, so that the call can be made again."""
        _torch.undo_draws(self._random_state, self._draws)

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> int:
        _torch.stop_observing()
        observer = current_observer.get()
        refuse_mistakes(bool(observer.messages))
        _torch.modernize_graph(module)
        replay = SubclassReplay(module, self._hidden) if observer.subclasses.inputs else None
        # Dynamo has inlined every override, and the hooks of a checkpoint around the net must not see fake tensors.
        with _torch.without_torch_function(), _hiding_saved_tensors():
            run = self._backend(module, inputs)
        self._variants.append(_Variant(run, observer.draws, list(observer.caches.lookups.values()), replay))
        self._guards.add_trace()
        self._guards.add_environment(observer.environment)
        self._messages[str(observer.name)] = observer.messages
        self.traces += 1
        return len(self._variants) - 1

    def _run(self, number: int, inputs: tuple) -> Any:
        _torch.stop_protecting_generators()  # the graph may rewind a generator, as a checkpoint does
        variant = self._variants[number]
        self._draws = variant.draws
        for lookup in variant.lookups:
            lookup.require_current(self._arguments, self._namespace)
        examples = variant.replay(inputs) if variant.replay else None
        self._has_run = True
        self._note_end()
        TRACE_GARBAGE.resume_unless_traced()
        with _torch.without_torch_function():
            results = variant.run(*inputs)
        return results if examples is None else with_metadata(results, examples, inputs)


def _hiding_saved_tensors() -> AbstractContextManager:
    if _torch.saved_tensor_hooks() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def _weak_backend(tracer: Callable[[], Any]) -> Backend:
    """A Dynamo backend that refers weakly to the tracer.

    Dynamo keeps a backend for the life of the process; the programs and their memory must not stay with it.
    """

    def fxdp_backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable:
        variant = tracer()._compile(module, inputs)
        return lambda *args: tracer()._run(variant, args)

    return fxdp_backend
