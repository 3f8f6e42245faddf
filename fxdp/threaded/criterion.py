"""Applying a criterion to an output that lies in shards: it is traced on stand-ins, and runs on the shards."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxdp import tree
from fxdp.arguments.call import Call, Slot
from fxdp.capture.entry import ReplicaOutput
from fxdp.devices.links import send
from fxdp.graph_form.executable import Request
from fxdp.graph_form.planner import Planner
from fxdp.runtime.cuda_graphs.cache import CudaGraphCache
from fxdp.runtime.shards import Sharded, Split

_REPLICA_OUTPUT = ReplicaOutput()


class StandIns:
    """Tensors of the whole batch's shape that take no memory."""

    def __init__(self, split: Split) -> None:
        self._split, self._sharded = split, dict[int, Sharded]()
        self._made: list[Tensor] = []  # so that their ids stay their own

    def add(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        split, first = self._split, parts[0]
        shape = (*first.shape[:axis], split.rows, *first.shape[axis + 1 :])
        tensor = torch.empty((), dtype=first.dtype, device=split.devices[0]).expand(shape)
        self._made.append(tensor.requires_grad_(any(part.requires_grad for part in parts)))
        moved = [send(part, device) for part, device in zip(parts, split.devices, strict=True)]
        self._sharded[id(tensor)] = Sharded(moved, split, axis)
        return tensor

    def apply_criterion(self, planner: Planner, output: Any, call: Call, graphs: CudaGraphCache | None = None) -> Any:
        """The loss for an ``output`` made of stand-ins and the target of ``call``, or `NotImplemented`."""
        assert call.target_key is not None
        if not self._sharded:
            return NotImplemented
        slots = [
            Slot(path, leaf, self._sharded[id(leaf)].dim if id(leaf) in self._sharded else None)
            for path, leaf in tree.leaves(output, ("output",))
        ]
        slots += [slot for slot in call.slots if slot.path[0] == call.target_key]
        alone = Call({"output": output, call.target_key: call.target}, 1, slots, call.rows, call.target_key)
        loss, plan = planner.run(Request(_REPLICA_OUTPUT, alone, graphs, sharded=self._sharded, split=self._split))
        return NotImplemented if plan.failure else loss
