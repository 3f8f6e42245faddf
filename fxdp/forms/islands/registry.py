"""What one parallel module has learnt about its parts, from call to call."""

import itertools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from fxdp import _torch, tree
from fxdp.capture.batchnorm import process_group_name
from fxdp.forms.graph.planner import Plan, Planner
from fxdp.model.naming import display_name
from fxdp.options import Options
from fxdp.passes.analysis.work import Work
from fxdp.runtime.cuda_graphs.cache import CudaGraphCache
from fxdp.runtime.lazy.memory import Spreader
from fxdp.runtime.lazy.tensor import gathered
from fxdp.runtime.weights.store import WeightStore

_TRACES_PER_LAYER = 3
_MOST_ALLOWANCE = 256
_REMEMBERED_SHAPES = 1024


class ModuleCall(nn.Module):
    """Plays a module whose own ``__call__`` has run already."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.inner, self.training = module, module.training

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _torch.call_without_dispatch(self.inner, *args, **kwargs)


class FunctionCall(nn.Module):
    """Plays a module that calls one function."""

    def __init__(self, function: Callable) -> None:
        super().__init__()
        self.held = (function,)  # torch 2.11 would trace the call of a bare attribute as that of a method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.held[0](*args, **kwargs)


display_name.register(ModuleCall, lambda call: display_name(call.inner))
display_name.register(FunctionCall, lambda call: display_name(call.held[0]))


@dataclass(eq=False)
class Site:
    """A module or a function that plain code calls.

    Attributes:
        planner: Shared by like layers; ``None`` for a module without a weight matrix, which is not worth a trace.
        is_lazy: Whether it may still hold an uninitialized weight.
        fewest_tokens: From how many tokens on it pays to spread a decoding step, once that has been asked.
        small: For each shape of the arguments at which spreading does not pay, the reason.
        graphs: The CUDA graphs of its first, second and later calls within one call of the net.
    """

    number: int
    planner: Planner | None
    is_lazy: bool = False
    fewest_tokens: int | None = None
    small: dict[Hashable, str] = field(default_factory=dict)
    graphs: dict[int, CudaGraphCache] = field(default_factory=dict)

    def remember_small(self, shapes: Hashable, reason: str) -> None:
        if len(self.small) >= _REMEMBERED_SHAPES:
            self.small.clear()
        self.small[shapes] = reason


class Registry:
    """The sites of one parallel module. It keeps no module alive.

    Attributes:
        spreader: Serves the functions of the islands' lazy results; ``None`` if all results are to be plain.
    """

    def __init__(
        self, options: Options, graphs: CudaGraphCache, weights: WeightStore, spreader: Spreader | None
    ) -> None:
        self.weights, self.costs, self.spreader = weights, weights.costs, spreader
        self.options = replace(options, criterion=None, return_outputs=False, dim=0, in_dims={}, capture="auto")
        self.counted: dict[Hashable, int] = {}  # the dense multiply-adds of a function, by its arguments' shapes
        self.scripts: dict[Hashable, Work] = {}  # likewise for TorchScript
        self._graphs, self._numbers = graphs, itertools.count()
        self._by_module: dict[Hashable, tuple[weakref.ref, Site]] = {}
        self._by_weights: dict[Hashable, tuple[weakref.ref, Site]] = {}
        self._functions: dict[Hashable, Site] = {}
        self._planners: dict[Hashable, Planner] = {}
        self._inference_graphs: dict[int, CudaGraphCache] = {}

    @property
    def traces(self) -> int:
        return sum(planner.traces for planner in self._planners.values())

    def learn_from(self, plan: Plan, given: Any) -> None:
        """Give up lazy tensors if ``plan`` shows that plain code, which is ``given`` some, calls compiled code."""
        if plan.calls_native_code:
            self.spreader = None
            for tensor in tree.tensors(given):
                gathered(tensor, for_any_stream=True)

    def module_site(self, module: nn.Module, is_required: bool = False) -> Site:
        """The site of ``module``. ``is_required`` asks for a planner even if the module has no weights."""
        reference, site = self._by_module.get(id(module), (None, None))
        if site is not None and reference() is module and not site.is_lazy:  # type: ignore[misc]
            return site
        if not next(self._numbers) % 256:
            self._by_module, self._by_weights = _living(self._by_module), _living(self._by_weights)
        site = self._site_by_weights(module, is_required)
        self._by_module[id(module)] = weakref.ref(module), site
        return site

    def _site_by_weights(self, module: nn.Module, is_required: bool) -> Site:
        """Find or make the site of the module that has these weights.

        A module that is made anew in each call, such as a slice of a ``Sequential``, finds its site again.
        """
        kinds, weights = tuple(map(_kind_of, module.modules())), list(module.parameters())
        key = kinds, tuple(map(id, weights))
        # Not a weak reference to a weight, which swap_tensors would refuse.
        owner = next((part for part in module.modules() if list(part.parameters(recurse=False))), None)
        reference, site = self._by_weights.get(key, (None, None))
        if site is not None and reference() is owner:  # type: ignore[misc]
            return site
        site = Site(len(self._by_module), None)
        site.is_lazy = any(map(nn.parameter.is_lazy, itertools.chain(weights, module.buffers())))
        shapes = () if site.is_lazy else tuple(weight.shape for weight in weights)
        is_required |= any(map(self._is_split_norm, module.modules()))
        if any(len(shape) > 1 for shape in shapes) or (is_required and not site.is_lazy):
            site.planner = self._planner((kinds, shapes))
            if owner is not None:
                self._by_weights[key] = weakref.ref(owner), site
        return site

    def pays_to_decode(self, module: nn.Module, tokens: int) -> bool:
        site = self.module_site(module)
        if site.fewest_tokens is None:
            sizes = [w.numel() for w in module.parameters() if not nn.parameter.is_lazy(w) and w.dim() > 1]
            site.fewest_tokens = self.costs.fewest_decoded_tokens(sizes, len(self.options.devices))
        return tokens >= site.fewest_tokens

    def _is_split_norm(self, module: nn.Module) -> bool:
        """Whether plain Python would give this BatchNorm other statistics than were asked for."""
        is_per_shard = isinstance(module, _torch.BatchNorm) and not self.options.sync_batchnorm
        return is_per_shard or (isinstance(module, nn.SyncBatchNorm) and process_group_name() is not None)

    def function_site(self, key: Hashable) -> Site:
        if key not in self._functions:
            self._functions[key] = Site(0, self._planner(key))
        return self._functions[key]

    def remember_count(self, key: Hashable, multiply_adds: int) -> None:
        if len(self.counted) >= _REMEMBERED_SHAPES:
            self.counted.clear()
        self.counted[key] = multiply_adds

    def remember_script(self, key: Hashable, work: Work) -> None:
        if len(self.scripts) >= _REMEMBERED_SHAPES:
            self.scripts.clear()
        self.scripts[key] = work

    def graphs_of(self, site: Site, occurrence: int, keeps_activations: bool) -> CudaGraphCache:
        """The cache of CUDA graphs for one call of a site.

        A graph's pool holds its activations until backward. Without any, neighbours can share a pool.
        """
        table, key = (site.graphs, occurrence) if keeps_activations else (self._inference_graphs, site.number)
        key = key if keeps_activations else key // self.costs.islands_per_pool
        if key not in table:
            table[key] = self._graphs.sibling()
        return table[key]

    def _planner(self, key: Hashable) -> Planner:
        if key in self._planners:
            planner = self._planners[key]
            planner.allowance = min(planner.allowance + _TRACES_PER_LAYER, _MOST_ALLOWANCE)
        else:
            planner = self._planners[key] = Planner(self.options)
        return planner


def _living(table: dict[Hashable, tuple[weakref.ref, Site]]) -> dict[Hashable, tuple[weakref.ref, Site]]:
    return {key: entry for key, entry in table.items() if entry[0]() is not None}


def _kind_of(module: nn.Module) -> tuple:
    """What two modules must have in common to share a trace.

    A trace holds a process group by its name, which no guard watches.
    """
    return type(module), id(module.process_group) if isinstance(module, nn.SyncBatchNorm) else None


def callee_of(part: Any) -> nn.Module:
    """The module that is traced for an intercepted module or function."""
    if not isinstance(part, nn.Module):
        return FunctionCall(part)
    return part if type(part).__call__ is nn.Module.__call__ else ModuleCall(part)
