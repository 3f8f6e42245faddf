"""Persistent threads that run a replica under the caller's thread-local state."""

import contextvars
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fxdp import _torch
from fxdp.devices.naming import Autocast, as_current
from fxdp.devices.streams import CallerStreams
from fxdp.forms.replica.thread import PendingResult, Worker, stop_all
from fxdp.forms.replica.turns import Abandoned
from fxdp.runtime.blame import blame


class Workers:
    """One thread per replica. A new thread would have to build cuDNN's plans again; these end with this object."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._threads: dict[int, Worker] = {}
        weakref.finalize(self, stop_all, self._threads.values())

    def submit(self, index: int, work: Callable[[], Any]) -> PendingResult:
        inherited = _caller_state(self._devices, self._devices[index])

        def run() -> Any:
            errors = []
            with inherited():
                try:
                    return work()
                except BaseException as error:
                    errors.append(error)  # contextlib would assign to it, which a frozen dataclass refuses
            raise errors.pop()

        if index not in self._threads or not self._threads[index].is_alive():  # a forked process has none of them
            self._start_threads()
        return self._threads[index].submit(functools.partial(contextvars.copy_context().run, run))

    def _start_threads(self) -> None:
        self.interrupt()
        for index in range(len(self._devices)):
            self._threads[index] = Worker(f"fxdp-replica-{index}")
            self._threads[index].start()

    def include_caller(self) -> bool:
        return threading.current_thread() in self._threads.values()

    def interrupt(self) -> None:
        """Stop whatever runs. That may leave a thread's modes half undone, so the next call gets new threads."""
        threads = list(self._threads.values())
        self._threads.clear()
        stop_all(threads)


def results_of(outcomes: list[tuple[Any, BaseException | None]], devices: Sequence[torch.device]) -> list[Any]:
    """The replicas' results, or the first one's error. ``outcomes`` is then emptied, so that no frame holds it."""
    failed = [index for index, outcome in enumerate(outcomes) if outcome[1] is not None]
    if not failed:
        return [result for result, _ in outcomes]
    index = next((index for index in failed if not isinstance(outcomes[index][1], Abandoned)), failed[0])
    try:
        raise blame(outcomes[index][1], index, devices[index])  # type: ignore[arg-type]
    finally:
        outcomes.clear()


def _caller_state(devices: Sequence[torch.device], device: torch.device) -> Callable:
    home = devices[0]
    grad, inference, autocast = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), Autocast.current(home)
    saving = _torch.saved_tensor_hooks()
    streams = CallerStreams(devices)  # a copy from another device runs on that device's stream

    @contextmanager
    def enter() -> Iterator[None]:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # a new thread has no CUDA context, which cuBLAS would warn of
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
