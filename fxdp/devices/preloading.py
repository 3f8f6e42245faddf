"""Loading CUDA's libraries in a thread, while the calling thread makes the first trace.

A device's context, cuBLAS and cuDNN are each set up by their first use. That takes seconds, in which the GIL is free.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxdp.devices.naming import as_current
from fxdp.devices.streams import is_capturing

DEVICE_TYPE = "cuda"

Use = Callable[[Tensor], object]

_done: set[tuple[Use, torch.device]] = set()
_current: ContextVar["Preloading | None"] = ContextVar("preloading", default=None)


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


class Preloading:
    """A block that prepares the GPUs for ``model``, until it ends or calls `stop_preloading`. Nothing is drawn.

    It is no generator, since ``contextmanager`` would assign to the user's exceptions, which may be frozen.
    """

    def __init__(self, model: nn.Module, devices: Sequence[torch.device]) -> None:
        gpus = [device for device in dict.fromkeys(devices) if device.type == DEVICE_TYPE]
        uses = _uses_of(model) if gpus and not is_capturing(gpus) else []
        self._jobs = [(use, gpu) for use in uses for gpu in gpus if (use, gpu) not in _done]
        dtype = next((own.dtype for own in model.parameters() if own.is_floating_point()), torch.float32)
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else dtype
        self._thread = threading.Thread(target=_run, args=(self._jobs, dtype), name="fxdp-preloading")

    def __enter__(self) -> None:
        if self._jobs:
            with suppress(RuntimeError):  # no thread can be started
                self._thread.start()
        self._token = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        self.stop()

    def stop(self) -> None:
        self._jobs.clear()
        if self._thread.is_alive():
            self._thread.join()


def stop_preloading() -> None:
    """End the thread, if any. Its handles of cuBLAS, and their workspaces, then pass to the threads that follow."""
    if block := _current.get():
        block.stop()


def _run(jobs: list[tuple[Use, torch.device]], dtype: torch.dtype) -> None:
    for use, device in jobs:
        _done.add((use, device))
        with suppress(Exception), as_current(device):  # the model's own operator will raise it, if it matters
            use(torch.zeros(2, 8, 64, 64, dtype=dtype, device=device))
