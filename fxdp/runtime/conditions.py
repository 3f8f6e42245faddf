"""What a call may use, given the state of torch in which the user makes it.

A call takes its `Conditions` once, when it starts. The runtime reads them from the call's `Split`, and does not ask
torch again, so that all parts of one call agree.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fxdp import _torch
from fxdp.devices.streams import are_default_streams, is_capturing


class Conditions(NamedTuple):
    """The state of torch that rules out some of fxdp's faster paths.

    Attributes:
        is_watched: A dispatch mode, a ``torch.func`` transform or forward-mode AD expects to see each operator.
        has_saving_hooks: Saved-tensor hooks are active, as in a checkpoint, whose second run must save the same.
        is_captured: The user is capturing a CUDA graph of their own.
    """

    is_watched: bool
    has_saving_hooks: bool
    is_captured: bool
    detects_anomalies: bool
    is_in_backward: bool
    has_default_streams: bool

    @classmethod
    def now(cls, devices: Sequence[torch.device] = ()) -> "Conditions":
        return cls(
            _torch.is_being_watched(),
            _torch.saved_tensor_hooks() is not None,
            is_capturing(devices),
            torch.is_anomaly_enabled(),
            _torch.is_in_backward(),
            are_default_streams(devices),
        )

    @property
    def allows_compilation(self) -> bool:
        return not (self.is_watched or self.has_saving_hooks)

    @property
    def allows_cuda_graphs(self) -> bool:
        """Within a backward, the backward of a capture would also run the nodes that the outer one has ready."""
        return self.allows_compilation and not (self.is_captured or self.detects_anomalies or self.is_in_backward)

    @property
    def allows_lazy_tensors(self) -> bool:
        """Hooks and modes would take a lazy tensor for a plain one, and its shards belong to the default streams."""
        return self.has_default_streams and not (self.is_watched or self.has_saving_hooks)

    @property
    def allows_stored_weights(self) -> bool:
        """Whatever records the call for the user must see each weight being copied."""
        return not (self.is_watched or self.is_captured)
