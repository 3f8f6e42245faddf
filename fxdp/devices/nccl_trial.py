"""A program that tests NCCL on the GPUs that it is given, and times it beside plain copies.

It runs in a process of its own, since a collective that hangs can only be stopped with its process. It is run by its
path and imports nothing of fxdp, so that it starts sooner.
"""

import faulthandler
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

PREFIX = "fxdp nccl trial: "  # NCCL may write to standard output too
LONGEST_SECONDS = 45

_ELEMENTS = 2**22  # 16 MiB, as a bucket has
_REPEATS = 6  # the first forward may be using the cards meanwhile

Exchange = Callable[[Sequence[Tensor]], None]


def with_nccl(parts: Sequence[Tensor]) -> None:
    """Leave the sum of the parts in each of them."""
    torch.cuda.nccl.reduce(parts, parts[0])
    torch.cuda.nccl.broadcast(parts)


def with_copies(parts: Sequence[Tensor]) -> None:
    """Do what `with_nccl` does, by copies along the chain of devices."""
    for source, target in itertools.pairwise(reversed(parts)):
        target.add_(source.to(target.device))
    for source, target in itertools.pairwise(parts):
        target.copy_(source)


def seconds_for(exchange: Exchange, devices: Sequence[torch.device]) -> float:
    """The best of a few runs, after one that sets up the connections."""
    total, times = len(devices) * (len(devices) + 1) / 2, []
    for _ in range(1 + _REPEATS):
        parts = [torch.full((_ELEMENTS,), index + 1.0, device=device) for index, device in enumerate(devices)]
        start = _when_idle(devices)
        exchange(parts)
        times.append(_when_idle(devices) - start)
        if not all(bool((part == total).all()) for part in parts):
            raise RuntimeError("a test sum came out wrong")
    return min(times[1:])


def _when_idle(devices: Sequence[torch.device]) -> float:
    for device in devices:
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def main(names: Sequence[str]) -> None:
    faulthandler.dump_traceback_later(2 * LONGEST_SECONDS, exit=True)  # in case the parent is gone
    devices = list(map(torch.device, names))
    times = [seconds_for(exchange, devices) for exchange in (with_nccl, with_copies)]
    print(f"\n{PREFIX}{json.dumps(times)}", flush=True)
    os._exit(0)  # an orderly exit takes a second, for which a backward may be waiting


if __name__ == "__main__":
    main(sys.argv[1:])
