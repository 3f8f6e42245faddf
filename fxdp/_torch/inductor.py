"""Inductor, for ``compile=True``. It is slow to import, and so is loaded on first use."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, fx

from fxdp._torch.eager import saved_tensor_hooks
from fxdp._torch.generators import protecting_cpu_generator
from fxdp._torch.names import declare

declare(
    """
    torch._inductor.compile
    torch._inductor.config.fallback_random
    torch._functorch.config.donated_buffer
    torch._functorch.config.force_non_lazy_backward_lowering
    torch._C._autograd._pop_saved_tensors_default_hooks
    torch._C._autograd._push_saved_tensors_default_hooks
    """
)


def inductor_compile(module: fx.GraphModule, tensors: list[Tensor]) -> Callable:
    from torch._functorch import config
    from torch._inductor import compile as compile_graph

    examples = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    # Donated buffers would rule out retain_graph; a backward compiled on first use could meet a CUDA graph capture.
    settings = config.patch(donated_buffer=False, force_non_lazy_backward_lowering=True)
    with settings, _unwatched(), protecting_cpu_generator():
        # With torch's own random kernels, the uncompiled code can repeat a compiled call's dropout masks.
        return compile_graph(module, examples, {"fallback_random": True})  # type: ignore[arg-type, return-value]


def without_donated_buffers() -> AbstractContextManager:
    """The setting under which a backward from `inductor_compile` may retain its graph."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)


@contextmanager
def _unwatched() -> Iterator[None]:
    hooks = saved_tensor_hooks()
    if hooks:
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        if hooks:
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)
