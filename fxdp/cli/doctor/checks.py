"""The checks of ``doctor``, and the child process that runs them. Each returns what it saw, or raises."""

import itertools
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from fxdp import _torch
from fxdp.cli.doctor import training
from fxdp.cli.doctor.supervisor import FAILED, OK, READY, SKIPPED, Finding, announce
from fxdp.cli.doctor.training import Fault, Untestable, need_gpus
from fxdp.cli.errors import describe
from fxdp.cli.running import DeviceChoice, best_devices
from fxdp.devices import collectives, peers, transport
from fxdp.devices.saved_trials import forget_trials

_SIZES = (2**10, 2**24)  # in bytes; small and large transfers take different routes
_SETTINGS = (
    transport.SWITCH,
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_SHM_DISABLE",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
)
_NEARLY_EQUAL = 0.9
_NCCL_FIX = f"Try NCCL_P2P_DISABLE=1, or {transport.SWITCH}=0 to do without NCCL."
_IOMMU = (
    "The usual cause is the IOMMU or PCIe access control (ACS). Do not train on these GPUs together until it is fixed."
)


def versions(choice: DeviceChoice) -> str:
    found = [f"torch {torch.__version__}"]
    if torch.version.cuda or torch.version.hip:
        found.append(f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}")
    if choice.gpus:
        found.append(f"cuDNN {torch.backends.cudnn.version()}")
        found.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}" if _torch.HAS_NCCL else "no NCCL")
    return ", ".join([*found, *(f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ)])


def devices(choice: DeviceChoice) -> str:
    if not choice.gpus:
        return "no GPU is visible, so virtual devices stand in: they test fxdp's logic, and no hardware"
    cards = list(map(torch.cuda.get_device_properties, range(choice.gpus)))
    kinds = Counter(f"{card.name}, {card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor}" for card in cards)
    listed = "; ".join(f"{count} x {kind}" for kind, count in kinds.items())
    return listed + ("; two replicas share it" if choice.gpus == 1 else _hint_at_shares(cards))


def _hint_at_shares(cards: list[Any]) -> str:
    """Suggest ``shares`` for unequal cards. The count of multiprocessors is a first guess at a card's speed."""
    sizes = [card.multi_processor_count for card in cards], [round(card.total_memory / 2**30) for card in cards]
    for shares, what in zip(sizes, ("multiprocessors", "memory"), strict=True):
        if min(shares) < _NEARLY_EQUAL * max(shares):
            return (
                f". They differ in {what}, so with equal shards the smallest holds the others back: try "
                f"fxdp.parallelize(model, shares={shares})"
            )
    return ""


def peer_access(choice: DeviceChoice) -> str:
    need_gpus(choice, 2)
    pairs = list(itertools.permutations(range(choice.gpus), 2))
    without = [f"{a}>{b}" for a, b in pairs if not torch.cuda.can_device_access_peer(a, b)]
    if not without:
        return f"between all {len(pairs)} ordered pairs"
    which = "any pair" if len(without) == len(pairs) else " ".join(without)
    return f"none for {which}; those copies pass through the host, which is slower"


def peer_copy(choice: DeviceChoice) -> str:
    if choice.gpus == 1:
        raise Untestable("needs two GPUs")
    pairs = list(itertools.permutations(choice.devices, 2))
    faults = [next(filter(None, (peers.copy_fault(*pair, size) for size in _SIZES)), None) for pair in pairs]
    if found := list(filter(None, faults)):
        raise Fault(f"corrupt for {len(found)} of {len(pairs)} ordered pairs: {'; '.join(found[:4])}. {_IOMMU}")
    return f"intact for all {len(pairs)} ordered pairs{'' if choice.gpus else ' of virtual devices'}"


def _patterns(choice: DeviceChoice, size: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """A pattern for each GPU, on the host and on that GPU. They are small whole numbers, so their sum is exact."""
    on_host = [(torch.arange(size // 4) % 1009 + 1009.0) * (index + 1) for index in range(choice.gpus)]
    placed = [pattern.to(device, copy=True) for pattern, device in zip(on_host, choice.devices, strict=True)]
    return on_host, placed


def _need_nccl(choice: DeviceChoice) -> str:
    """Skip the check unless fxdp uses NCCL here, and return why it does."""
    need_gpus(choice, 2)
    uses_nccl, reason = transport.choose(tuple(choice.devices), max(_SIZES))
    if not uses_nccl:
        raise Untestable(f"fxdp does not use NCCL here, and copies from device to device instead: {reason}")
    return reason


def nccl_broadcast(choice: DeviceChoice) -> str:
    reason = _need_nccl(choice)
    for size in _SIZES:
        on_host, placed = _patterns(choice, size)
        collectives.nccl_broadcast(placed)
        if wrong := [str(buffer.device) for buffer in placed if not torch.equal(buffer.cpu(), on_host[0])]:
            raise Fault(f"{size:,} bytes arrived changed on {', '.join(wrong)}. {_NCCL_FIX}")
    return f"intact on {choice.gpus} GPUs; {reason}"


def nccl_reduce(choice: DeviceChoice) -> str:
    _need_nccl(choice)
    for size in _SIZES:
        on_host, placed = _patterns(choice, size)
        collectives.nccl_reduce(placed, total := torch.empty_like(placed[0]))
        if not torch.equal(total.cpu(), torch.stack(on_host).sum(0)):
            raise Fault(f"the sum of {size:,} bytes from each GPU is wrong. {_NCCL_FIX}")
    return f"exact over {choice.gpus} GPUs"


CHECKS: dict[str, Callable[[DeviceChoice], str]] = {
    "versions": versions,
    "devices": devices,
    "peer-access": peer_access,
    "peer-copy": peer_copy,
    "nccl-broadcast": nccl_broadcast,
    "nccl-reduce": nccl_reduce,
    "graph-form": training.graph_form,
    "replica-form": training.replica_form,
    "cuda-graphs": training.cuda_graphs,
    "joint-graph": training.joint_graph,
    "pipeline": training.pipeline,
    "dropout": training.dropout,
    "kept-data": training.kept_data,
    "first-device": training.first_device,
    "side-stream": training.side_stream,
}


def examine(name: str, choice: DeviceChoice) -> Finding:
    try:
        detail = CHECKS[name](choice)
        choice.synchronize()  # so that a late error or a hang is laid at this check's door
    except Untestable as reason:
        return Finding(name, SKIPPED, str(reason))
    except Fault as fault:
        return Finding(name, FAILED, str(fault))
    except Exception as error:
        return Finding(name, FAILED, describe(error), traceback.format_exc())
    return Finding(name, OK, detail)


def main(names: list[str]) -> None:
    with best_devices(None) as choice:
        if choice.gpus:
            forget_trials()
        announce(Finding(READY, OK, ""))
        for name in names:
            announce(examine(name, choice))


if __name__ == "__main__":
    main(sys.argv[1:])
