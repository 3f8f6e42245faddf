"""Handing a call's arguments to code that runs as plain Python."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from fxdp import tree
from fxdp.arguments.call import Call
from fxdp.arguments.moving import MovedArguments, remote_tensors
from fxdp.arguments.origins import Origins, Paths
from fxdp.forms.graph import recomputation
from fxdp.forms.islands.one_device import OneDevice
from fxdp.runtime.blame import add_note

_ABOUT_DEVICES = re.compile("device|cuda|cpu", re.IGNORECASE)


class PlainCalls:
    """Runs the plain Python of one method on the caller's own objects, wherever they lie.

    If the code uses one of them beside a tensor on the first device, that operand is brought over. In later calls such
    an argument is moved beforehand, so that the work which leads up to that use is not left on the CPU.

    Args:
        moves_all: Move every argument beforehand, since the code is known to need them there.
    """

    def __init__(self, home: torch.device, moves_all: bool) -> None:
        self._home, self._moves_all = home, moves_all
        self._needed: Paths = frozenset()

    def run(self, function: Callable[[Call], Any], call: Call, mode: OneDevice | None) -> Any:
        """Return ``function(call)``, which runs within ``mode``. Without a mode, all arguments are moved."""
        remote = list(remote_tensors(call, self._home))
        paths = self._paths_to_move(remote, moves_all=self._moves_all or mode is None) if remote else frozenset()
        left = [(path, tensor) for path, tensor in remote if path not in paths]
        origins = Origins(left, self._home) if left else None
        if mode is not None:
            mode.origins = origins
        with MovedArguments(call, self._home, paths) as moved, mode or nullcontext():
            try:
                result = function(moved.call)
            except Exception as error:
                if left and _ABOUT_DEVICES.search(str(error)):
                    add_note(error, self._advice(*left[0]))
                raise
        if origins is None:
            return result
        self._needed |= origins.worth_moving()
        return origins.bring_home(result)

    def _advice(self, path: tree.Path, tensor: torch.Tensor) -> str:
        return (
            f"The argument {tree.describe(path)} is on {tensor.device}. fxdp moves it where a torch function needs "
            "that, but not for another thread or for a compiled kernel. "
            f"Move it with .to({str(self._home)!r}), as you would for one device."
        )

    def _paths_to_move(self, remote: list[tuple[tree.Path, torch.Tensor]], moves_all: bool) -> Paths:
        if moves_all:
            return frozenset(path for path, _ in remote)
        if (paths := recomputation.recall(id(self))) is recomputation.UNRECORDED:
            # The code may read the gradient of such a tensor, which a copy would not have.
            paths = self._needed - {path for path, tensor in remote if tensor.requires_grad}
        recomputation.record(id(self), paths)
        return paths
