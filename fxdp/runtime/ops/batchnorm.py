"""Training-mode BatchNorm with the statistics of all shards, and of all processes where the layer asks for that.

The results and the running statistics are those of the whole batch. Each shard stays on its device.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fxdp import _torch
from fxdp.devices.streams import CallerStreams
from fxdp.errors import FxdpError
from fxdp.runtime.ops.batchnorm_kernels import Formula, Fused, Running
from fxdp.runtime.ops.reductions import widen
from fxdp.runtime.shards import Shards, Split

_BUILTIN = ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
    group: str | None = None,
) -> Tensor:
    """``F.batch_norm`` for the two cases that a graph cannot otherwise hold.

    Args:
        momentum: A tensor is the number of batches so far, for a cumulative average.
        group: The name of the process group whose batches count too.
    """
    if group is not None and not _torch.needs_stand_in(input):
        alone = Split((input.device,), (len(input),))
        return batch_norm_over_shards(alone, [input], running_mean, running_var, weight, bias, momentum, eps, group)[0]
    if not isinstance(momentum, Tensor) or running_mean is None:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, _constant(momentum), eps)
    latest = torch.zeros_like(running_mean), torch.zeros_like(running_var)
    result = F.batch_norm(input, *latest, weight, bias, training, 1.0, eps)
    for buffer, value in zip((running_mean, running_var), latest, strict=True):
        buffer.copy_(buffer + (widen(value) - buffer) / momentum)
    return result


def _constant(momentum: float | Tensor) -> float:
    return 0.0 if isinstance(momentum, Tensor) else momentum


_SIGNATURES = {function: inspect.signature(function) for function in (F.batch_norm, batch_norm)}


def named_arguments(function: Callable | str, args: Sequence, kwargs: Mapping) -> dict[str, Any] | None:
    """The arguments by name, if this is a call of BatchNorm."""
    if function is torch.batch_norm:
        return dict(zip(_BUILTIN, args, strict=False)) | dict(kwargs)
    if function is not F.batch_norm and function is not batch_norm:
        return None
    bound = _SIGNATURES[function].bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def training_arguments(function: Callable | str, args: Sequence, kwargs: Mapping) -> dict[str, Any] | None:
    """The arguments by name, if this is a call of BatchNorm on the batch's own statistics."""
    named = named_arguments(function, args, kwargs)
    return named if named and named["training"] else None


def batch_norm_over_shards(
    split: Split,
    shards: Shards,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float | Tensor,
    eps: float,
    group: str | None = None,
) -> Shards:
    """Normalize each shard where it lies. Only vectors of statistics travel, and all else is on the first device."""
    first, kept = shards[0], running_mean if weight is None else weight
    if kept is not None and kept.dtype not in (first.dtype, torch.promote_types(first.dtype, torch.float32)):
        F.batch_norm(first.detach(), None, None, kept.detach(), kept.detach(), True)  # raises if one device would
    if group is None and not any(x.numel() for x in shards):
        sent = ([w if w is None else split.send(w, x.device) for w in (weight, bias)] for x in shards)
        return [F.batch_norm(x, None, None, w, b, True) for x, (w, b) in zip(shards, sent, strict=True)]
    if isinstance(momentum, Tensor):
        momentum = 1 / momentum.to(torch.float64 if shards[0].dtype == torch.float64 else torch.float32)
    running = None if running_mean is None else (running_mean, running_var, momentum)
    layer = _Layer(split, eps, None if group is None else _torch.process_group(group))
    shards = [x.contiguous(memory_format=_memory_format(x)) for x in shards]
    if split.conditions.is_watched and group is None:  # forward-mode AD must see ordinary operators
        return layer.forward(Formula, shards, weight, bias, running)[0]
    return _OverShards.apply(layer, running, weight, bias, *shards)


def _memory_format(x: Tensor) -> torch.memory_format:
    last = _CHANNELS_LAST.get(x.dim(), torch.contiguous_format)
    return last if x.is_contiguous(memory_format=last) and not x.is_contiguous() else torch.contiguous_format


@dataclass(frozen=True)
class _Layer:
    """One call of a layer. Its messages to other processes are those of ``nn.SyncBatchNorm``, which they may run."""

    split: Split
    eps: float
    group: Any

    def forward(
        self, kernels: type[Formula], shards: Shards, weight: Tensor | None, bias: Tensor | None, running: Running
    ) -> tuple[list[Tensor], list[Tensor], int | Tensor]:
        """The results, then `statistics`."""
        tables, count = self.statistics(kernels, shards, weight, bias, running)
        return (
            [kernels.normalize(x, t[0], t[1], t[2], t[3], self.eps) for x, t in zip(shards, tables, strict=True)],
            tables,
            count,
        )

    def statistics(
        self, kernels: type[Formula], shards: Shards, weight: Tensor | None, bias: Tensor | None, running: Running
    ) -> tuple[list[Tensor], int | Tensor]:
        """For each device a table of the mean, inverse deviation, weight and bias; and the values per channel."""
        lengths = [x.numel() // x.shape[1] for x in shards]
        moments = self._collect([torch.stack(kernels.moments(x, self.eps)) for x in shards])
        counts = moments.new_full((len(shards),), lengths[0])
        for index, length in enumerate(lengths):
            if length != lengths[0]:
                counts[index].fill_(length)
        count: int | Tensor = sum(lengths)
        if self.group is not None:
            own = kernels.pool(moments[:, 0], moments[:, 1], counts, self.eps, None)
            message = torch.cat([*own, counts.sum(0, keepdim=True)])
            if len(messages := self._of_all_processes(message if count else torch.zeros_like(message))):
                moments, counts = messages[:, :-1].unflatten(1, (2, -1)), messages[:, -1].contiguous()
                count = counts.sum()
            else:  # as on one device, a batch without values leaves the running statistics alone
                counts, running = counts + 1, None
        mean, scale = kernels.pool(moments[:, 0], moments[:, 1], counts, self.eps, running)
        weight = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
        bias = torch.zeros_like(mean) if bias is None else bias.to(mean.dtype)
        return self._distribute(torch.stack([mean, scale, weight, bias])), count

    def backward(
        self,
        kernels: type[Formula],
        grads: Shards,
        shards: Shards,
        tables: Shards,
        weight: Tensor | None,
        count: Any,
        reaches_input: bool,
    ) -> tuple[Tensor, Tensor, Sequence[Tensor | None]]:
        """The gradients of the weight, the bias and the shards."""
        own = [(grad, x, table[0], table[1], table[2]) for grad, x, table in zip(grads, shards, tables, strict=True)]
        sums = self._collect([torch.stack(kernels.gradient_sums(*given)) for given in own]).sum(0)
        of_weight, of_bias = sums[1] * tables[0][1], sums[0]
        if not reaches_input:
            return of_weight, of_bias, [None] * len(shards)
        if self.group is not None:
            dist.all_reduce((sums := sums.clone()).view(-1), group=self.group)
        # The weight goes along as it is by now, since one device's backward sees an edit through ``.data``.
        parts = self._distribute(torch.cat([sums / count, (tables[0][2] if weight is None else weight)[None]]))
        return of_weight, of_bias, [kernels.input_gradient(*g[:4], p[2], p) for g, p in zip(own, parts, strict=True)]

    def _collect(self, parts: Shards) -> Tensor:
        return torch.stack([self.split.send(part, self.split.devices[0]) for part in parts])

    def _distribute(self, value: Tensor) -> list[Tensor]:
        return [self.split.send(value, device) for device in self.split.devices]

    def _of_all_processes(self, message: Tensor) -> Tensor:
        """The messages of the processes that have rows. Each message ends with its number of values per channel."""
        messages = message.new_empty(dist.get_world_size(self.group), len(message))
        if dist.get_backend(self.group) == "gloo":
            dist.all_gather(list(messages), message, self.group)
        else:
            dist.all_gather_into_tensor(messages, message, self.group)
        return messages[messages[:, -1] > 0]


def _kernels_for(shards: Shards) -> type[Formula]:
    """The fused kernels raise for an empty tensor, and a process without rows must still answer the others."""
    return Fused if all(x.is_cuda and x.numel() for x in shards) else Formula


class _OverShards(torch.autograd.Function):
    """BatchNorm as one autograd node for all devices, which saves no more than plain BatchNorm does."""

    @staticmethod
    def forward(ctx: Any, layer: _Layer, running: Running, weight: Any, bias: Any, *shards: Tensor) -> Shards:
        results, ctx.tables, ctx.count = layer.forward(_kernels_for(shards), shards, weight, bias, running)
        ctx.layer, ctx.streams = layer, CallerStreams(layer.split.devices)
        ctx.save_for_backward(weight, *shards)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *shards), layer, wanted = ctx.saved_tensors, ctx.layer, ctx.needs_input_grad
        kernels, tables = _kernels_for(shards), ctx.tables
        with ctx.streams.fenced():
            if torch.is_grad_enabled():  # under create_graph the statistics need their history
                if layer.group is not None:
                    raise FxdpError(
                        "An nn.SyncBatchNorm that spans processes has no second derivative. Use nn.BatchNorm there, "
                        "which takes the statistics of this process's batch."
                    )
                kernels, tables = Formula, layer.statistics(Formula, shards, weight, None, None)[0]
            dense = [grad.contiguous(memory_format=_memory_format(x)) for grad, x in zip(grads, shards, strict=True)]
            of_weight, of_bias, of_shards = layer.backward(
                kernels, dense, shards, tables, weight, ctx.count, any(wanted[4:])
            )
        return None, None, of_weight if wanted[2] else None, of_bias if wanted[3] else None, *of_shards
