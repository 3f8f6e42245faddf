"""Where an operation runs if its operands lie on several of a pipeline's devices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxdp.devices.redirect import Redirect, is_among
from fxdp.options import Options

# These may write to the first tensor after their input, which must therefore not be replaced by a copy.
_UPDATE_STATE = (
    *(F.batch_norm, F.instance_norm, F.embedding, F.embedding_bag),
    *(torch.batch_norm, torch.instance_norm, torch.fused_moving_avg_obs_fake_quant),
)
# These may return a view of their first operand, through which the code may then write.
_VIEWS = (Tensor.__getitem__, Tensor.narrow, torch.narrow, Tensor.tensor_split, torch.tensor_split)
# These take tensors on several devices, and need the tensors themselves.
_NEED_NO_MOVE = (
    *(Tensor.view_as, Tensor.reshape_as, Tensor.expand_as, Tensor.is_set_to),
    *(torch.broadcast_tensors, torch.atleast_1d, torch.atleast_2d, torch.atleast_3d),
    *(torch.autograd.grad, torch.autograd.backward),
)
_FOREACH = tuple(getattr(torch, name) for name in dir(torch) if name.startswith("_foreach_"))


class MeetAtWeights(Redirect):
    """Runs an operation where its weight matrix lies, or else on the last of its operands' devices.

    So activations only move forward, unless a weight is used again. Dynamo traces through this class.

    Attributes:
        is_placed: fxdp has placed the layers, so the code was written for one device.
    """

    def __init__(self, devices: Sequence[torch.device], is_placed: bool = False, moved_from_cpu: bool = False) -> None:
        Redirect.__init__(self, devices[0], moved_from_cpu)
        self.devices, self.is_placed = tuple(devices), is_placed

    @staticmethod
    def of(options: Options) -> "MeetAtWeights":
        return MeetAtWeights(options.devices, options.layout == "placed", options.moved_from_cpu)

    def meaning_of(self, accelerator: int | str | torch.device) -> int | str | torch.device:
        """Code for one device means the first by any name, unless it has read the device off a tensor."""
        is_read = isinstance(accelerator, torch.device) and any(accelerator == own for own in self.devices)
        return self.device if self.is_placed and not is_read else accelerator

    def crosses_devices(self, func: Callable) -> bool:
        return super().crosses_devices(func) or is_among(func, _NEED_NO_MOVE)

    def bring_together(self, func: Callable, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if is_among(func, _FOREACH):
            return [args[0], *[self.move_like(value, args[0]) for value in args[1:]]], kwargs
        return super().bring_together(func, args, kwargs)

    def move_like(self, value: Any, tensors: Sequence[Tensor]) -> Any:
        """Each entry of a list on the device of its counterpart. A number for all of them goes to the CPU."""
        if isinstance(value, (list, tuple)):
            return [self._moved(item, own.device) for item, own in zip(value, tensors, strict=True)]
        return self._moved(value, torch.device("cpu"))

    def meeting_device(self, func: Callable, operands: list[Tensor]) -> torch.device:
        if len(operands) > 1 and is_among(func, _UPDATE_STATE):
            return operands[1].device
        if not operands[0].is_cpu and is_among(func, _VIEWS):
            return operands[0].device
        matrices = [tensor for tensor in operands if isinstance(tensor, nn.Parameter) and tensor.dim() > 1]
        for device in self.devices[::-1]:
            if any(tensor.device == device for tensor in matrices or operands):
                return device
        return self.device
