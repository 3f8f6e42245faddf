"""Dynamo, set up so that its guards can be trusted and nothing of the user's own ``torch.compile`` is touched."""

import functools
import random
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from fxdp import _torch
from fxdp.arguments.call import Call
from fxdp.capture import entry
from fxdp.capture.batchnorm import process_group_name
from fxdp.capture.blind_spots import refuse_mistakes
from fxdp.capture.declared import Interrupted
from fxdp.capture.failures import SwitchedOff, Uncaptured, explain
from fxdp.capture.garbage import TRACE_GARBAGE
from fxdp.capture.known_failures import KnownFailures
from fxdp.capture.observer import Needs, TraceObserver, current_observer
from fxdp.capture.prepared import Prepared
from fxdp.capture.subclass_replay import SubclassReplay, with_metadata
from fxdp.capture.traces import CACHE, Traces, Variant
from fxdp.devices.redirect import Redirect
from fxdp.model.naming import display_name
from fxdp.progress import Activity
from fxdp.runtime.lazy.tensor import LazyTensor

# Compiles a captured graph, given its example inputs.
Backend = Callable[[fx.GraphModule, Sequence[Any]], Any]
# Turns what a backend has compiled, and the inputs of a call, into the function that runs in the graph's place.
Bind = Callable[[Any, Sequence[Any]], Callable]

_current_tracer: ContextVar["Tracer"] = ContextVar("current_tracer")


class _DoesNotFit(Exception):
    """Another model's trace has passed its guards, but cannot serve this one. Nothing has run."""


class Tracer:
    """Calls a model through Dynamo, which traces when no earlier trace's guards hold.

    Args:
        bind: Is called once for each graph that serves this tracer. By default the backend's result is what runs.

    Attributes:
        traces: How many graphs have served it, whether it has compiled them itself or another tracer has.
        attempts: How many traces it has begun.
        latest: The name of the trace that served the latest call.
        may_trace: Whether a call may begin a trace.
        preferred: The name of the only trace that may serve a call, where several could.
        kind: Tracers of one kind may share their traces. It holds whatever the backend reads that no guard checks.
    """

    def __init__(self, backend: Backend, needs: Needs, bind: Bind = lambda compiled, _: compiled) -> None:
        _torch.check_torch()
        self.attempts = self.traces = 0
        self.latest, self.may_trace = "", True
        self.preferred: str | None = None
        self.kind: tuple | None = None
        self._backend, self._needs, self._bind = backend, needs, bind
        self._runs = weakref.WeakKeyDictionary[Variant, Callable]()
        self._hidden: frozenset[type] = frozenset()
        self._has_run, self._may_share = False, True
        self._activity: Activity | None = None
        self._scope: tuple[Traces, dict[str, Any]] | None = None  # of the call in progress
        self._draws: list[_torch.Draw] = []
        self._traces: Traces | None = None
        self._failures = KnownFailures()
        _torch.ignore_grad_warning()
        self._apply_settings = _torch.dynamo_settings()
        _torch.trace_as_plain(LazyTensor, lambda: current_observer.get(None) is not None, "_fxdp_has_data")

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
        hooks, skipped = str((_torch.global_module_hooks(), process_group_name())), entry.SkippedTraces()
        left_out = call.target_key if criterion is None else None
        axes: list[Any] = [(tensor, axis) for path, tensor, axis in call.marks if path[0] != left_out]
        batch = axes[:1] if call.open_axes else axes
        target = None if criterion is None else call.target

        def given() -> tuple:
            return batch, hooks, skipped, Prepared(), model, call.args, call.kwargs, criterion, target, keep

        traces = self._choose_traces(given, axes, redirect)
        if self.preferred:
            vars(skipped).update(dict.fromkeys(traces.messages.keys() - {self.preferred}))
        # An error of ``capture="graph"`` must be this model's own.
        shares_failures = self.kind is not None and self._needs.operation and self.may_trace
        kind = self.kind, call.rows, call.open_axes, call.checks_devices, type(redirect), torch.is_grad_enabled(), hooks
        if shares_failures and not traces.messages:
            self._failures.raise_if_known(kind, traces.names(given()))
        name = f"trace_{traces.attempts}" if self.may_trace else None
        observer = TraceObserver(name, self._needs, traces.preparations, call.checks_devices, self._hidden)
        observer.on_start = functools.partial(self._note_start, model)
        try:
            result, self.latest, values = self._call_dynamo(traces, given(), observer, axes, redirect)
            if observer.has_started:  # a trace without a tensor operation reaches no backend
                traces.messages[self.latest] = observer.messages
                traces.guards.add_environment(observer.environment)
        except Uncaptured as failure:
            if shares_failures:
                self._failures.add(kind, failure, observer, traces.namespace)
            raise
        except _DoesNotFit:
            self._leave()
            self._may_share = False
            return self._call(model, call, criterion, keep, redirect)
        finally:
            if observer.has_started:
                self._offer(traces)
        for message, arguments in zip(traces.messages.get(self.latest, ()), values, strict=False):
            message.emit(*arguments)
        return result

    def _call_dynamo(
        self, traces: Traces, given: tuple, observer: TraceObserver, axes: list, redirect: Redirect | None
    ) -> Any:
        self._has_run, self._draws, self._random_state = False, [], random.getstate()
        self._scope = traces, traces.scope(given)
        tokens, restore = (current_observer.set(observer), _current_tracer.set(self)), self._apply_settings()
        try:
            with _torch.dynamic_axes(axes), _torch.quiet_fake_tensors(), redirect or nullcontext():
                return traces.function(*given)
        except entry.NotTraced:
            _torch.stop_skipping(traces.code)
            raise SwitchedOff from None
        except Exception as error:
            if self._has_run:
                raise
            self.undo_draws()
            if isinstance(error, _DoesNotFit):
                raise
            if isinstance(observer.refusal, Interrupted):
                self._note_end("it will start over")
                raise Interrupted(observer.refusal.action) from None
            raise self._note_failure(explain(error, observer)) from error
        finally:
            self._note_end()
            self._scope = None
            restore()
            _torch.stop_protecting_generators()
            current_observer.reset(tokens[0])
            _current_tracer.reset(tokens[1])
            if observer.has_started:
                _torch.stop_observing()
                traces.attempts += 1
                self.attempts += not isinstance(observer.refusal, Interrupted)

    # --- Sharing traces ---

    def _choose_traces(self, given: Callable[[], tuple], axes: list, redirect: Redirect | None) -> Traces:
        """The traces for this call. Until it has one of its own, the tracer looks for another model's that fit."""
        if (own := self._traces) and own.is_full and len(own.users) > 1:
            self._leave()
        elif own and (own.is_full or not own.guards.hold()):
            own.forget()
        if self.kind is not None and self._may_share and not (self._traces and self._traces.messages):
            with _torch.dynamic_axes(axes), redirect or nullcontext():
                self._traces = CACHE.find(self.kind, given) or self._traces
        self._traces = self._traces or Traces(_dynamo_backend)
        self._traces.users.add(self)
        return self._traces

    def _offer(self, traces: Traces) -> None:
        """After an attempt, let other models find these traces, or take them away if they have become private."""
        if self.kind is not None:
            traces.check_the_rest()
            CACHE.update(traces, self.kind)
            for other in set(traces.users) - {self} if traces.is_private else ():
                other._leave()

    def _leave(self) -> None:
        if self._traces:
            self._traces.users.discard(self)
        self._traces = None
        self._runs.clear()

    def __del__(self) -> None:
        if traces := vars(self).get("_traces"):
            traces.guards.release_attributes()

    # --- Progress ---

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

    # --- Compiling and running ---

    def undo_draws(self) -> None:
        """Take back the latest call's draws from Python's ``random``, so that the call can be made again."""
        _torch.undo_draws(self._random_state, self._draws)

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> int:
        _torch.stop_observing()
        assert self._scope is not None
        observer, traces = current_observer.get(), self._scope[0]
        refuse_mistakes(bool(observer.messages))
        _torch.modernize_graph(module)
        traces.check_graph(module)
        replay = SubclassReplay(module, self._hidden) if observer.subclasses.inputs else None
        # Dynamo has inlined every override, and the hooks of a checkpoint around the net must not see fake tensors.
        with _torch.without_torch_function(), _hiding_saved_tensors():
            compiled, lookups = self._backend(module, inputs), list(observer.caches.lookups.values())
            variant = Variant(compiled, len(module.graph.nodes), _aliases(inputs), observer.draws, lookups, replay)
            self._adopt(variant, inputs)
        traces.variants.append(variant)
        traces.guards.add_trace()
        traces.guards.add_environment(observer.environment)
        traces.messages[str(observer.name)] = observer.messages
        return len(traces.variants) - 1

    def _adopt(self, variant: Variant, inputs: Sequence[Any]) -> Callable:
        if _aliases(inputs) != variant.aliases:
            raise _DoesNotFit
        run = self._runs[variant] = self._bind(variant.compiled, inputs)
        self.traces += 1
        return run

    def _run(self, number: int, inputs: tuple) -> Any:
        _torch.stop_protecting_generators()  # the graph may rewind a generator, as a checkpoint does
        assert self._scope is not None
        traces, arguments = self._scope
        variant = traces.variants[number]
        self._draws = variant.draws
        for lookup in variant.lookups:
            lookup.require_current(arguments, traces.namespace)
        examples = variant.replay(inputs) if variant.replay else None
        with _torch.without_torch_function():
            run = self._runs.get(variant) or self._adopt(variant, inputs)
            self._has_run = True
            self._note_end()
            TRACE_GARBAGE.resume_unless_traced()
            results = run(*inputs)
        return results if examples is None else with_metadata(results, examples, inputs)


def _aliases(inputs: Sequence[Any]) -> list[int]:
    """For each input, the position of the first one with the same memory."""
    first: dict[Hashable, int] = {}
    has_memory = (isinstance(x, Tensor) and type(x) is not LazyTensor and x.layout == torch.strided for x in inputs)
    return [first.setdefault(_torch.storage_id(inputs[n]), n) if flag else n for n, flag in enumerate(has_memory)]


def _hiding_saved_tensors() -> AbstractContextManager:
    if _torch.saved_tensor_hooks() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def _dynamo_backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable:
    """Hands a graph to the tracer whose call is in progress, and so does the function that it returns.

    Dynamo keeps both for a long time; the programs and their memory must not stay with them.
    """
    variant = _current_tracer.get()._compile(module, inputs)
    return lambda *args: _current_tracer.get()._run(variant, args)
