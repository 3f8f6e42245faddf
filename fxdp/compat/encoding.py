"""PyTorch-Encoding's pair, which keeps outputs on their devices, and its `allreduce`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxdp import tree
from fxdp.compat.devices import device_of, devices_of
from fxdp.compat.losses import LossAsCriterion, ShardedLoss, spread_keys
from fxdp.compat.parallel import DataParallel, Module
from fxdp.devices.collectives import fan_in
from fxdp.devices.links import send, send_all
from fxdp.errors import FxdpError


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

    _sharded_loss: ShardedLoss | None = None

    def forward(self, inputs: Any, *targets: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(DataParallelCriterion.forward)(self, inputs, *targets, **kwargs)
        devices = devices_of(self.device_ids, "device_ids") if self.device_ids else ()
        outputs = list(inputs) if _is_per_device(inputs, devices) else [inputs]
        loss = LossAsCriterion(self.module, spread_keys(self.module, outputs[0], targets, kwargs))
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
            self._sharded_loss = ShardedLoss(loss, devices, self.dim, purpose)
        result = self._sharded_loss(outputs, (targets, kwargs))
        return send_all(result, device_of(self.output_device, "output_device")) if len(devices) > 1 else result

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_sharded_loss"}


def _is_per_device(inputs: Any, devices: Sequence[torch.device]) -> bool:
    """Whether ``inputs`` has an output for each replica, also when rebuilt as in ``[x for x, _ in outputs]``."""
    if isinstance(inputs, PerDevice):
        return True
    if not isinstance(inputs, (list, tuple)) or not 0 < len(inputs) <= max(len(devices), 1):
        return False
    pairs = zip(inputs, devices, strict=False)
    return all(any(tensor.device == device for tensor in tree.tensors(output)) for output, device in pairs)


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
