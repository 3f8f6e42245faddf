"""Finding the first layer at which the parallel program departs from one device."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.checking.result import Comparison
from fxdp.checking.steps import relative_error
from fxdp.checking.trial import Run, Trial
from fxdp.devices.naming import CPU

_SHARE_OF_LARGEST_ERROR = 0.01  # below it, an error in an earlier layer is taken for rounding

Place = tuple[str, str, int, int]  # a layer's name, the side, which of its calls and which of its tensors


class FaultyLayer(NamedTuple):
    """The first layer that differs, and where: its ``"input"``, ``"output"``, ``"gradient"`` or ``"buffer"``."""

    layer: str
    side: str


def first_difference(trial: Trial, actual: Run, differing: list[Comparison], tolerance: float) -> FaultyLayer | None:
    """Find the first layer that differs, by running both sides again with hooks.

    ``None`` if every layer agrees, so that the cause lies after the last.
    """
    assert actual.report is not None
    call = min(found.call for found in differing)
    theirs = _LayerLog(in_threads=False)
    trial.run(calls=call, prepare=theirs.attach)
    expected = theirs.by_place()
    for places in _searches(trial, list(expected)):
        ours = _LayerLog(actual.report.form == "replica", {place[0] for place in places})
        hooked = trial.run(trial.parallel, calls=call, prepare=ours.attach)
        if hooked.error or not hooked.report or hooked.report.form != actual.report.form:
            break
        shards = ours.by_place()
        errors = {place: _error(shards[place], expected[place][0], tolerance) for place in places}
        largest = max((error for error in errors.values() if error < math.inf), default=0.0)
        for (layer, side, _, _), error in errors.items():
            if error > max(tolerance, _SHARE_OF_LARGEST_ERROR * min(largest, 1.0)):
                return FaultyLayer(layer, side)
    finished = [layer for layer, side, _, _ in expected if side == "output"]
    return _owner([found for found in differing if found.call == call], finished)


def _searches(trial: Trial, places: list[Place]) -> Iterator[list[Place]]:
    """Yield the places to hook in each run. Hooks slow the trace, so the first run ends at the likeliest cause."""
    norms = set() if trial.syncs_batchnorm else batch_norms(trial.model)
    ends = [end for end, (layer, side, _, _) in enumerate(places, 1) if layer in norms and side == "output"]
    if ends and ends[0] < len(places):
        yield places[: ends[0]]
    yield places


def batch_norms(model: nn.Module) -> set[str]:
    """The names of the layers that use a batch's statistics."""
    norms = ((name, module) for name, module in model.named_modules() if isinstance(module, _torch.BatchNorm))
    return {name for name, norm in norms if norm.training or norm.running_mean is None}


def _owner(differing: list[Comparison], finished: list[str]) -> FaultyLayer | None:
    """Where forward agrees: the first layer with a wrong buffer, or the first that backward gives a wrong gradient."""
    if any(found.part == "outputs" for found in differing):
        return None
    for part, side, layers in (("buffers", "buffer", finished), ("gradients", "gradient", finished[::-1])):
        owners = {found.name.rpartition(".")[0] for found in differing if found.part == part}
        if layer := next((layer for layer in layers if layer in owners), None):
            return FaultyLayer(layer, side)
    return None


def _error(shards: list[Tensor], whole: Tensor, tolerance: float) -> float:
    if all(shard.shape == whole.shape for shard in shards):  # it does not depend on the batch, or was never reached
        return max((relative_error(shard, whole) for shard in shards), default=0.0)
    axes = [axis for axis in range(whole.dim()) if shards[0].shape[axis : axis + 1] != whole.shape[axis : axis + 1]]
    try:
        joined = torch.cat(shards, axes[0])
    except (RuntimeError, IndexError):
        return math.inf
    error = relative_error(joined, whole)
    if tolerance < error < math.inf:  # the batch may be merged behind another axis, which shuffles the rows
        error = relative_error(joined.flatten().sort().values, whole.flatten().sort().values)
    return error


class _LayerLog:
    """The tensors that enter and leave ``layers``, or every layer, in the latest call."""

    def __init__(self, in_threads: bool, layers: Container[str] | None = None) -> None:
        self.in_threads, self._layers = in_threads, layers
        self.entries: list[tuple[str, str, str, list[Tensor]]] = []

    def attach(self, model: nn.Module) -> Callable[[], None]:
        for name, module in model.named_modules():
            is_wanted = self._layers is None or name in self._layers
            if name and is_wanted and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(_Hook(self, name, "input"))
                module.register_forward_hook(_Hook(self, name, "output"))
        return self.entries.clear

    def by_place(self) -> dict[Place, list[Tensor]]:
        """The tensors at each place, one for each replica that got there."""
        found: dict[Place, list[Tensor]] = defaultdict(list)
        calls: Counter[tuple[str, str, str]] = Counter()
        for thread, layer, side, tensors in sorted(self.entries, key=lambda entry: (len(entry[0]), entry[0])):
            calls[thread, layer, side] += 1
            for position, tensor in enumerate(tensors):
                found[layer, side, calls[thread, layer, side], position].append(tensor.to(CPU))
        return found


class _Hook:
    """Notes a layer's tensors in a log. Dynamo traces it, and replicas share it as they do all of fxdp's objects."""

    def __init__(self, log: _LayerLog, layer: str, side: str) -> None:
        self.log, self.layer, self.side = log, layer, side

    def __call__(self, module: nn.Module, *values: Any) -> None:
        thread = threading.current_thread().name if self.log.in_threads else ""
        self.log.entries.append((thread, self.layer, self.side, _copies(values[-1])))


def _copies(value: Any) -> list[Tensor]:
    """Copy the tensors in ``value``, but no scalars: a shard's mean rightly differs from the whole batch's."""
    if isinstance(value, Tensor):
        is_comparable = value.dim() > 0 and value.is_floating_point() and value.layout == torch.strided
        return [value.detach().clone()] if is_comparable and not value.is_nested else []
    parts = list(value.values()) if isinstance(value, dict) else value if type(value) in (list, tuple) else []
    return [tensor for part in parts for tensor in _copies(part)]
