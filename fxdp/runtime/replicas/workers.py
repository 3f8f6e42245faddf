"""Persistent threads that run a replica under the caller's thread-local state."""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fxdp import _torch
from fxdp.runtime.devices import Autocast, as_current
from fxdp.runtime.streams import CallerStreams


class Workers:
    """One thread per replica. A new thread would have to build cuDNN's plans again; these end with this object."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._threads = [ThreadPoolExecutor(1, f"fxdp-replica-{index}") for index in range(len(devices))]

    def submit(self, index: int, work: Callable[[], Any]) -> Future:
        inherited = _caller_state(self._devices, self._devices[index])

        def run() -> Any:
            with inherited():
                return work()

        return self._threads[index].submit(contextvars.copy_context().run, run)


def blame(error: BaseException, index: int, device: torch.device) -> BaseException:
    """``error`` itself, with a note of where it was raised."""
    error.add_note(f"Raised in replica {index} on {device}.")
    return error


def _caller_state(devices: Sequence[torch.device], device: torch.device) -> Callable:
    home = devices[0]
    grad, inference, autocast = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), Autocast.current(home)
    saving = _torch.saved_tensor_hooks()
    streams = CallerStreams(devices)  # a copy from another device runs on that device's stream

    @contextmanager
    def enter() -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(streams.entered())
            stack.enter_context(as_current(device))
            stack.enter_context(autocast.on(device))
            if saving:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*saving))
            if home.type == "cpu" and device != home:  # the code was written for the default device
                stack.enter_context(device)
            yield

    return enter
