"""A Lightning strategy: ``Trainer(strategy=FxdpStrategy(), devices=2)``."""

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fxdp.api import parallelize_, release, report
from fxdp.reporting import Report

# Lightning comes under two names, and a trainer takes only the strategies of its own.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning.strategies import SingleDeviceStrategy
else:
    from lightning.pytorch.strategies import SingleDeviceStrategy


class FxdpStrategy(SingleDeviceStrategy):
    """Spreads each batch over the trainer's devices, in one process. To Lightning it is one device.

    The batch size of a data loader is that of the whole batch.

    Args:
        options: Those of `parallelize_`.

    Attributes:
        report: What fxdp did in the last call of the latest ``fit``, ``validate``, ``test`` or ``predict``.
    """

    strategy_name = "fxdp"

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.parallel_devices: list[torch.device] = []  # the trainer fills it
        self.report: Report | None = None
        self._options = options
        self._parallel_model: nn.Module | None = None

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else super().root_device

    def model_to_device(self) -> None:
        assert self.model is not None
        self._parallel_model = parallelize_(self.model, self.parallel_devices, **self._options)

    def teardown(self) -> None:
        if self._parallel_model is not None:
            self.report = report(self._parallel_model)
            release(self._parallel_model)
        self._parallel_model = None
        super().teardown()
