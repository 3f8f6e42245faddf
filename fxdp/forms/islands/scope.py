"""One call of an opened model: its own code runs, and its calls of modules and heavy functions are spread."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from fxdp import _torch, libraries, tree
from fxdp.arguments.call import Call
from fxdp.declared.registry import Declaration, declaration_of
from fxdp.devices.redirect import ALWAYS_REDIRECTED, spans_devices
from fxdp.forms.graph import recomputation
from fxdp.forms.graph.batch_axes import island_call
from fxdp.forms.graph.executable import Declined, Executable, Request, refuse_effects
from fxdp.forms.graph.planner import Plan
from fxdp.forms.islands import hidden_work
from fxdp.forms.islands.declared import site_key, with_declared_axes
from fxdp.forms.islands.interception import COMPILED_CALLS, DECLARED_CALLS, SCRIPT_CALLS, InIsland, OutsideScope
from fxdp.forms.islands.one_device import OneDevice
from fxdp.forms.islands.record import Record
from fxdp.forms.islands.registry import Registry, Site, callee_of
from fxdp.forms.islands.work import HEAVY_FUNCTIONS, is_grouped, multiply_adds
from fxdp.passes.analysis.work import Work
from fxdp.runtime.copies.record import CopyRecord
from fxdp.runtime.lazy.tensor import split_axis
from fxdp.runtime.ops import recurrent
from fxdp.runtime.shards import Split

_NOT_RUN: Any = object()
_TO = Tensor.to
_DATA_ACCESS = (Tensor.data.__get__, Tensor.data.__set__, Tensor.numpy, Tensor.__array__)  # type: ignore[attr-defined]
_WATCHED = frozenset([*HEAVY_FUNCTIONS, *_DATA_ACCESS])


class TooSmall(Declined):
    """Spreading would cost more than it gains."""


class Scope(OneDevice):
    """Intercepts this thread's calls within ``with``.

    Args:
        model: The whole model.
        root: A module that is known not to be captured, if any.
    """

    edits: CopyRecord

    def __init__(self, registry: Registry, model: nn.Module, root: Any = None) -> None:
        super().__init__(registry.options, model)
        self.record = Record()
        self._registry, self._root = registry, root
        self.edits = CopyRecord(registry.options.devices, registry.costs, is_opened=True)
        self._redirects = self.device.type != "cpu"
        self._spreads = True
        self._ordinary: set[Callable] = set()  # functions that matter only if they name a device, or raise
        self._occurrences: Counter[Site] = Counter()
        self._running: list[Declaration] = []  # the declared code that the current line stands in

    def __enter__(self) -> Self:
        self._backward = _torch.backward_id()
        libraries.load()
        for calls in (DECLARED_CALLS, SCRIPT_CALLS, COMPILED_CALLS):
            calls.add(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for calls in (DECLARED_CALLS, SCRIPT_CALLS, COMPILED_CALLS):
            calls.discard(self)
        self.edits.finish(self._registry.weights.invalidate)

    # --- Modules ---

    def handler_of(self, module: nn.Module) -> Callable | None:
        return super().handler_of(module) or (functools.partial(self.call_module, module) if self._spreads else None)

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (original := _torch.call_past_compile(module)) is not None:
            return original(*args, **kwargs)
        plain = functools.partial(_torch.call_without_dispatch, module)
        if module is self._root or not self._spreads:
            return plain(*args, **kwargs)
        site = self._registry.module_site(module)
        return self._call(module, site, plain, args, kwargs) if site.planner else plain(*args, **kwargs)

    def call_criterion(self, criterion: Any, *args: Any) -> Any:
        """Call the criterion. Unlike other modules, it is tried as an island even if it has no weights."""
        if isinstance(criterion, nn.Module):
            self._registry.module_site(criterion, is_required=True)
            return criterion(*args)
        return self._call(criterion, self._registry.function_site(id(criterion)), criterion, args, {})

    def _call(self, part: Any, site: Site, plain: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run ``part`` as an island, or else open it."""
        result, request, plan = self._try_island(part, site, args, kwargs)
        if result is not _NOT_RUN:
            return result
        if plan is None or plan.declined is TooSmall:  # and so is each of its parts
            self._spreads = False
            try:
                return plain(*args, **kwargs)
            finally:
                self._spreads = True
        self.record.opened[id(part)] = part, str(plan.failure)
        self.record.work += hidden_work.of_failed_trace(plan)
        self._registry.learn_from(plan, (args, kwargs))
        try:
            return plain(*args, **kwargs)
        except Exception as error:
            if request and site.planner and not isinstance(error, _torch.StopRecomputation):
                site.planner.forget(request)
            raise

    # --- Functions ---

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Opened code may call thousands of functions, so an ordinary one takes the shortest way."""
        if torch.compiler.is_dynamo_compiling():  # the user's own torch.compile is tracing
            return func(*args, **(kwargs or {}))
        named = args[1] if func is _TO and len(args) > 1 else kwargs.get("device") if kwargs else None
        is_here = named is None or type(named) is torch.dtype or (type(named) is torch.device and named == self.device)
        if not (is_here and func in self._ordinary):
            return self._intercept(func, types, args, kwargs)
        try:
            return func(*args, **kwargs) if kwargs else func(*args)
        except RuntimeError:
            if not (self._redirects and _torch.backward_id() == self._backward and spans_devices(args, kwargs or {})):
                raise
        args, kwargs = self.bring_together(func, args, kwargs or {})
        return func(*args, **kwargs)

    def _intercept(self, func: Callable, types: Any, args: Any, kwargs: Any) -> Any:
        if _torch.backward_id() != self._backward:  # on torch 2.10 a backward that starts here keeps this mode
            return func(*args, **(kwargs or {}))
        if declaration := declaration_of(func):
            return self.call_declared(declaration, functools.partial(self._call_operator, func), args, kwargs or {})
        if isinstance(func, (_torch.OpOverload, _torch.OpOverloadPacket)):
            return self._call_operator(func, *args, **(kwargs or {}))
        if func is Tensor.data_ptr:
            self.record.work += hidden_work.of_address_reader()
        elif not (self.origins or func in _WATCHED or func in ALWAYS_REDIRECTED):
            self._ordinary.add(func)
        if func not in _WATCHED:
            return (
                super().__torch_function__(func, types, args, kwargs)
                if self._redirects
                else func(*args, **(kwargs or {}))
            )
        if func in _DATA_ACCESS:
            for tensor in args:
                self.edits.touch(tensor)
            return self.call(func, args, kwargs or {})
        return self._call_function(func, args, kwargs or {})

    def _call_function(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run a heavy function, as an island if that pays.

        On GPUs a function is spread only once its work has been counted at these shapes, and found to pay.
        """
        registry, is_open = self._registry, self._spreads
        key = (function, *_shapes(args)) if is_open and not registry.costs.spreads_all_work else None
        if is_open:
            site = self._function_site(function, args, key)
            result = self._try_island(function, site, args, kwargs)[0]
            if result is not _NOT_RUN:
                return result
        result = self.call(function, args, kwargs)
        count = multiply_adds(function, result, args)
        self.record.work += Work(count)
        if key is not None and key not in registry.counted:
            registry.remember_count(key, registry.costs.dense_multiply_adds(count, count * is_grouped(function, args)))
        return result

    def _function_site(self, function: Callable, args: tuple, key: Hashable) -> Site | None:
        count = self._registry.counted.get(key, 0)
        if key is not None and not self._registry.costs.island_pays(count, 0, self._is_half(args), False):
            return None
        weights = tuple(value.shape for value in args if isinstance(value, nn.Parameter))
        return self._registry.function_site((function, weights, *(arg for arg in args[:1] if isinstance(arg, str))))

    def call_declared(self, declaration: Declaration, plain: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run code that is declared per sample, as an island if it can be one. ``plain`` runs it as usual."""
        if declaration in self._running:
            return plain(*args, **kwargs)
        if declaration.is_ordinary:
            return self._call_ordinary(plain, args, kwargs)
        self._running.append(declaration)
        try:
            if declaration.replacement:
                result = declaration.replacement(*args, **kwargs) if self._spreads else NotImplemented
                return plain(*args, **kwargs) if result is NotImplemented else result
            estimating = functools.partial(self._run_estimating, declaration, plain)
            if not self._spreads:
                return estimating(*args, **kwargs)
            site = self._registry.function_site(site_key(declaration, args, kwargs))
            return self._call(declaration.run, site, estimating, args, kwargs)
        finally:
            self._running.pop()

    def _call_ordinary(self, plain: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run code without intercepting its functions, unless an operand may have to be brought over."""
        modes = _torch.remove_mode(self)
        try:
            if not self.origins and all(own.device == self.device for own in _operands((*args, *kwargs.values()))):
                return plain(*args, **kwargs)
        finally:
            _torch.restore_modes(modes)
        return plain(*args, **kwargs)

    # --- Work that no function of torch shows ---

    def _run_estimating(self, declaration: Declaration, plain: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """Run declared code as usual. What cannot be counted in it is estimated, as it would be for a shard."""
        record, known = self.record, self.record.work.uncounted
        result = plain(*args, **kwargs)
        if record.work.uncounted != known:
            record.work = record.work._replace(uncounted=known) + hidden_work.of_declared(declaration, args, kwargs)
        return result

    def _call_operator(self, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = self.record.work
        result = (
            super().__torch_function__(operator, (), args, kwargs) if self._redirects else operator(*args, **kwargs)
        )
        # Its count takes the place of whatever its kernel has called.
        self.record.work = before + hidden_work.of_operator(operator, args, kwargs, result)
        return result

    def call_script(self, script: Any, plain: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run TorchScript that has not been traced. Its work is counted the first time that it gets these shapes."""
        owner = getattr(script, "owner", script)
        key = hash(owner), script.name, *_shapes((*args, *kwargs.values()))
        if (work := self._registry.scripts.get(key)) is None:
            with OutsideScope():
                result, work = hidden_work.run_counting(plain, args, kwargs)
            self._registry.remember_script(key, work)
        else:
            result = plain(*args, **kwargs)
        self.record.work += work
        return result

    def note_compiled(self, function: Any) -> None:
        self.record.work += Work.unknown(getattr(function, "__name__", type(function).__name__))

    # --- Both ---

    def _try_island(
        self, part: Any, site: Site | None, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[Any, Request | None, Plan | None]:
        """Run ``part`` as an island if it can be one.

        Returns the result or `_NOT_RUN`, what was asked of the planner, and its answer. No plan means too small.
        """
        self.record.calls[id(part)] += 1
        key = id(site.planner if site and isinstance(part, nn.Module) else part)  # a module may be made anew
        recorded = recomputation.recall(key)
        if recorded is not recomputation.UNRECORDED:
            if recorded is None or recorded.failure:
                return _NOT_RUN, None, recorded
            site = site or self._function_site(part, args, None)
        elif not recomputation.resume_in_backward(self.resumed(), self._outer_hooks):
            self.record.kept[id(part)] = part, "it runs under saved-tensor hooks, which may run it again"
            return _NOT_RUN, None, None
        result, request, plan = _NOT_RUN, None, None
        if site is not None:
            with InIsland():
                result, request, plan = self._run(part, site, args, kwargs, recorded)
        recomputation.record(key, plan)
        return result, request, plan

    def _run(
        self, part: Any, site: Site, args: tuple, kwargs: dict[str, Any], recorded: Any
    ) -> tuple[Any, Request | None, Plan | None]:
        record, is_repeat = self.record, recorded is not recomputation.UNRECORDED
        occurrence, is_module = self._occurrences[site], isinstance(part, nn.Module)
        self._occurrences[site] += 1
        is_graphed = is_module and occurrence < self._registry.costs.graphed_runs_per_module
        shapes = is_graphed, *_shapes((*args, *kwargs.values()))
        if not is_repeat and (reason := site.small.get(shapes)):
            record.kept[id(part)] = part, reason
            return _NOT_RUN, None, None
        may_draw = not recomputation.resume_in_functions(self.resumed())
        if recurrent.is_packed_call(part, args):
            return self._run_packed(part, args, may_draw or is_repeat)
        assert site.planner is not None
        call = island_call(args, kwargs, self.device, part if is_module else None)
        if declaration := declaration_of(part):
            call = with_declared_axes(call, declaration)
        request = Request(callee_of(part), call, is_island=True, site=site)
        request.weights, request.spreader = self._registry.weights, self._registry.spreader
        request.stores_arguments = declaration is not None or any(part is function for function in HEAVY_FUNCTIONS)
        if is_graphed:
            request.graphs = self._registry.graphs_of(site, occurrence, torch.is_grad_enabled())
        if is_repeat:
            result, plan = site.planner.repeat(request, recorded), recorded
        else:
            request.check = functools.partial(
                self._check, may_draw, is_graphed, self._is_half(args), _bytes_at_home(call)
            )
            result, plan = site.planner.run(request)
        if plan.declined is TooSmall:
            site.remember_small(shapes, str(plan.failure))
            record.kept[id(part)] = part, str(plan.failure)
        if plan.failure:
            return _NOT_RUN, request, replace(plan, error=None)
        if self.origins and (plan.moves_arguments or plan.redirects):
            self.origins.note_needed(tree.tensors((args, kwargs)))
        record.islands[id(part)] = part, request.outcome
        record.work += request.work()
        return result, request, plan

    def _check(
        self, may_draw: bool, is_graphed: bool, is_half: bool, at_home: int, program: Executable, work: Work
    ) -> None:
        # Left on the first device, it would leave only its results for a later island to send.
        costs, workload = self._registry.costs, program.workload
        spread = costs.dense_multiply_adds(work.spread, work.grouped)
        pays = costs.island_pays(spread, workload.operations, is_half, is_graphed, at_home * workload.shrinkage)
        if not (pays or program.effects.depends_on_split):
            if work.total > work.spread and not work.spread:
                raise Declined("its work mixes the rows of its arguments, or does not depend on them")
            raise TooSmall("too little work to pay for spreading")
        if program.effects.draws and not may_draw:
            raise Declined("it draws random numbers in a block that a custom autograd function runs twice")
        refuse_effects(program)

    def _run_packed(self, function: Any, args: tuple, may_draw: bool) -> tuple[Any, None, Plan | None]:
        options, rows = self._registry.options, int(args[1][0])
        if rows < 2 or args[0].device != self.device or (recurrent.draws(args) and not may_draw):
            return _NOT_RUN, None, None
        result = recurrent.spread_packed(function.__name__, Split.of(rows, options.devices, options.shares), *args)
        count = multiply_adds(function, result, args)
        self.record.islands[id(function)] = function, None
        self.record.work += Work(count, count)
        return result, None, Plan(False)

    def resumed(self) -> Callable[[], OneDevice]:
        return functools.partial(Scope, self._registry, self._model, self._root) if self._spreads else super().resumed()

    def _is_half(self, args: tuple) -> bool:
        kind = self.device.type
        is_autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return is_autocast or any(isinstance(arg, Tensor) and arg.element_size() == 2 for arg in args[:1])


def _bytes_at_home(call: Call) -> int:
    """The size of the batch, without the tensors that lie in shards already."""
    return sum(value.numel() * value.element_size() for _, value, _ in call.marks if split_axis(value) is None)


def _operands(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple, dict)):
            yield from _operands(value.values() if isinstance(value, dict) else value)


def _shapes(values: Any) -> Iterator[Hashable]:
    for value in values:
        if isinstance(value, Tensor):
            yield None if value.is_nested else (value.shape, type(value))
        elif isinstance(value, (list, tuple, dict)):
            yield from _shapes(value.values() if isinstance(value, dict) else value)
