"""PyTorch-Encoding's pair, which keeps outputs on their devices, and its `allreduce`."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fxdp.compat.devices import device_of, devices_of
from fxdp.compat.gathering import Gather
from fxdp.compat.parallel import DataParallel, Module
from fxdp.errors import FxdpError
from fxdp.forms.criterion import StandIns
from fxdp.forms.planner import Planner
from fxdp.forms.resources import Resources
from fxdp.options import Options
from fxdp.runtime import tree
from fxdp.runtime.arguments import Call, Slot
from fxdp.runtime.collectives import fan_in
from fxdp.runtime.devices import as_current
from fxdp.runtime.links import send, send_all
from fxdp.runtime.roles import forward_parameters
from fxdp.runtime.shards import Split


class PerDevice(list):
    """One output for each replica."""


class DataParallelModel(DataParallel[Module]):
    """`DataParallel` without the gather: it returns a list of the replicas' outputs, also when there is only one."""

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        outputs = super().forward(*inputs, **kwargs)
        return outputs if len(self.device_ids) > 1 else PerDevice([outputs])

    def gather(self, outputs: Any, output_device: int | torch.device) -> Any:
        return PerDevice(outputs)


class DataParallelCriterion(DataParallel[Module]):
    """The loss of the whole batch, from the outputs of `DataParallelModel`, computed where they lie."""

    _sharded_loss: "_ShardedLoss | None" = None

    def forward(self, inputs: Any, *targets: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(DataParallelCriterion.forward)(self, inputs, *targets, **kwargs)
        devices = devices_of(self.device_ids, "device_ids") if self.device_ids else ()
        outputs = list(inputs) if _is_per_device(inputs, devices) else [inputs]
        loss = _Loss(self.module, _spread_keys(self.module, outputs[0], targets, kwargs))
        if not devices:
            return loss(outputs[0], (targets, kwargs))
        if len(outputs) > len(devices):
            raise FxdpError(
                f"The criterion got outputs from {len(outputs)} replicas, but its device_ids are {self.device_ids}. "
                "Give it the same device_ids as the model."
            )
        purpose = self.module, loss.keys, devices, self.dim
        if self._sharded_loss is None or self._sharded_loss.purpose != purpose:
            self.module.to(devices[0])  # such as class weights
            self._sharded_loss = _ShardedLoss(loss, devices, self.dim, purpose)
        result = self._sharded_loss(outputs, (targets, kwargs))
        return send_all(result, device_of(self.output_device, "output_device")) if len(devices) > 1 else result

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_sharded_loss"}


def _is_per_device(inputs: Any, devices: Sequence[torch.device]) -> bool:
    """Users take the model's list apart, as in ``[logits for logits, _ in outputs]``; a bare model's is not one."""
    if isinstance(inputs, PerDevice):
        return True
    if not isinstance(inputs, (list, tuple)) or not 0 < len(inputs) <= max(len(devices), 1):
        return False
    pairs = zip(inputs, devices, strict=False)
    return all(any(tensor.device == device for tensor in tree.tensors(output)) for output, device in pairs)


def _spread_keys(loss: nn.Module, output: Any, targets: tuple, kwargs: dict[str, Any]) -> tuple | None:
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

    takes_any = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    # PyTorch-Encoding's models return even one tensor in a tuple, and its losses take ``*inputs``.
    is_expected = not isinstance(output, Mapping) and (takes_any or (isinstance(output, tuple) and len(keys) == 1))
    is_named = len(named) == len(keys)
    if accepts(len(keys)) and (is_expected or is_named or not accepts(1)):
        return tuple(named if is_named else keys)
    return None


class _Loss(nn.Module):
    """The user's loss as a criterion of an output and one target."""

    def __init__(self, loss: nn.Module, keys: tuple | None) -> None:
        super().__init__()
        self.loss, self.keys = loss, keys

    def forward(self, output: Any, target: tuple[tuple, dict[str, Any]]) -> Any:
        parts = [output] if self.keys is None else [output[key] for key in self.keys]
        return self.loss(*parts, *target[0], **target[1])


class _ShardedLoss:
    """Gives ``loss(gather(outputs), target)``, and gathers only what the loss needs in one place."""

    def __init__(self, loss: _Loss, devices: tuple[torch.device, ...], dim: int, purpose: tuple) -> None:
        self.purpose, self._loss, self._devices, self._dim = purpose, loss, devices, dim
        self._resources = Resources(loss, devices, None)
        # One model's outputs often feed several losses before backward, which CUDA graphs would not serve.
        options = replace(Options.plain(devices, dim), criterion=loss, cuda_graphs=False)
        self._planner = Planner(options, self._resources.graphs)

    def __call__(self, outputs: Sequence[Any], target: Any) -> Any:
        home = self._devices[0]
        with self._resources.lock, as_current(home):
            if len(outputs) == 1:
                return self._loss(outputs[0], send_all(target, home))
            loss = self._on_shards(outputs, target)
            if loss is NotImplemented:
                return self._loss(Gather(home, self._dim).join(outputs), send_all(target, home))
            return loss

    def _on_shards(self, outputs: Sequence[Any], target: Any) -> Any:
        dim = self._dim
        batches = [[tensor for tensor in tree.tensors(output) if self._has_axis(tensor)] for output in outputs]
        if not all(tensors and tensors[0].shape[dim] for tensors in batches):
            return NotImplemented
        split = Split(self._devices[: len(outputs)], tuple(tensors[0].shape[dim] for tensors in batches))
        stand_ins = StandIns(split)

        def defer(parts: Sequence[Tensor]) -> Tensor | None:
            if not self._has_axis(parts[0]) or tuple(part.shape[dim] for part in parts) != split.sizes:
                return None
            axis = dim % parts[0].dim()
            is_joinable = len({(part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) == 1
            return stand_ins.add(parts, axis) if is_joinable else None

        def role(leaf: Any) -> int | None:
            is_batch = isinstance(leaf, Tensor) and self._has_axis(leaf) and leaf.shape[dim] == split.rows
            return dim % leaf.dim() if is_batch else None

        slots = [Slot(path, leaf, role(leaf)) for path, leaf in tree.leaves(target, ("target",))]
        call = Call({"target": target}, 0, slots, split.rows, "target")
        return stand_ins.apply_criterion(self._planner, Gather(split.devices[0], dim, defer).join(outputs), call)

    def _has_axis(self, tensor: Tensor) -> bool:
        return -tensor.dim() <= self._dim < tensor.dim()


def allreduce(num_inputs: int, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Sum over devices, differentiably, with the result on every device.

    ``inputs`` are ``num_inputs`` tensors from the first device, then as many from the second, and so on. The results
    come in the same order.
    """
    if type(num_inputs) is not int or num_inputs < 1 or not inputs or len(inputs) % num_inputs:
        raise FxdpError(
            f"allreduce got num_inputs={num_inputs!r:.40} and {len(inputs)} tensors. Give the number of tensors per "
            "device first, then that many from each device."
        )
    groups = [inputs[start::num_inputs] for start in range(num_inputs)]
    for group in groups:
        if len(shapes := {tuple(tensor.shape) for tensor in group}) > 1:
            raise FxdpError(f"allreduce cannot add the shapes {sorted(shapes)}. Give each device's in the same order.")
    totals = [fan_in(group, group[0].device) for group in groups]
    return tuple(send(totals[index % num_inputs], tensor.device, copy=True) for index, tensor in enumerate(inputs))
