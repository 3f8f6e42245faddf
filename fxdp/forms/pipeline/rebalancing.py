"""Placing a model's layers again, once a trace of ``example_inputs`` has shown their work and the order of their use.

The first placement is a guess, which a trace needs in order to run. Weights never move after `fxdp.parallelize` has
returned, because the script may then rely on where they lie.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxdp.costs import cost_model
from fxdp.forms.pipeline import placement
from fxdp.forms.pipeline.placement import TRAINING_COPIES, Layer, Placement, bytes_needed
from fxdp.forms.pipeline.places import lies_as_placed, moving_optimizer_state, update_places
from fxdp.model.location import tensors_of
from fxdp.passes.analysis.placement import Where
from fxdp.passes.program import Program

_LEAST_GAIN = 1.05  # how many times as fast a step must become, since a move costs a second trace
_USABLE_ROOM = 0.5  # of a device that gains weights; the rest is for the activations, which the guess has left room for

_GUESSED = weakref.WeakKeyDictionary[nn.Module, dict[torch.device, float]]()  # with each device's share


class Use(NamedTuple):
    """A weight is read, and so many multiply-adds follow on its device."""

    tensor: Tensor
    work: int


def note_guess(model: nn.Module, devices: Sequence[torch.device], shares: Sequence[float]) -> None:
    for part in model.modules():  # it may have been a pipeline of its own before
        _GUESSED.pop(part, None)
    _GUESSED[model] = dict(zip(devices, shares, strict=True))


def is_guessed(model: nn.Module) -> bool:
    """Whether ``model`` holds layers that fxdp has placed, and has not seen in a trace."""
    return bool(_GUESSED) and any(module in _GUESSED for module in model.modules())


def uses_in(program: Program, args: Sequence[Any]) -> list[Use]:
    """The uses of the weights in order. Work without a weight, such as attention, goes to the latest matrix."""
    given = zip(program.examples, args, strict=True)
    origins: dict[fx.Node, list[Tensor]] = {node: [own] for node, own in given if isinstance(own, nn.Parameter)}
    uses, latest = list[Use](), None
    for node in program.graph.nodes:
        tensors = {id(own): own for source in node.all_input_nodes for own in origins.get(source, ())}.values()
        if tensors and node.op != "output" and program.analysis.where(node) is Where.SHARED:
            origins[node] = list(tensors)  # a cast or a transpose, which may come long before the use
            continue
        for tensor in tensors:
            latest = len(uses) if tensor.dim() > 1 else latest
            uses.append(Use(tensor, 0))
        if latest is not None and node in program.analysis.traces:
            uses[latest] = Use(uses[latest].tensor, uses[latest].work + program.analysis.traces[node].multiply_adds)
    return uses


def rebalance(model: nn.Module, uses: Sequence[Use]) -> None:
    """Settle the places of each guessed model within ``model`` that ``uses`` cover."""
    used = {id(use.tensor) for use in uses}
    for own in [module for module in model.modules() if module in _GUESSED]:
        shares, tensors = _GUESSED.pop(own), list(nn.Module.parameters(own))
        if 2 * bytes_needed([tensor for tensor in tensors if id(tensor) in used]) <= bytes_needed(tensors):
            continue  # the trace is that of a small part
        held = set(map(id, tensors))
        if lies_as_placed(model) and (plan := _plan(own, [use for use in uses if id(use.tensor) in held], shares)):
            with moving_optimizer_state(own):
                placement.place(plan)
            update_places(model, own)


def _plan(model: nn.Module, uses: Sequence[Use], shares: Mapping[torch.device, float]) -> Placement:
    """A placement that is clearly faster than the present one. It is empty if there is none."""
    work, tensors = Counter[int](), list(tensors_of(model))
    for use in uses:
        work[id(use.tensor)] += use.work
    if not work.total() or any(tensor.device not in shares for tensor in tensors):
        return []
    layers = _in_order_of_use(placement.layers_of(model, work, list(shares.values())), uses, tensors[0])
    sizes = [bytes_needed(layer.tensors, TRAINING_COPIES[0]) for layer in layers]
    needs = {device: bytes_needed([t for t in tensors if t.device == device], TRAINING_COPIES[0]) for device in shares}
    room = [max(need, _USABLE_ROOM * placement.room_on(device, model)) for device, need in needs.items()]
    plan = placement.cut_into_runs(layers, work, sizes, list(shares), list(shares.values()), room) or []
    if {device for _, device in plan} != set(shares) or plan[0][1] != next(iter(shares)):
        return []
    planned = {id(tensor): device for layer, device in plan for tensor in layer.tensors}
    present = {id(tensor): tensor.device for tensor in tensors}
    return plan if _step_time(uses, present, shares) >= _LEAST_GAIN * _step_time(uses, planned, shares) else []


def _in_order_of_use(layers: Sequence[Layer], uses: Sequence[Use], first_weight: Tensor) -> list[Layer]:
    """A layer that is not used follows the one that was registered before it.

    The layer of ``first_weight`` stays in front, since scripts take its device for that of the model and its results.
    """
    times = {id(use.tensor): time for time, use in reversed(list(enumerate(uses)))}
    found, time = dict[Layer, int](), 0
    for layer in layers:
        time = min((times[id(own)] for own in layer.tensors if id(own) in times), default=time)
        found[layer] = -1 if any(own is first_weight for own in layer.tensors) else time
    return sorted(layers, key=found.__getitem__)


def _step_time(uses: Sequence[Use], places: Mapping[int, torch.device], shares: Mapping[torch.device, float]) -> float:
    """The busiest device sets the pace, and each further run of layers on one device adds a shard's time."""
    loads = Counter[torch.device]()
    for use in uses:
        loads[places[id(use.tensor)]] += use.work
    runs = sum(1 for _ in itertools.groupby(places[id(use.tensor)] for use in uses if use.work))
    shards = cost_model(next(iter(shares))).shards_per_device * len(shares)
    return max(load / shares[device] for device, load in loads.items()) * (shards + runs - 1)
