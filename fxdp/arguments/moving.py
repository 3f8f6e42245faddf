"""Moving arguments that the user's code cannot use where they lie.

Code that works on one device gets the caller's own objects. An argument is replaced by a copy on the first device only
once the code has been seen to use it there without moving it. What the code then writes to a copy is written back.
"""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fxdp import _torch, tree
from fxdp.arguments.call import Call, Slot
from fxdp.devices.links import copy_into, send


def remote_tensors(call: Call, home: torch.device) -> Iterator[tuple[tree.Path, Tensor]]:
    """Each tensor that could be moved to ``home`` and lies elsewhere, with the path of its slot.

    The criterion's target is left out, since it is always moved.
    """
    for slot in call.slots:
        for _, leaf in tree.leaves(slot.value) if slot.path[0] != call.target_key else ():
            tensor = leaf.data if isinstance(leaf, PackedSequence) else leaf
            if isinstance(tensor, Tensor) and tensor.device != home and not call.stays(slot, tensor):
                yield slot.path, tensor


class MovedArguments:
    """Within ``with``, `call` has the criterion's target and the slots at ``paths`` on ``device``.

    On exit, the caller's tensors and containers get the changes that were made to their copies.

    Args:
        uses_blanks: Replace a batch by uninitialised memory, so that it can go straight to each replica.

    Attributes:
        blanks: For each blank, by ``id``, the tensor that it stands for. Whoever fills a blank removes its entry, and
            must write through ``.data``, so that this does not count as a change.
    """

    call: Call

    def __init__(
        self, call: Call, device: torch.device, paths: Collection[tree.Path], uses_blanks: bool = False
    ) -> None:
        self.call, self._device, self._uses_blanks = call, device, uses_blanks
        self._slots = {slot.path for slot in call.slots if slot.path in paths or slot.path[0] == call.target_key}
        self.blanks: dict[int, Tensor] = {}
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}  # the original and its copy, by the original's id
        self._containers: list[tuple[Any, Any, dict]] = []  # the original, its copy, and what the copy held at first

    def __enter__(self) -> Self:
        if self._slots:
            given, has_grad = self.call, torch.is_grad_enabled()
            # A tensor made in inference mode would have no version, which is what shows a write.
            with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
                self.call = given.map(self._move_slot)
            self._containers = [
                found for name, value in given.values.items() for found in _rebuilt(value, self.call.values[name])
            ]
        return self

    def _move_slot(self, slot: Slot) -> Any:
        def move(leaf: Any) -> Any:
            if isinstance(leaf, PackedSequence):
                return send(leaf, self._device)
            if not isinstance(leaf, Tensor) or leaf.device == self._device or self.call.stays(slot, leaf):
                return leaf
            if id(leaf) not in self._tensors:
                self._tensors[id(leaf)] = leaf, self._copy(leaf, is_batch=isinstance(slot.role, int))
            return self._tensors[id(leaf)][1]

        return tree.map_leaves(move, slot.value) if slot.path in self._slots else slot.value

    def _copy(self, tensor: Tensor, is_batch: bool) -> Tensor:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad
        if not (self._uses_blanks and is_batch and is_plain):
            return send(tensor, self._device)
        blank = torch.empty_like(tensor, device=self._device)
        self.blanks[id(blank)] = tensor
        return blank

    def __exit__(self, *error: Any) -> None:
        self._write_back()
        unfilled = [weakref.ref(copy) for _, copy in self._tensors.values() if id(copy) in self.blanks]
        del self.call, self._tensors, self._containers
        # A blank that is still alive was stored or returned by the model, past the graph.
        for blank in (reference() for reference in unfilled):
            if blank is not None:
                copy_into(blank.data, self.blanks[id(blank)])

    def _write_back(self) -> None:
        for original, copy in self._tensors.values():
            if _torch.versions([copy]) != [0]:
                copy_into(original if original.shape == copy.shape else original.resize_(copy.shape), copy)
        originals = {id(copy): original for original, copy, *_ in (*self._tensors.values(), *self._containers)}
        for original, copy, before in self._containers:
            _repeat_changes(original, before, _parts(copy), lambda part: originals.get(id(part), part))


def _parts(container: Any) -> dict:
    parts = tree.children(container)
    return dict(vars(container)) if parts is None else parts  # a plain object that holds no tensor any more


def _rebuilt(original: Any, copy: Any) -> Iterator[tuple[Any, Any, dict]]:
    """Each container that had to be copied to hold a moved tensor, with that copy and its contents."""
    if copy is not original and (parts := tree.children(original)) is not None:
        yield original, copy, (copied := _parts(copy))
        for key, part in parts.items():
            yield from _rebuilt(part, copied[key])


def _repeat_changes(container: Any, before: dict, after: dict, original_of: Callable[[Any], Any]) -> None:
    """Change ``container`` as its copy has changed from ``before`` to ``after``."""
    removed = before.keys() - after.keys()
    stored = {key: original_of(part) for key, part in after.items() if key not in before or before[key] is not part}
    if isinstance(container, list):
        if removed or stored:
            container[:] = map(original_of, after.values())
        return
    owner: Any = type(container) if isinstance(container, Mapping) else object
    for key in removed:
        (owner.__delattr__ if owner is object else owner.__delitem__)(container, key)
    for key, part in stored.items():
        (owner.__setattr__ if owner is object else owner.__setitem__)(container, key, part)
