"""One call of a program, and the launch of each of its stages.

A `Step` says how stages get their weights and seeds, and whether they are replayed. A `Launch` is the same for all.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fxdp.devices.naming import Autocast, as_current
from fxdp.devices.randomness import draw_seeds, seeded
from fxdp.runtime.copies.broadcast import broadcast
from fxdp.runtime.copies.record import report_to
from fxdp.runtime.launch.chunk import Use
from fxdp.runtime.shards import Shards, Split
from fxdp.runtime.weights.store import SeenBackwards, WeightStore

# The code of one part of a launch. It takes the weights by replica, the owned buffers and the inputs.
Body = Callable[[Mapping[int, Shards], Shards, Sequence[Any]], Shards]


@dataclass(frozen=True, eq=False)
class Stage:
    """What the runtime needs to know of a stage, or of a region, which is launched as one stage too.

    Attributes:
        index: Its position among the program's stages, or among its regions.
        weights: Positions in the program's state of the tensors that every replica reads.
        owned: Positions of the buffers that only the first replica gets, and updates.
        carried: For each input of a stage, whether the same replica made it in an earlier stage.
        draws: Whether it draws random numbers.
        compiled: Whether it has chunks that Inductor compiles.
        casts: For each weight of which it reads only autocast's copy, the type of that copy.
        is_region: It has exchanges within it, so its replicas run as one part and not as a part each.
        local: Positions of the weights that only a region's work on the first device reads.
        is_pipeline: It is a region whose weights are all local, and lie on several devices.
    """

    index: int
    weights: tuple[int, ...]
    owned: tuple[int, ...]
    carried: tuple[bool, ...]
    draws: bool
    compiled: bool
    casts: tuple[torch.dtype | None, ...]
    is_region: bool = False
    local: tuple[int, ...] = ()
    is_pipeline: bool = False

    def state_of(self, size: int, weights: Shards, owned: Shards) -> list[Any]:
        """A program's state that has only a region's local weights and buffers. ``weights`` are the first replica's."""
        state = list[Any]([None] * size)
        local = [weights[len(self.weights) + number] for number in range(len(self.local))]
        for position, tensor in zip((*self.local, *self.owned), (*local, *owned), strict=True):
            state[position] = tensor
        return state


class Backend(Protocol):
    """Stands in for the code of some ``replicas`` in one launch."""

    replicas: list[int]

    def run(self, launch: "Launch", index: int, body: Body, inputs: Sequence[Any]) -> Shards | None:
        """The results of one part, or ``None`` if its code must run after all."""

    def join(self, launch: "Launch", results: Sequence[Shards]) -> Sequence[Shards]:
        """Wait for the parts, and give their results an autograd history."""


class Step:
    """One call of a program, in which each stage's code runs under ordinary autograd.

    Args:
        store: Where the replicas' weights stay between calls; ``None`` for fresh copies.
        repeats: The call's shapes have been seen before, so compiling for them may pay.

    Attributes:
        batch_split: How the batch is cut. In a pipeline that is not ``split``, which then only lists the devices.
    """

    has_static_results = False  # whether a later call overwrites the results that one stage hands to the next

    def __init__(self, split: Split, store: WeightStore | None, repeats: bool = False) -> None:
        self.split, self.batch_split = split, split
        use = Use.ALWAYS if repeats else Use.IF_COMPILED
        self.seen = store.backwards if store else SeenBackwards()
        self.compilation = use if split.conditions.allows_compilation and not self.seen.has_rebinding else Use.NEVER
        self._store = store if split.conditions.allows_stored_weights else None
        self._sent: dict[tuple[int, ...], dict[int, Sequence[Tensor]]] = {}

    def backend(self, stage: Stage, weights: Shards) -> Backend | None:
        return None

    def seeds(self, stage: Stage) -> Sequence[int | None]:
        devices = self.split.devices
        return draw_seeds(devices[0], len(devices)) if stage.draws else [None] * len(devices)

    def drawing(self, device: torch.device, seed: int | None) -> AbstractContextManager:
        """The context in which a replica's code draws random numbers on ``device``."""
        return seeded(device, seed)

    def send_weights(self, stage: Stage, weights: Shards, replicas: Sequence[int]) -> dict[int, Shards]:
        """The stage's ``weights`` for each of ``replicas``. A weight that two stages read travels only once."""
        others = {index: self.split.devices[index] for index in replicas if index}
        sent = self._sent.setdefault(tuple(others), {})
        new = {place: weight for place, weight in zip(stage.weights, weights, strict=False) if place not in sent}
        sent.update(zip(new, zip(*broadcast(list(new.values()), others, self._store), strict=True), strict=False))
        return {0: weights} | {index: [sent[place][n] for place in stage.weights] for n, index in enumerate(others)}

    def hand_over(self, shards: Shards, **options: Any) -> tuple[Shards, Any]:
        """For a result that the program uses further: the shards that it goes on with, and the user's tensor."""
        whole = self.split.gather(shards, **options, returns=True)
        return self.split.scatter(whole, options["dim"], options.get("outer", 1)), whole

    def finish(self) -> None:
        """End the call, once the whole program has run."""


class Launch:
    """One run of a stage. It has a part for each replica, or one part for all of them if the stage is a region.

    Attributes:
        weights: The user's own tensors: those that all replicas read, and then the local ones.
    """

    def __init__(self, stage: Stage, step: Step, state: Sequence[Tensor]) -> None:
        self.stage, self.split, self._step = stage, step.split, step
        self.compilation = step.compilation
        report_to(step.seen)
        self.weights = [state[position] for position in (*stage.weights, *stage.local)]
        self._owned = [state[position] for position in stage.owned]
        self.autocast, self.seeds = Autocast.current(self.split.devices[0]), step.seeds(stage)
        self.backend = step.backend(stage, self.weights)
        served = self.backend.replicas if self.backend else ()
        self._copies = self._send([index for index in range(len(self.split.devices)) if index not in served])

    def _send(self, replicas: Sequence[int]) -> dict[int, Shards]:
        return self._step.send_weights(self.stage, self.weights, replicas) if replicas else {}

    def replicas_of(self, index: int) -> Sequence[int]:
        """The replicas in the part that begins with the replica ``index``."""
        return range(len(self.split.devices)) if self.stage.is_region else (index,)

    def buffers(self, index: int) -> list[Tensor]:
        """The owned buffers for one part. Any part but the first gets none."""
        return [] if index else self._owned

    def run(self, index: int, body: Body, inputs: Sequence[Any]) -> Shards:
        """The results of one replica, from the back end if that can give them."""
        if self.backend and (results := self.backend.run(self, index, body, inputs)) is not None:
            return results
        if self._step.has_static_results:  # the code may save its inputs for backward
            inputs = [x.clone() if is_carried else x for x, is_carried in zip(inputs, self.stage.carried, strict=True)]
        weights, device = self._copies if index in self._copies else self._send([index]), self.split.devices[index]
        with self.autocast.on(device) if device.type != self.autocast.home else nullcontext():
            return self.call(index, body, weights, self.buffers(index), inputs)

    def call(self, index: int, body: Body, weights: Mapping[int, Shards], owned: Shards, inputs: Sequence) -> Shards:
        """Run the code of one part on its device, with this launch's random numbers."""
        with ExitStack() as stack:
            stack.enter_context(as_current(self.split.devices[index]))
            for replica in self.replicas_of(index) if self.stage.draws else ():
                stack.enter_context(self._step.drawing(self.split.devices[replica], self.seeds[replica]))
            return body(weights, owned, inputs)

    def join(self, *results: Shards) -> list[Shards]:
        """Wait for the parts and regroup their results: for each value, its shards."""
        backend, self.backend, self._copies = self.backend, None, {}  # the back end may keep this launch for backward
        return list(zip(*(backend.join(self, results) if backend else results), strict=True))
