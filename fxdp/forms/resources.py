"""What all the methods of one parallel module have in common."""

import functools
import threading
from collections.abc import Sequence

import torch
from torch import nn

from fxdp.forms.outcome import Outcome
from fxdp.runtime.graphs.cache import GraphCache
from fxdp.runtime.replicas.copies import ModelCopies
from fxdp.runtime.replicas.workers import Workers


class Resources:
    """A further method costs no further copy of the weights, and finds the state that another one stored.

    Attributes:
        outcome: The program that served the latest call of any method.
    """

    def __init__(self, model: nn.Module, devices: Sequence[torch.device], max_graph_bytes: int | None) -> None:
        self.model, self.devices = model, devices
        self.graphs = GraphCache(devices, max_graph_bytes)
        self.lock = threading.RLock()
        self.outcome: Outcome | None = None

    @functools.cached_property
    def copies(self) -> ModelCopies:
        return ModelCopies(self.model, self.devices)

    @functools.cached_property
    def workers(self) -> Workers:
        return Workers(self.devices)
