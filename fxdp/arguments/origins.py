"""Finding out, while plain Python runs, which arguments it needs on the first device and does not move itself."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxdp import tree
from fxdp.devices.links import send

Paths = frozenset[tree.Path]

_NONE: Paths = frozenset()
_SHARE_MEMORY = (Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.data.__get__)  # type: ignore[attr-defined]


class Origins:
    """Follows one call's arguments that lie off the first device through the operations that keep them there.

    A tensor comes from an argument if it was computed from it, or was made on the device that was read from it.
    """

    def __init__(self, arguments: Iterable[tuple[tree.Path, Tensor]], home: torch.device) -> None:
        self._arguments, self._home = list(arguments), home
        self._tensors = WeakIdKeyDictionary()
        self._devices: dict[int, tuple[torch.device, Paths]] = {}  # a device takes no weak reference
        self._needed = self._exposed = _NONE
        for path, tensor in self._arguments:
            self._tensors[tensor] = self._of([tensor]) | {path}

    def _of(self, values: Iterable[Any]) -> Paths:
        return _NONE.union(*map(self._of_one, _flat(values)))

    def _of_one(self, value: Any) -> Paths:
        if isinstance(value, Tensor):
            return self._tensors.get(value, _NONE)
        return self._devices.get(id(value), (None, _NONE))[1]

    def follow(self, function: Any, operands: Iterable[Any], result: Any) -> None:
        """Note that ``function`` has made ``result`` from ``operands``."""
        if function in _SHARE_MEMORY:
            self._exposed |= self._of(operands)
        if isinstance(result, torch.device) and (paths := self._of(operands)):
            self._devices[id(result)] = result, paths
        remote = [part for part in _flat([result]) if isinstance(part, Tensor) and part.device != self._home]
        if remote and (paths := self._of(operands)):
            self._tensors.update((tensor, paths) for tensor in remote)

    def note_needed(self, operands: Iterable[Any]) -> None:
        """Note that fxdp has had to bring ``operands`` to the first device."""
        self._needed |= self._of(operands)

    def worth_moving(self) -> Paths:
        """The arguments that were needed on the first device, and of which a copy would have served as well."""
        with_gradient = {path for path, tensor in self._arguments if tensor.requires_grad}
        return self._needed - self._exposed - with_gradient

    def bring_home(self, result: Any) -> Any:
        """``result``, with each tensor on the device that it would have if the needed arguments had been moved."""
        given = {id(tensor) for _, tensor in self._arguments}

        def bring(leaf: Any) -> Any:
            is_derived = isinstance(leaf, Tensor) and id(leaf) not in given and self._of_one(leaf) & self._needed
            return send(leaf, self._home) if is_derived else leaf

        return tree.map_leaves(bring, result) if self._needed else result


def _flat(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _flat(value)
        else:
            yield value
