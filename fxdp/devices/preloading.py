"""Loading CUDA's libraries in a thread, while the calling thread makes the first trace.

A device's context, cuBLAS and cuDNN are each set up by their first use. That takes seconds, in which the GIL is free.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxdp.devices.naming import as_current
from fxdp.devices.streams import is_capturing

DEVICE_TYPE = "cuda"

Use = Callable[[Tensor], object]

_done: set[tuple[Use, torch.device]] = set()
_stop: ContextVar[Callable[[], None] | None] = ContextVar("stop_preloading", default=None)


def _use_context(x: Tensor) -> object:
    return x + x


def _use_cublas(x: Tensor) -> object:
    return F.linear(x[0, 0] @ x[0, 0], x[0, 0], x[0, 0, 0])  # cuBLAS and cuBLASLt


def _use_cudnn(x: Tensor) -> object:
    return F.conv2d(x, x.new_zeros(8, 8, 3, 3))


def _use_attention(x: Tensor) -> object:
    return F.scaled_dot_product_attention(x, x, x)


def _uses_of(model: nn.Module) -> list[Use]:
    """What the model will need, judging by its layers. A wrong guess costs only a little time."""
    names = " ".join(kind.__name__ for kind in set(map(type, model.modules())))
    guesses = {
        _use_context: True,
        _use_cublas: "Linear" in names,
        _use_cudnn: any(word in names for word in ("Conv1d", "Conv2d", "Conv3d", "LSTM", "GRU")),
        _use_attention: "Attention" in names,
    }
    return [use for use, is_needed in guesses.items() if is_needed]


@contextmanager
def preloading(model: nn.Module, devices: Sequence[torch.device]) -> Iterator[None]:
    """Prepare the GPUs for ``model`` until the block ends, or calls `stop_preloading`. It draws no random numbers."""
    gpus = [device for device in dict.fromkeys(devices) if device.type == DEVICE_TYPE]
    jobs = [(use, gpu) for use in _uses_of(model) for gpu in gpus if (use, gpu) not in _done]
    if not jobs or is_capturing(gpus[:1]):
        yield
        return
    dtype = next((own.dtype for own in model.parameters() if own.is_floating_point()), torch.float32)
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else dtype
    thread = threading.Thread(target=_run, args=(jobs, dtype), name="fxdp-preloading")

    def stop() -> None:
        jobs.clear()
        if thread.is_alive():
            thread.join()

    token = _stop.set(stop)
    try:
        with suppress(RuntimeError):  # no thread can be started
            thread.start()
        yield
    finally:
        _stop.reset(token)
        stop()


def stop_preloading() -> None:
    """End the thread, if any. Its handles of cuBLAS, and their workspaces, then pass to the threads that follow."""
    if stop := _stop.get():
        stop()


def _run(jobs: list[tuple[Use, torch.device]], dtype: torch.dtype) -> None:
    for use, device in jobs:
        _done.add((use, device))
        with suppress(Exception), as_current(device):  # the model's own operator will raise it, if it matters
            use(torch.zeros(2, 8, 64, 64, dtype=dtype, device=device))
