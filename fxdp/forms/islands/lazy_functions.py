"""Running a torch function of lazy tensors, such as the script's loss, as an island on their shards."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch, tree
from fxdp.devices.naming import as_current
from fxdp.devices.streams import are_default_streams
from fxdp.forms.graph.batch_axes import island_call
from fxdp.forms.graph.executable import Declined, Executable, Request
from fxdp.forms.graph.planner import Planner
from fxdp.forms.islands import costs
from fxdp.forms.islands.interception import InIsland
from fxdp.forms.islands.registry import FunctionCall
from fxdp.options import Options
from fxdp.runtime.lazy import tensor as lazy

# Between large tensors these need no trace: a lazy tensor runs them, and their backward, on its shards by itself.
_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "neg", "eq", "ne", "lt", "le", "gt", "ge"})
_OPERATORS = {f"__{side}{name}__": name for name in (*_ARITHMETIC, "pow", "matmul", "abs") for side in ("", "r")}
_OPERATORS |= {"__truediv__": "div", "__rdiv__": "reciprocal"}
# In-place functions, and those that read a shape alone or only copy.
_NOT_TRACED = re.compile(r"_$|^new_|_like$|_as$|^clone$")


class LazyFunctions:
    """The traces of the functions that have been applied to one net's lazy results. It keeps no model alive."""

    def __init__(self, options: Options) -> None:
        exact = {"sync_batchnorm": True, "compile": False, "cuda_graphs": False, "shares": options.shares}
        self._options = replace(Options.plain(options.devices, 0), **exact)  # type: ignore[arg-type]
        self._planners: dict[Callable, Planner] = {}

    def __call__(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result, or ``NotImplemented`` if nothing has run."""
        if not _computes(function, args, kwargs) or not _may_trace():
            return NotImplemented
        first = next(lazy.sharded_among((*args, *kwargs.values())))
        if not self._pays(function, first, tree.tensors((args, kwargs))):
            return NotImplemented
        if function not in self._planners:
            self._planners[function] = Planner(self._options)
        planner, home = self._planners[function], self._options.devices[0]
        call = island_call(args, kwargs, home)
        request = Request(FunctionCall(function), call, is_island=True, spreader=self, check=_refuse_others)
        with as_current(home), InIsland():
            result, plan = planner.run(request)
        if plan.failure is None:
            return result
        try:
            return lazy.call_on_lazy(function, args, kwargs)
        except Exception:
            planner.forget(request)  # the fault lies in these arguments
            raise

    def _pays(self, function: Callable, first: lazy.LazyTensor, operands: list[Tensor]) -> bool:
        """Whether an island costs less than gathering ``first`` and scattering its gradient."""
        memory, rows = lazy.memory_of(first), first.shape[lazy.split_axis(first) or 0]
        whole = [tensor for tensor in operands if lazy.split_axis(tensor) is None]
        if not costs.pays_to_keep(memory.nbytes, memory.devices[0]) or not are_default_streams(memory.devices):
            return False
        needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in whole)
        if _operator_name(function) in _ARITHMETIC and first.nbytes > lazy.PLAIN_BYTES and not needs_gradient:
            return False
        sent = (t.numel() * t.element_size() * (1 if rows in t.shape else len(memory.devices)) for t in whole)
        return sum(sent) <= 2 * memory.nbytes


def _may_trace() -> bool:
    """Whether an island may run now. Under saved-tensor hooks a checkpoint may repeat the call without the shards."""
    is_observed = _torch.is_being_watched() or torch.compiler.is_compiling() or torch.jit.is_tracing()
    return not (is_observed or _torch.is_in_backward() or _torch.saved_tensor_hooks() is not None)


def _refuse_others(program: Executable, *_: Any) -> None:
    """Decline a function that spreads nothing or has effects. The script's own random numbers stay as they are."""
    if not program.has_parallel_work or program.effects.written or program.effects.draws:
        raise Declined("it is not a pure function of each sample")


def _computes(function: Callable, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether this call makes new tensors from the data of its arguments, and changes none."""
    if function is Tensor.__getitem__:
        return any(isinstance(index, Tensor) and index.dim() > 0 for index in tree.tensors(args[1]))
    return kwargs.get("out") is None and not kwargs.get("inplace") and _is_pure(function)


@functools.lru_cache(1024)
def _is_pure(function: Callable) -> bool:
    name, module = _operator_name(function), getattr(function, "__module__", None) or "torch"
    if module.partition(".")[0] != "torch" or _NOT_TRACED.search(name):
        return False
    packet: Any = getattr(torch.ops.aten, name, None)
    if not hasattr(packet, "overloads"):
        return module == "torch.nn.functional"
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    returns = (str(result.type) for op in overloads for result in _torch.schema(op).returns)
    return "Tensor" in returns and not any(op.is_view for op in overloads)


def _operator_name(function: Callable) -> str:
    name = getattr(function, "__name__", "")
    return _OPERATORS.get(name, name)
