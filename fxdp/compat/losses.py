"""The loss of the whole batch, from outputs that lie on their devices."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import tree
from fxdp.arguments.call import Call, Slot
from fxdp.arguments.roles import forward_parameters
from fxdp.compat.gathering import StockJoiner
from fxdp.concurrency.locks import ForkSafeLock
from fxdp.devices.links import send_all
from fxdp.devices.naming import as_current
from fxdp.errors import FxdpError
from fxdp.forms.graph.planner import Planner
from fxdp.forms.replica.criterion import loss_on_shards
from fxdp.forms.replica.joining import OutputJoiner
from fxdp.options import Options
from fxdp.reporting.outcome import Warnings
from fxdp.runtime.shards import Split, has_axis

_TARGET_NAME = re.compile(r"target|label|truth|^(y|gt)(_|$)")


def spread_keys(loss: nn.Module, output: Any, targets: tuple, kwargs: dict[str, Any]) -> tuple | None:
    """The keys of the parts of ``output`` that ``loss`` expects spread; ``None`` if it takes the output whole."""
    if not isinstance(output, (list, tuple, Mapping)):
        return None
    parameters = forward_parameters(loss)
    keys = list(tree.children(output) or ())
    named = [parameter.name for parameter in parameters if parameter.name in keys]

    def accepts(count: int) -> bool:
        try:
            inspect.Signature(parameters).bind(*[None] * count, *targets, **kwargs)
        except TypeError:
            return False
        return True

    def is_target(position: int) -> bool:
        return position < len(parameters) and bool(_TARGET_NAME.search(parameters[position].name))

    takes_any = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    takes_parts = (takes_any or is_target(len(keys))) and not is_target(1)
    # PyTorch-Encoding's models return even one tensor in a tuple, and its losses take ``*inputs``.
    is_expected = not isinstance(output, Mapping) and (takes_parts or (isinstance(output, tuple) and len(keys) == 1))
    is_named = len(named) == len(keys)
    if accepts(len(keys)) and (is_expected or is_named or not accepts(1)):
        return tuple(named if is_named else keys)
    return None


class LossAsCriterion(nn.Module):
    """The user's loss as a criterion of an output and one target."""

    def __init__(self, loss: nn.Module, keys: tuple | None) -> None:
        super().__init__()
        self.loss, self.keys = loss, keys

    def forward(self, output: Any, target: tuple[tuple, dict[str, Any]]) -> Any:
        parts = [output] if self.keys is None else [output[key] for key in self.keys]
        return self.loss(*parts, *target[0], **target[1])


class _Weights:
    """Contains every parameter: a weight in the output is the same on every replica, whatever its shape."""

    def __contains__(self, value: object) -> bool:
        return isinstance(value, nn.Parameter)


class ShardedLoss:
    """Computes a loss from the replicas' outputs, and gathers only what it needs in one place."""

    def __init__(self, loss: LossAsCriterion, devices: tuple[torch.device, ...], dim: int, purpose: tuple) -> None:
        self.purpose, self._loss, self._devices, self._dim = purpose, loss, devices, dim
        self._lock, self._warnings = ForkSafeLock(), Warnings()
        # One model's outputs often feed several losses before backward, which CUDA graphs would not serve.
        options = replace(Options.plain(devices, dim), criterion=loss, cuda_graphs=False)
        self._planner = Planner(options)

    def __call__(self, outputs: Sequence[Any], target: Any) -> Any:
        home = self._devices[0]
        with self._lock.current, as_current(home):
            if len(outputs) == 1:
                return self._loss(outputs[0], send_all(target, home))
            split = self._split_of(outputs, target)
            loss = self._on_shards(outputs, target, split) if split else NotImplemented
            return self._loss(self._join(outputs, split), send_all(target, home)) if loss is NotImplemented else loss

    def _lengths(self, value: Any) -> list[int]:
        return [tensor.shape[self._dim] for tensor in tree.tensors(value) if has_axis(tensor, self._dim)]

    def _split_of(self, outputs: Sequence[Any], target: Any) -> Split | None:
        """The shard sizes, from the first output that has as many rows as a target, else from the first of all."""
        found = [sizes for sizes in zip(*map(self._lengths, outputs), strict=False) if all(sizes)]
        rows = self._lengths(target)
        found.sort(key=lambda sizes: sum(sizes) not in rows)
        return Split(self._devices[: len(outputs)], found[0]) if found else None

    def _join(self, outputs: Sequence[Any], split: Split | None, defer: Callable | None = None) -> Any:
        """Join the outputs as the replica form does, or where that fails, as ``gather`` does."""
        if split:
            with suppress(FxdpError):
                joiner = OutputJoiner(split, self._dim, False, _Weights(), {}, defer)
                joined = joiner.join(outputs)
                if joiner.averaged:
                    self._warnings.once(
                        "scalars",
                        f"The scalar {', '.join(joiner.averaged)} reaches the loss as its mean over the shards. If it "
                        "is a sum, or a mean that skips labels, compute it in the loss instead.",
                    )
                return joined
        return StockJoiner(self._devices[0], self._dim).join(outputs)

    def _on_shards(self, outputs: Sequence[Any], target: Any, split: Split) -> Any:
        def role(leaf: Any) -> int | None:
            is_batch = isinstance(leaf, Tensor) and self._lengths(leaf) == [split.rows]
            return self._dim % leaf.dim() if is_batch else None

        slots = [Slot(path, leaf, role(leaf)) for path, leaf in tree.leaves(target, ("target",))]
        call = Call({"target": target}, 0, slots, split.rows, "target")
        return loss_on_shards(self._planner, partial(self._join, outputs, split), call, split)
