"""A stage: the work that every replica does between two meetings on the first device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fxdp.devices.naming import Autocast, as_current
from fxdp.devices.randomness import draw_seeds, seeded
from fxdp.runtime.blame import as_replica
from fxdp.runtime.broadcast import broadcast
from fxdp.runtime.data_edits import follow_edits, follow_results, is_in_opened_model
from fxdp.runtime.lease import Lease
from fxdp.runtime.modes import ProgramPart
from fxdp.runtime.shards import Shards, Split
from fxdp.runtime.weight_store import WeightStore


@dataclass(frozen=True, eq=False)
class Stage:
    """What the runtime needs to know of a stage.

    Each replica's body takes the list of weights, the owned buffers, its number of rows and its inputs, in that order.

    Attributes:
        index: Its position in the program.
        weights: Positions in the program's state of the tensors that every replica reads.
        owned: Positions of the buffers that only the first replica gets, and updates.
        carried: For each input, whether the same replica made it in an earlier stage.
        draws: Whether it draws random numbers.
        compiled: Whether Inductor compiles it. All replicas then share one body, which updates the owned buffers.
        casts: For each weight of which it reads only autocast's copy, the type of that copy.
    """

    index: int
    weights: tuple[int, ...]
    owned: tuple[int, ...]
    carried: tuple[bool, ...]
    draws: bool
    compiled: bool
    casts: tuple[torch.dtype | None, ...]


class Launch:
    """One run of a stage, as ordinary operators under ordinary autograd."""

    def __init__(self, stage: Stage, step: "Step", state: Sequence[Tensor]) -> None:
        split = step.split
        self.stage, self.split, self.repeats, self.lease = stage, split, step.repeats, step.lease
        self.weights = [state[position] for position in stage.weights]
        self.owned = [state[position] for position in stage.owned]
        self.autocast = Autocast.current(split.devices[0])
        count = len(split.devices)
        self.seeds: Sequence[int | None] = draw_seeds(split.devices[0], count) if stage.draws else [None] * count
        self._copies: dict[int, list[Tensor]] = {}

    def send_weights(self, replicas: Sequence[int]) -> None:
        self._copies |= self.copy_weights(self.weights, replicas, self.lease)

    def use_weights(self, copies: dict[int, Any]) -> None:
        """Take the weights of replicas that have them already, by replica."""
        self._copies |= copies

    def copy_weights(
        self, weights: list[Tensor], replicas: Sequence[int], lease: Lease | None = None
    ) -> dict[int, list[Tensor]]:
        """``weights`` for each of ``replicas``; the first works on the originals."""
        others = [index for index in replicas if index]
        copies = broadcast(weights, {index: self.split.devices[index] for index in others}, lease)
        for weight, *own in zip(weights, *copies, strict=True) if copies and is_in_opened_model() else ():
            follow_edits(weight, own, is_stored=True)
        return {0: weights} | dict(zip(others, copies, strict=True))

    def run(self, index: int, body: Callable, inputs: Sequence[Any]) -> Shards:
        device = self.split.devices[index]
        with self.autocast.on(device) if device.type != self.autocast.home else nullcontext():
            return self.call(index, body, self._copies.pop(index), self.buffers(index), inputs)

    def buffers(self, index: int) -> list[Tensor]:
        """The owned buffers for one replica. Any but the first gets none, or copies that go to waste."""
        if index and self.stage.compiled:
            return [self.split.send(buffer, self.split.devices[index], copy=True) for buffer in self.owned]
        return [] if index else self.owned

    def call(self, index: int, body: Callable, weights: Shards, owned: Shards, inputs: Sequence[Any]) -> Shards:
        with as_current(self.split.devices[index]), seeded(self.split.devices[index], self.seeds[index]):
            return body(*self.arguments(index, weights, owned, inputs))

    def arguments(self, index: int, weights: Shards, owned: Shards, inputs: Sequence[Any]) -> tuple:
        buffers: Sequence[Tensor | None] = owned or (None,) * len(self.owned)
        return weights, *buffers, self.split.sizes[index], *inputs

    def join(self, *results: Shards) -> list[Shards]:
        """Wait for the replicas and regroup their results: for each value, its shards."""
        follow_results(chain.from_iterable(results))
        if self.lease:
            self.lease.guard(chain.from_iterable(results), self.split.devices)
        return list(zip(*results, strict=True))


class Step:
    """One call of a program. ``repeats`` says that its shapes have been seen before."""

    def __init__(self, split: Split, store: WeightStore | None, repeats: bool = False) -> None:
        self.split, self.lease, self.repeats = split, Lease(store) if store else None, repeats
        self._sent: dict[int, Sequence[Tensor]] = {}  # so that a weight of two stages, and its gradient, travel once

    def launch(self, stage: Stage, state: Sequence[Tensor]) -> Launch:
        launch = Launch(stage, self, state)
        if new := [position for position in stage.weights if position not in self._sent]:
            copies = launch.copy_weights(
                [state[position] for position in new], range(len(self.split.devices)), self.lease
            )
            self._sent.update(zip(new, zip(*copies.values(), strict=True), strict=True))
        replicas = range(len(self.split.devices))
        launch.use_weights({index: [self._sent[position][index] for position in stage.weights] for index in replicas})
        return launch

    def finish(self) -> None:
        """End the call, once the whole program has run."""


class Broadcast(ProgramPart):
    """Starts a stage by sending its weights to the replicas."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, step: Step, state: Sequence[Tensor]) -> Launch:
        return step.launch(self.stage, state)

    def extra_repr(self) -> str:
        return f"{len(self.stage.weights)} tensors"


class Replica(ProgramPart):
    """A stage's operators, pinned to one device."""

    def __init__(self, index: int, device: torch.device, body: torch.fx.GraphModule, compiled: Callable | None) -> None:
        super().__init__()
        self.index, self.device, self.body, self._compiled = index, device, body, compiled

    def forward(self, launch: Launch, *inputs: Any) -> Shards:
        with as_replica((self.index, self.device), self.body):
            return launch.run(self.index, (launch.repeats and self._compiled) or self.body.forward, inputs)

    def extra_repr(self) -> str:
        return str(self.device)
