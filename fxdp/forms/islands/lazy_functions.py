"""Running a torch function of lazy tensors, such as the script's loss, as an island on their shards."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxdp import tree
from fxdp.costs import cost_model
from fxdp.devices.naming import as_current
from fxdp.forms.graph.batch_axes import island_call
from fxdp.forms.graph.executable import Declined, Executable, Request
from fxdp.forms.graph.planner import Planner
from fxdp.forms.islands.interception import InIsland
from fxdp.forms.islands.registry import FunctionCall
from fxdp.options import Options
from fxdp.runtime.conditions import Conditions
from fxdp.runtime.copies.record import CopyRecord, run_recording_copies
from fxdp.runtime.lazy import tensor as lazy
from fxdp.runtime.lazy.functions import ARITHMETIC, SPREAD_BY_HAND, computes, operator_name
from fxdp.runtime.lazy.sent import Placement, SentOperands
from fxdp.runtime.shards import Split


class LazyFunctions:
    """The traces of the functions that have been applied to one net's lazy results. It keeps no model alive."""

    def __init__(self, options: Options) -> None:
        exact = {"sync_batchnorm": True, "compile": False, "cuda_graphs": False, "shares": options.shares}
        self._options = replace(Options.plain(options.devices, 0), **exact)  # type: ignore[arg-type]
        self.home, self.costs = options.devices[0], cost_model(options.devices[0])
        self.operands = SentOperands(self.costs)
        self._planners: dict[Callable, Planner] = {}

    def usual_placement(self, rows: int) -> Placement:
        split = Split.of(rows, self._options.devices, self._options.shares)
        return list(zip(split.devices, split.sizes, strict=True))

    def __call__(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result, or ``NotImplemented`` if nothing has run."""
        if function in SPREAD_BY_HAND and not kwargs and self._may_trace():
            return self._spread_by_hand(function, args)
        if not computes(function, args, kwargs) or not self._may_trace():
            return NotImplemented
        first = next(lazy.sharded_among((*args, *kwargs.values())))
        if not self._pays(function, first, tree.tensors((args, kwargs))):
            return NotImplemented
        if function not in self._planners:
            self._planners[function] = Planner(self._options)
        planner, call = self._planners[function], island_call(args, kwargs, self.home)
        request = Request(
            FunctionCall(function), call, is_island=True, is_pure=True, spreader=self, check=_refuse_others
        )
        with as_current(self.home), InIsland():
            result, plan = planner.run(request)
        if plan.failure is None:
            return result
        try:
            return lazy.call_on_lazy(function, args, kwargs)
        except Exception:
            planner.forget(request)  # the fault lies in these arguments
            raise

    def _spread_by_hand(self, function: Callable, args: tuple) -> Any:
        if lazy.split_axis(args[0]) != 0 or lazy.memory_of(args[0]).nbytes < self.costs.lazy_function_bytes:
            return NotImplemented
        devices, sizes = zip(*lazy.placement_of(args[0], 0), strict=True)
        split = Split(devices, sizes, Conditions.now(self._options.devices), follows=self.home)
        record = CopyRecord((self.home, *devices), self.costs, is_opened=False)
        with InIsland():
            run = functools.partial(SPREAD_BY_HAND[function], function, split, *args)
            return run_recording_copies(lambda: [run()], args, record, split.conditions)[0]

    def _pays(self, function: Callable, first: lazy.LazyTensor, operands: list[Tensor]) -> bool:
        """Whether an island costs less than gathering ``first`` and scattering its gradient."""
        memory, rows = lazy.memory_of(first), first.shape[lazy.split_axis(first) or 0]
        whole = [tensor for tensor in operands if lazy.split_axis(tensor) is None]
        if memory.nbytes < self.costs.lazy_function_bytes:
            return False
        needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in whole)
        if operator_name(function) in ARITHMETIC and first.nbytes > self.costs.plain_bytes and not needs_gradient:
            return False
        sent = (t.numel() * t.element_size() * (1 if rows in t.shape else len(memory.devices)) for t in whole)
        return sum(sent) <= 2 * memory.nbytes

    def _may_trace(self) -> bool:
        """Whether an island may run now."""
        conditions, is_traced = Conditions.now(self._options.devices), torch.compiler.is_compiling()
        return conditions.allows_lazy_tensors and not (conditions.is_in_backward or is_traced or torch.jit.is_tracing())


def _refuse_others(program: Executable, *_: Any) -> None:
    """Decline a function that spreads nothing or has effects. The script's own random numbers stay as they are."""
    if not program.has_parallel_work or program.effects.written or program.effects.draws:
        raise Declined("it is not a pure function of each sample")
