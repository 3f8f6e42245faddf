"""The checks of ``doctor`` that train a small model beside one device."""

import copy
import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fxdp.api import parallelize, report
from fxdp.checking.precision import without_tf32
from fxdp.checking.steps import StepResult, by_largest_entry, errors, train_step
from fxdp.cli.running import DeviceChoice
from fxdp.errors import FxdpWarning
from fxdp.runtime.cuda_graphs.spanning_trial import can_span, spanning_fault

_STEPS = 5  # the second captures CUDA graphs
_TOLERANCE = 2e-3  # rounding gives a hundredth of this, and a stale or missing shard a hundred times more
_WIDTH = 512
_WIDE = 2048  # a square layer then fills the smallest bucket


class Fault(Exception):
    """A check found something wrong."""


class Untestable(Exception):
    """A check cannot be made on this machine."""


def graph_form(choice: DeviceChoice) -> str:
    return _train(choice.devices, capture="graph", cuda_graphs=False)


def replica_form(choice: DeviceChoice) -> str:
    return _train(choice.devices, capture="eager")


def cuda_graphs(choice: DeviceChoice) -> str:
    need_gpus(choice, 1)
    return _train(choice.devices, width=_WIDE, has_norm=False, capture="graph") + " and several buckets in flight"


def joint_graph(choice: DeviceChoice) -> str:
    """Train with BatchNorm, whose exchanges make the whole model one CUDA graph across the devices."""
    need_gpus(choice, 1)
    if fault := spanning_fault(tuple(dict.fromkeys(choice.devices))):
        raise Fault(f"{fault}. fxdp gives the same results without such a CUDA graph, but BatchNorm is much slower")
    return _train(choice.devices, width=_WIDE, capture="graph")


def pipeline(choice: DeviceChoice) -> str:
    if not choice.can_pipeline:
        raise Untestable("needs two GPUs")
    shards = 2 * len(choice.devices)
    found = _train(choice.devices, has_norm=False, capture="graph", pipeline=True, microbatches=shards)
    return f"in {shards} shards, {found}"


def first_device(choice: DeviceChoice) -> str:
    if choice.gpus == 1:
        raise Untestable("needs two GPUs")
    _train(choice.devices[::-1], capture="eager")
    _train(choice.devices[::-1], has_norm=False, capture="graph")
    return "both forms; " + _train(choice.devices[::-1], capture="graph")


def side_stream(choice: DeviceChoice) -> str:
    need_gpus(choice, 1)
    _train(choice.devices, on_side_stream=True, capture="eager")
    _train(choice.devices, on_side_stream=True, width=_WIDE, has_norm=False, capture="graph")
    return "both forms; " + _train(choice.devices, on_side_stream=True, width=_WIDE, capture="graph")


def kept_data(choice: DeviceChoice) -> str:
    """Train two nets in a row, with two forwards a step. A frozen table, and the results between them, stay put."""
    torch.manual_seed(0)
    devices, table = choice.devices, nn.Embedding(2 * _WIDE, _WIDE).requires_grad_(False)
    model = nn.Sequential(nn.Sequential(table, nn.LayerNorm(_WIDE)), nn.Linear(_WIDE, 10)).to(devices[0])
    batches = torch.randint(2 * _WIDE, (_STEPS, 2, 4 * len(devices) + 1, 64)).to(devices[0])

    def train(subject: nn.Module) -> Iterator[StepResult]:
        for number, pair in enumerate(batches):
            if number == _STEPS - 1:
                next(subject.parameters()).data[:, ::2].neg_()  # no version counter shows this
            yield _step(subject, lambda x, target: F.mse_loss(subject(x), subject(target)), *pair)

    with without_tf32():
        expected = list(train(copy.deepcopy(model)))
        actual = list(train(nn.Sequential(*(parallelize(part, devices) for part in model))))
    part, where, error = _worst(actual, expected)
    if error > _TOLERANCE:
        raise Fault(f"two nets in a row differ from one device by {error:.1e} in their {part}, at {where}")
    return f"{_STEPS} steps with lazy tensors and weights that stay are within {error:.0e} of one device"


def dropout(choice: DeviceChoice) -> str:
    devices = choice.devices
    for capture in ("graph", "eager"):
        torch.manual_seed(0)  # which gives every GPU the same seed
        model = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Sigmoid(), nn.Dropout())
        net = parallelize(model, devices, capture=capture)  # type: ignore[arg-type]
        masks = {}
        for step in range(1, _STEPS + 1):
            output = net(torch.ones(2 * len(devices), _WIDTH, device=devices[0]))
            output.sum().backward()
            for index, shard in enumerate(output.detach().cpu().split(2)):
                masks[f"replica {index} in step {step}"] = shard == 0
        for (first, one), (second, other) in itertools.combinations(masks.items(), 2):
            if torch.equal(one, other):
                raise Fault(f"in the {report(net).form} form, {second} has the same mask as {first}")
    net = parallelize(_CheckpointedDropout(), devices)
    for step in range(1, _STEPS + 1):
        output = net(torch.ones(2 * len(devices), _WIDTH, device=devices[0]))
        if not torch.equal(torch.autograd.grad(output.sum(), net.module.gain)[0], output.sum(0)):
            raise Fault(f"in step {step}, the backward of a checkpointed block has other masks than its forward")
    return f"masks differ between {len(devices)} replicas and between steps, in both forms, and a checkpoint keeps them"


class _CheckpointedDropout(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(_WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(lambda x: F.dropout(x) * self.gain, x, use_reentrant=False)


def need_gpus(choice: DeviceChoice, count: int) -> None:
    if choice.gpus < count:
        raise Untestable("needs a GPU" if count == 1 else "needs two GPUs")


def _model(width: int, has_norm: bool) -> nn.Module:
    """A model that is smooth, so that rounding stays small, and has weights enough for real transfers."""
    norm = nn.BatchNorm2d(8) if has_norm else nn.Identity()
    stem = nn.Conv2d(3, 8, 3, bias=False), norm, nn.Tanh(), nn.Flatten(), nn.Linear(8 * 6 * 6, width)
    blocks = [layer for _ in range(3) for layer in (nn.LayerNorm(width), nn.GELU(), nn.Linear(width, width))]
    return nn.Sequential(*stem, *blocks, nn.Tanh(), nn.Linear(width, 10))


def _train(
    devices: Sequence[torch.device],
    on_side_stream: bool = False,
    width: int = _WIDTH,
    has_norm: bool = True,
    **options: Any,
) -> str:
    """Train beside one device, and say how close the two are.

    Each step has a new batch in uneven shards, and new weights, so that a stale copy of either would show.
    """
    torch.manual_seed(0)
    home, rows, model = devices[0], 4 * len(devices) + 1, _model(width, has_norm)
    batches = [(torch.randn(rows, 3, 8, 8), torch.randint(10, (rows,))) for _ in range(_STEPS)]
    batches = [(x.to(home), target.to(home)) for x, target in batches]
    alone = copy.deepcopy(model).to(home)
    with without_tf32(), warnings.catch_warnings(record=True, action="always", category=FxdpWarning) as caught:
        net = parallelize(model, devices, criterion=nn.CrossEntropyLoss(), sync_batchnorm=True, **options)
        expected = [_step(alone, lambda x, target: F.cross_entropy(alone(x), target), *batch) for batch in batches]
        with _side_stream(home) if on_side_stream else nullcontext():
            actual = [_step(net, net, x, target, on_side_stream) for x, target in batches]
    said = "".join(f". fxdp warned: {item.message}" for item in caught or () if item.category is FxdpWarning)
    (part, where, error), made = _worst(actual, expected), report(net)
    if error > _TOLERANCE:
        raise Fault(f"the {made.form} form differs from one device by {error:.1e} in its {part}, at {where}{said}")
    if made.is_pipeline and made.form != "pipeline":
        raise Fault(f"the devices of a pipeline took turns: {made.reason}{said}")
    replays = f", with {made.graph_replays} CUDA graph replays" if made.graph_replays else ""
    if home.type == "cuda" and made.form == "graph" and options.get("cuda_graphs", True):
        launches = can_span(tuple(dict.fromkeys(devices))) if has_norm else len(devices)
        needed = 2 * launches * (_STEPS - 1)  # forward and backward
        if made.graph_replays < needed:
            raise Fault(f"CUDA graphs were replayed {made.graph_replays} times, not {needed} or more{said}")
    return f"{_STEPS} steps on {', '.join(made.devices)} are within {error:.0e} of one device{replays}"


def _worst(actual: list[StepResult], expected: list[StepResult]) -> tuple[str, str, float]:
    """The part and the tensor that differ most, and their error."""
    (_, part, where), error = max(errors(actual, expected, by_largest_entry).items(), key=lambda item: item[1])
    return part, where, error


def _side_stream(device: torch.device) -> Any:
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    return torch.cuda.stream(stream)


def _step(model: nn.Module, loss: Any, x: Tensor, target: Tensor, is_late: bool = False) -> StepResult:
    if is_late:
        x = _late(x)
    step = train_step(model, lambda: loss(x, target=target))
    torch.optim.SGD(model.parameters(), lr=0.02).step()
    return step


def _late(x: Tensor) -> Tensor:
    """A copy that holds NaN until its stream is through with other work, so that a missing wait shows."""
    late = torch.full_like(x, torch.nan)
    busy = torch.zeros(4096, 4096, device=x.device)
    for _ in range(8):
        busy = busy @ busy
    return late.copy_(x)
