"""Applying a criterion to an output that lies in shards: it is traced on stand-ins, and runs on the shards."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fxdp import tree
from fxdp.arguments.call import Call, Slot
from fxdp.arguments.stand_in import stand_in
from fxdp.capture.entry import ReplicaOutput
from fxdp.devices.links import send
from fxdp.forms.graph.executable import Request
from fxdp.forms.graph.planner import Planner
from fxdp.runtime.cuda_graphs.cache import CudaGraphCache
from fxdp.runtime.shards import Sharded, Split

_REPLICA_OUTPUT = ReplicaOutput()


def loss_on_shards(
    planner: Planner, join: Callable, call: Call, split: Split, cuda_graphs: CudaGraphCache | None = None
) -> Any:
    """The loss for the target of ``call``, without gathering the output; `NotImplemented` if that cannot be traced.

    ``join`` returns the output. It takes a function to call in place of gathering a per-sample tensor.
    """
    assert call.target_key is not None
    sharded: dict[int, Sharded] = {}
    stand_ins: list[Tensor] = []  # so that their ids stay their own

    def defer(parts: Sequence[Tensor], axis: int) -> Tensor:
        stand_ins.append(whole := stand_in(parts[0], axis, split.rows, split.devices[0]))
        moved = [send(part, device) for part, device in zip(parts, split.devices, strict=True)]
        sharded[id(whole)] = Sharded(moved, split, axis)
        return whole.requires_grad_(any(part.requires_grad for part in parts))

    output = join(defer)
    if not sharded:
        return NotImplemented
    slots = [
        Slot(path, leaf, sharded[id(leaf)].dim if id(leaf) in sharded else None)
        for path, leaf in tree.leaves(output, ("output",))
    ]
    slots += [slot for slot in call.slots if slot.path[0] == call.target_key]
    alone = Call({"output": output, call.target_key: call.target}, 1, slots, call.rows, call.target_key)
    loss, plan = planner.run(Request(_REPLICA_OUTPUT, alone, cuda_graphs, sharded=sharded, split=split))
    return NotImplemented if plan.failure else loss
