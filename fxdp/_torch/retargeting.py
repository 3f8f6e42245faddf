"""Running the code that Inductor has generated for one GPU on other GPUs of the same model.

Inductor writes the device's index into its Python wrapper and into each kernel's settings, and nothing else differs.
Loading that source again with another index takes the kernels from Triton's cache, and so costs little.
"""

import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxdp._torch.names import declare_for_inductor

declare_for_inductor(
    """
    torch._inductor.codecache.PyCodeCache.write
    torch._inductor.codecache.PyCodeCache.modules
    torch._inductor.codecache.PyCodeCache.load_by_key_path
    torch._inductor.utils.align_inputs_from_check_idxs
    torch._inductor.output_code.CompiledFxGraph:cache_key
    torch._inductor.output_code.CompiledFxGraph:constants
    torch._inductor.output_code.CompiledFxGraph:current_callable
    torch._inductor.output_code.CompiledFxGraph:device_idxs
    torch._inductor.output_code.CompiledFxGraph:device_types
    torch._inductor.output_code.CompiledFxGraph:inputs_to_check
    torch._inductor.output_code.CompiledFxGraph:mutated_input_idxs
    torch._inductor.output_code.CompiledFxGraph:source_code
    torch._inductor.runtime.triton_heuristics.CachingAutotuner:launchers
    torch._inductor.runtime.triton_heuristics.CachingAutotuner:precompile
    """
)

_BEFORE_INDEX = r"""(_DeviceGuard\(|set_device\(|get_raw_stream\(|type='cuda', index=|["']cuda:)"""

_first_runs = threading.RLock()  # backward has a thread for each device, and each would tune the same kernels


def source_for_gpu(source: str, index: int) -> str:
    """The source that Inductor would have generated for the GPU with this index."""
    return re.sub(_BEFORE_INDEX + r"\d+", rf"\g<1>{index}", source)


def on_any_gpu(graph: Any) -> Any:
    """Make one of Inductor's compiled graphs run on whichever GPU is current. Returns that same graph."""
    if "cuda" in getattr(graph, "device_types", ()):
        graph.current_callable = _ByDevice(graph)
    return graph


class _ByDevice:
    def __init__(self, graph: Any) -> None:
        from torch._inductor.codecache import PyCodeCache

        (index,), key = graph.device_idxs, graph.cache_key
        self._source, self._constants = graph.source_code, graph.constants or {}
        self._kernel_sources = getattr(graph, "kernel_sources", None)  # which later releases keep beside the source
        self._checks = graph.inputs_to_check, graph.mutated_input_idxs
        self._modules = {index: next(module for module in reversed(PyCodeCache.modules) if module.key == key)}
        self._calls: dict[int, Callable] = {}  # for the devices on which it has run, in that order

    def __call__(self, inputs: list[Any]) -> Any:
        if call := self._calls.get(index := torch.cuda.current_device()):
            return call(inputs)
        from torch._inductor.utils import align_inputs_from_check_idxs

        with _first_runs:
            module = self._modules[index] = self._modules.get(index) or self._load(index)
            if self._calls:
                _adopt_tuning(module, self._modules[next(iter(self._calls))])
            call = align_inputs_from_check_idxs(module.call, *self._checks)
            results = call(inputs)
            self._calls[index] = call
        return results

    def _load(self, index: int) -> Any:
        from torch._inductor.codecache import PyCodeCache

        on_gpu = {name: own for name, own in self._constants.items() if isinstance(own, Tensor) and own.is_cuda}
        constants = self._constants | {name: own.cpu().cuda(index) for name, own in on_gpu.items()}
        options: dict[str, Any] = {"attrs": constants}
        if self._kernel_sources:
            kernels = self._kernel_sources.items()
            options["kernel_sources"] = {key: (name, source_for_gpu(text, index)) for key, (name, text) in kernels}
        return PyCodeCache.load_by_key_path(*PyCodeCache.write(source_for_gpu(self._source, index)), **options)


def _adopt_tuning(module: Any, tuned: Any) -> None:
    """Give each kernel the block sizes that were the fastest on another GPU, so that it is not timed again."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    for name, kernel in vars(tuned).items():
        if isinstance(kernel, CachingAutotuner) and len(kernel.launchers) == 1:
            own, best = getattr(module, name), str(kernel.launchers[0].config)
            if not own.launchers:
                own.precompile()
            own.launchers = [launcher for launcher in own.launchers if str(launcher.config) == best] or own.launchers
