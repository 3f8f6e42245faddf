"""Where an operation runs if its operands lie on several of a pipeline's devices."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxdp.devices.redirect import Redirect

# These may write to the first tensor after their input, which must therefore not be replaced by a copy.
_UPDATE_STATE = (F.batch_norm, F.instance_norm, F.embedding, F.embedding_bag, torch.batch_norm, torch.instance_norm)


class MeetAtWeights(Redirect):
    """Runs an operation where its weight matrix lies, or else on the last of its operands' devices.

    So activations only move forward, unless a weight is used again. Dynamo traces through this class.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        Redirect.__init__(self, devices[0], moved_from_cpu=False)
        self.devices = tuple(devices)

    def meaning_of(self, accelerator: int | str | torch.device) -> int | str | torch.device:
        return accelerator

    def meeting_device(self, func: Callable, operands: list[Tensor]) -> torch.device:
        if len(operands) > 1 and any(func is other for other in _UPDATE_STATE):
            return operands[1].device
        matrices = [tensor for tensor in operands if isinstance(tensor, nn.Parameter) and tensor.dim() > 1]
        for device in self.devices[::-1]:
            if any(tensor.device == device for tensor in matrices or operands):
                return device
        return self.device
