"""Where a benchmark runs: the GPUs, or virtual devices."""

import gc
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import metadata
from typing import Any

import torch

import fxdp


class Gpus:
    """A machine's GPUs, which replicas share if they are too few."""

    half_precision = True

    def __init__(self, devices: list[torch.device]) -> None:
        self.devices = devices
        self.first = devices[0]

    def place(self, replicas: int) -> list[torch.device]:
        return [self.devices[index % len(self.devices)] for index in range(replicas)]

    def describe_placement(self, replicas: int) -> str:
        count = len(self.devices)
        return "a GPU each" if replicas <= count else f"sharing {count} GPU{'s' if count > 1 else ''}"

    def hardware(self) -> list[str]:
        return [torch.cuda.get_device_name(device) for device in self.devices]

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast("cuda", torch.float16)

    def synchronize(self) -> None:
        for device in self.devices:
            torch.cuda.synchronize(device)

    def reset_peak_memory(self) -> None:
        for device in self.devices:
            torch.cuda.reset_peak_memory_stats(device)

    def peak_reserved_mib(self) -> float | None:
        return sum(torch.cuda.max_memory_reserved(device) for device in self.devices) / 2**20

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def release(self) -> None:
        """Free what the last row left behind. No CUDA graph may be replayed afterwards."""
        self.synchronize()
        _drop_compiled_code()
        torch._C._cuda_clearCublasWorkspaces()  # one per thread and stream, which would count against the next row
        torch.cuda.empty_cache()


class VirtualDevices:
    """A machine without GPUs, which shows that the benchmark works. Its times say nothing about GPUs."""

    half_precision = False

    def __init__(self, devices: list[torch.device]) -> None:
        self.devices = devices
        self.first = devices[0]

    def place(self, replicas: int) -> list[torch.device]:
        return self.devices[:replicas]

    def describe_placement(self, replicas: int) -> str:
        return "virtual devices"

    def hardware(self) -> list[str]:
        return [f"{platform.machine()} CPU"]

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast("cpu", enabled=False)

    def synchronize(self) -> None:
        """Do nothing: virtual devices have finished when a call returns."""

    def reset_peak_memory(self) -> None:
        """Do nothing: virtual devices keep no account of memory."""

    def peak_reserved_mib(self) -> float | None:
        return None

    def empty_cache(self) -> None:
        """Do nothing: virtual devices cache no memory."""

    def release(self) -> None:
        _drop_compiled_code()


Machine = Gpus | VirtualDevices


@contextmanager
def open_machine(most_replicas: int, *, cpu: bool) -> Iterator[Machine]:
    if not cpu:
        yield Gpus([torch.device("cuda", index) for index in range(min(most_replicas, torch.cuda.device_count()))])
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA has not started yet
    with fxdp.virtual_devices(most_replicas) as devices:
        yield VirtualDevices(devices)


def versions() -> dict[str, str | None]:
    found = {"python": platform.python_version(), "fxdp": fxdp.__version__, "torch": str(torch.__version__)}
    return {**found, "cuda": torch.version.cuda, **{name: _installed(name) for name in ("torchvision", "transformers")}}


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _drop_compiled_code() -> None:
    torch.compiler.reset()  # its caches would keep a finished row's program, and so its memory, alive
    gc.collect()
