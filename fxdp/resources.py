"""What all the methods of one parallel module have in common."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import nn

from fxdp import _torch
from fxdp.concurrency.locks import ForkSafeLock
from fxdp.costs import cost_model
from fxdp.devices import transport
from fxdp.errors import FxdpError
from fxdp.forms.replica.launch import Replicas
from fxdp.generation.decoder import Decoder
from fxdp.reporting import Form, Report
from fxdp.reporting.advice import advise
from fxdp.reporting.calls import CallLog, Calls
from fxdp.reporting.outcome import Outcome
from fxdp.runtime.cuda_graphs.cache import CudaGraphCache
from fxdp.runtime.weights.store import WeightStore


class Resources:
    """What the methods of one parallel module share.

    A further method costs no further copy of the weights, and finds the state that another one stored.

    Attributes:
        outcome: The program that served the latest call of any method.
        call_log: The forms of all calls so far.
    """

    def __init__(
        self, model: nn.Module, devices: Sequence[torch.device], max_graph_bytes: int | None, like_stock: bool = False
    ) -> None:
        _torch.check_torch()
        transport.declare(devices)
        self.replicas = Replicas(model, devices, like_stock)
        self.weights = WeightStore(devices, cost_model(devices[0]))
        self.graphs = CudaGraphCache(devices, max_graph_bytes, self.weights)
        self.decoder = Decoder(devices[0], max_graph_bytes)
        self._lock = ForkSafeLock()
        self.outcome: Outcome | None = None
        self.call_log = CallLog()
        self._names = tuple(map(str, devices))

    def __del__(self) -> None:
        if graphs := vars(self).get("graphs"):
            graphs.drop_finished()

    @property
    def lock(self) -> AbstractContextManager:
        """The lock by which calls take turns."""
        if self.replicas.workers.include_caller():  # it would wait for itself
            raise FxdpError(
                "The model, or a hook on it, calls the parallel module that is running it. Within forward, call the "
                "model itself, as in self(x)."
            )
        return self._lock.current

    def count_call(self, form: Form, reason: str) -> None:
        """Count a call that has returned. A checkpoint that repeats one in backward makes no new call."""
        if not _torch.is_in_backward():
            self.call_log.add(form, reason)

    def report(self, outcome: Outcome, traces: int, is_pipeline: bool) -> Report:
        with self.lock:
            counts = traces, self.graphs.replays + self.decoder.replays, self.graphs.bytes
            spread = None if outcome.uncounted else outcome.spread  # a figure would hide the uncounted work
            report = Report(tuple(outcome.rows()), outcome.form, outcome.reason, self._names, spread, *counts)
            report = replace(
                report, calls=Calls(self.call_log.calls), uncounted=outcome.uncounted, is_pipeline=is_pipeline
            )
            return replace(report, advice=advise(report, self.call_log.usual_obstacle))
