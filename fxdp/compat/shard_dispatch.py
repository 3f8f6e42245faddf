"""Choosing the form of a call whose arguments are in shards already, and whose outputs stay so."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import tree
from fxdp.arguments.call import Call, Slot
from fxdp.compat.shard_graph import GraphDoesNotFit, ShardForm
from fxdp.devices.naming import as_current, require_on
from fxdp.forms.graph.executable import Request
from fxdp.forms.graph.planner import Planner
from fxdp.forms.replica.form import ReplicaForm
from fxdp.forms.replica.launch import scripted_weights
from fxdp.model import objects
from fxdp.options import Options
from fxdp.reporting import Report
from fxdp.reporting.outcome import Warnings
from fxdp.resources import Resources
from fxdp.runtime.shards import Sharded, Split, has_axis


class ShardDispatcher:
    """Does what ``parallel_apply`` does with the replicas of a model. Both forms mean the same here.

    Attributes:
        has_scripts: Whether the model has TorchScript modules with weights, which neither form can serve.
    """

    def __init__(self, model: nn.Module, devices: tuple[torch.device, ...], dim: int) -> None:
        require_on(devices[0], model)
        self.has_scripts = bool(scripted_weights(model))
        self._model, self._options, self._warnings = model, Options.plain(devices, dim), Warnings()
        self._resources = Resources(model, devices, None, like_stock=True)
        self._planner = Planner(self._options, ShardForm)
        self._replica_form = ReplicaForm(self._resources.replicas, self._options, self._warnings, "")
        self._resources.outcome = self._replica_form.outcome("no batch has been split yet", len(devices), False)

    def report(self) -> Report:
        assert self._resources.outcome is not None
        return self._resources.report(self._resources.outcome, self._planner.traces)

    def apply(self, inputs: Sequence[Any], kwargs: Sequence[dict[str, Any]]) -> list[Any]:
        shards = [_read(args, named) for args, named in zip(inputs, kwargs, strict=True)]
        sizes = tuple(_rows(shard, self._options.dim) for shard in shards)
        split = Split(self._options.devices[: len(shards)], sizes)
        with self._resources.lock, as_current(split.devices[0]):
            request = None
            try:
                request = self._request(shards, split)
                outputs, plan = self._planner.run(request)
                reason = plan.failure
                if plan.blames_torch:
                    self._warnings.once("torch", f"fxdp uses the slower replica form: {reason}. {plan.fix}.")
            except GraphDoesNotFit as error:
                reason = str(error)
            if request and reason is None:
                self._resources.outcome = request.outcome or self._resources.outcome
                return outputs
            self._resources.outcome = self._replica_form.outcome(str(reason), len(shards), False)
            try:
                return self._run_replicas(shards, split)
            except Exception:
                if request:
                    self._planner.forget(request)  # the fault may lie in this batch alone
                raise

    def _request(self, shards: Sequence[Call], split: Split) -> Request:
        """The first shard's call, in which each tensor stands for all replicas' tensors."""
        if len({tuple(slot.path for slot in shard.slots) for shard in shards}) > 1 or not all(split.sizes):
            raise GraphDoesNotFit("the replicas' arguments are empty, or differ in structure")
        slots, sharded = [], dict[int, Sharded]()
        for alike in zip(*(shard.slots for shard in shards), strict=True):
            path, value, _ = alike[0]
            values = [slot.value for slot in alike]
            if isinstance(value, Tensor) and id(value) not in sharded:
                slots.append(Slot(path, value, _batch_axis(values, split, self._options.dim, path)))
                sharded[id(value)] = Sharded(values, split, 0)
            elif _is_common(values, sharded):
                slots.append(alike[0])
            else:
                raise GraphDoesNotFit(f"{tree.describe(path)} is not the same for all replicas")
        call = replace(shards[0], slots=slots, rows=split.sizes[0])
        return Request(self._model, call, self._resources.graphs, self._resources.weights, sharded=sharded, split=split)

    def _run_replicas(self, shards: Sequence[Call], split: Split) -> list[Any]:
        require_on(split.devices[0], self._model)
        self._replica_form.copies.update()
        # Objects that the replicas share are theirs to change, as under stock, so the launch is not told of any.
        with closing(self._replica_form.launch(split, _read((), {}), shards)) as launch:
            return list(launch.join(*(launch.start(index, shard) for index, shard in enumerate(shards))))


def _read(args: Any, kwargs: dict[str, Any]) -> Call:
    args = args if isinstance(args, (list, tuple)) else (args,)
    values = {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
    slots = [Slot(path, leaf, None) for name, value in values.items() for path, leaf in tree.leaves(value, (name,))]
    return Call(values, len(args), slots, 0, None)


def _rows(shard: Call, dim: int) -> int:
    tensors = (slot.value for slot in shard.slots if isinstance(slot.value, Tensor))
    return next((tensor.shape[dim] for tensor in tensors if has_axis(tensor, dim)), 1)


def _is_common(values: Sequence[Any], sharded: dict[int, Sharded]) -> bool:
    first = values[0]
    if isinstance(first, Tensor):  # passed twice
        return all(value is part for value, part in zip(values, sharded[id(first)].parts, strict=True))
    is_atom = isinstance(first, objects.ATOMS)
    return all(value is first or (is_atom and type(value) is type(first) and value == first) for value in values)


def _batch_axis(parts: Sequence[Any], split: Split, dim: int, path: tree.Path) -> int | None:
    """The axis on which ``parts`` hold the shards' rows; ``None`` for tensors of one shape without a batch."""
    first = parts[0]
    axis = dim % first.dim() if has_axis(first, dim) else None
    kinds = [(Tensor, device, first.dtype, first.requires_grad, torch.strided) for device in split.devices]
    if all(isinstance(part, Tensor) for part in parts) and kinds == [
        (type(part), part.device, part.dtype, part.requires_grad, part.layout) for part in parts
    ]:
        shapes = [part.shape for part in parts]
        if axis is not None and shapes == [(*first.shape[:axis], n, *first.shape[axis + 1 :]) for n in split.sizes]:
            return axis
        if len(set(shapes)) == 1:
            return None
    raise GraphDoesNotFit(f"{tree.describe(path)} is not a plain tensor of the same kind on each replica's device")
