"""A Lightning strategy: ``Trainer(strategy=FxdpStrategy(), devices=2)``."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fxdp import in_place
from fxdp.api import parallelize_, report
from fxdp.forms.pipeline.placement import move_off_the_cpu
from fxdp.integrations.pipelines import move_state_to_weights
from fxdp.reporting import Report

# Lightning comes under two names, and a trainer takes only the strategies of its own.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning.strategies import SingleDeviceStrategy
else:
    from lightning.pytorch.strategies import SingleDeviceStrategy


class FxdpStrategy(SingleDeviceStrategy):
    """Spreads each batch over the trainer's devices, in one process. To Lightning it is one device.

    The batch size of a data loader is that of the whole batch, for replicas and for a pipeline.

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
        self._layout = "replicas"
        self._initial_states: list[dict] = []

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else super().root_device

    def model_to_device(self) -> None:
        assert self.model is not None
        self._parallel_model = parallelize_(self.model, self.parallel_devices, **self._options)
        net = in_place.net_of(self.model)
        assert net is not None
        self._layout = net._dispatcher.options.layout
        if self._layout != "replicas":
            move_off_the_cpu(self.model, self.root_device)
            for module in self.model.modules():
                # Lightning's ``self.device`` follows only ``to``, which would move all the layers to one device.
                if "_device" in vars(module) and hasattr(module, "trainer"):
                    vars(module)["_device"] = self.root_device

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        for optimizer, state in zip(self.optimizers, self._initial_states, strict=False):
            optimizer.state.update(state)
            move_state_to_weights(optimizer)
        self._initial_states = []

    def setup_optimizers(self, trainer: Any) -> None:
        """Set aside the state that a pipeline's optimizers start with, since `setup` moves it all to one device."""
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers if self._layout != "replicas" else ():
            self._initial_states.append(dict(optimizer.state))
            optimizer.state.clear()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._layout == "replicas":
            super().load_optimizer_state_dict(checkpoint)
            return
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)  # which puts each tensor with its weight

    def teardown(self) -> None:
        """Lightning moves the model to the CPU. One that came on several devices stays there, as its code expects."""
        if self._parallel_model is not None:
            self.report = report(self._parallel_model)
            in_place.remove(self._parallel_model)
        layout, self._layout, self._parallel_model = self._layout, "replicas", None
        if layout != "given":
            super().teardown()
            return
        assert self.accelerator is not None
        for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()
