"""Undoing a program that has failed half way, so that its call can be made again as plain Python.

A `Snapshot` undoes only the writes to the tensors that it was given, and only if it `is_complete`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxdp.devices.randomness import generator_of


class Snapshot:
    """The tensors that a program writes, and the generators that it draws from, as they were before it ran."""

    def __init__(self, tensors: Sequence[Tensor], draws_on: torch.device | None) -> None:
        self._tensors = [(tensor, tensor.data, tensor.detach().clone()) for tensor in tensors]
        generators = {torch.default_generator, generator_of(draws_on)} if draws_on else ()
        self._states = [(generator, generator.get_state()) for generator in generators]

    @property
    def is_complete(self) -> bool:
        """Whether `restore` undoes everything. It cannot undo what a write does to a tensor's autograd history."""
        return all(tensor.grad_fn is None for tensor, _, _ in self._tensors)

    def restore(self) -> None:
        for tensor, memory, values in self._tensors:
            tensor.data = memory.copy_(values)
        for generator, state in self._states:
            generator.set_state(state)
