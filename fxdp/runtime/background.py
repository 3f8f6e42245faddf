"""Running operators that make the host wait on other threads, while the caller's Python goes on."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.devices.naming import Autocast


class Background:
    """Runs functions of tensors on ``device``, each on a stream of its own. All have ended when ``with`` is left."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self._device, self._lanes = device, itertools.cycle(range(threads))
        self._threads = ThreadPoolExecutor(threads, "fxdp-background")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._threads.shutdown(cancel_futures=True)

    def submit(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """A stand-in for ``function(*args)``, which must have no gradient. Nothing may write to the arguments."""
        device, autocast, is_inference = self._device, Autocast.current(self._device), torch.is_inference_mode_enabled()
        run = function
        if device.type == "cuda":
            callers, own = torch.cuda.current_stream(device), _stream(device, next(self._lanes))
            run = functools.partial(_run_on_stream, own, callers, callers.record_event(), function)

        def work() -> Tensor:
            with torch.inference_mode(is_inference), autocast.on(device):
                return run(*args)

        return Pending.of(self._threads.submit(work).result)


@functools.cache
def _stream(device: torch.device, lane: int) -> torch.cuda.Stream:
    """The same stream each time, since the allocator keeps memory for each stream."""
    return torch.cuda.Stream(device)


def _run_on_stream(
    own: torch.cuda.Stream, callers: torch.cuda.Stream, ready: torch.cuda.Event, function: Callable, *args: Any
) -> Tensor:
    torch.cuda.set_device(own.device)
    own.wait_event(ready)
    try:
        with torch.cuda.stream(own):
            result = function(*args)
    finally:
        own.synchronize()  # after which the arguments may be freed, and any stream may read the result
    result.record_stream(callers)
    return result


class Pending(Tensor):
    """Stands for a tensor that is still being computed. Indexing with it is put off too, and any other use waits."""

    compute: Callable[[], Tensor]

    @classmethod
    def of(cls, compute: Callable[[], Tensor]) -> "Pending":
        with _torch.without_torch_function():
            pending = torch.empty(0).as_subclass(cls)
        pending.compute = functools.cache(compute)
        return pending

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            return cls.of(lambda: func(*finished(args)))
        return func(*finished(args), **finished(kwargs or {}))


def finished(value: Any) -> Any:
    """``value`` with the real tensor in the place of each `Pending` one."""
    return _torch.tree_map_only(Pending, lambda pending: pending.compute(), value)
