"""Synchronised BatchNorm for replicas that run in threads."""

import inspect
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode

from fxdp.devices.links import send
from fxdp.errors import FxdpError
from fxdp.forms.replica.turns import Turns
from fxdp.runtime.ops.batchnorm import training_arguments
from fxdp.runtime.ops.batchnorm_kernels import Formula

_FIX = "Pass sync_batchnorm=False to use each shard's own statistics."


def diverged() -> FxdpError:
    return FxdpError(
        "sync_batchnorm=True needs every replica to run the same BatchNorm layers in the same order, but this "
        f"model took different paths on different shards. {_FIX}"
    )


class SyncBatchNorm(TorchFunctionMode):
    """Has the replicas meet at each BatchNorm and exchange moments. Autograd then needs no meeting in backward."""

    def __init__(self, index: int, turns: Turns, master: Callable[[Any], Any]) -> None:
        super().__init__()
        self._index, self._turns, self._master = index, turns, master
        self._has_met = False

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._has_met and func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            raise FxdpError(
                "sync_batchnorm=True cannot serve a forward that takes a gradient after a BatchNorm, since each "
                f"replica would miss the other replicas' part of it. {_FIX}"
            )
        given = training_arguments(func, args, kwargs or {})
        if given is None:
            return func(*args, **(kwargs or {}))
        if _is_inside_checkpoint():
            raise FxdpError(
                "sync_batchnorm=True cannot reach a BatchNorm inside a checkpointed block of a model that runs in "
                f"the replica form, since the block is run again in backward. {_FIX}"
            )
        x, mean_so_far = given["input"], given["running_mean"]
        layer = x.shape[1], None if mean_so_far is None else id(self._master(mean_so_far))
        moments = torch.stack(Formula.moments(x, given["eps"])) if x.numel() else x
        posts = self._turns.meet(self._index, (layer, moments, x.numel() // x.shape[1]))
        layers, partials, counts = zip(*posts, strict=True)
        if len(set(layers)) > 1:
            raise diverged()
        self._has_met = True
        if sum(counts) < 2:  # torch has its own ways with no value and with one
            return func(*args, **(kwargs or {}))
        filled = torch.stack([send(part, x.device) for part, count in zip(partials, counts, strict=True) if count])
        running = None if mean_so_far is None else (mean_so_far, given["running_var"], given["momentum"])
        lengths = torch.tensor([count for count in counts if count], dtype=filled.dtype, device=x.device)
        mean, scale = Formula.pool(filled[:, 0], filled[:, 1], lengths, given["eps"], running)
        weight = torch.ones_like(mean) if given["weight"] is None else given["weight"]
        bias = torch.zeros_like(mean) if given["bias"] is None else given["bias"]
        return Formula.normalize(x, mean, scale, weight, bias, given["eps"])


def _is_inside_checkpoint() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_globals is not vars(torch.utils.checkpoint):
        frame = frame.f_back
    return frame is not None
