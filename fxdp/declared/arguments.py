"""The arguments of a declared call, with the parts that differ from shard to shard taken out."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fxdp import tree
from fxdp.model import objects


@dataclass(frozen=True)
class Operand:
    """Stands for the input of the graph's node at this position: a tensor, a size, a number or a device."""

    position: int


class Held:
    """Stands for an existing object, such as a module. Each shard gets a shallow copy that has its own tensors.

    Attributes:
        operands: The position of each of its tensors among the node's inputs, by that tensor's path.
    """

    def __init__(self, value: Any, operands: dict[tree.Path, int]) -> None:
        self.operands = operands
        self._containers = {path[:length] for path in operands for length in range(len(path))}
        self._find: Callable[[], Any]
        try:
            self._find = weakref.ref(value)  # a program must not keep the user's model alive
        except TypeError:
            self._find = lambda: value

    def __reduce__(self) -> tuple:
        return Held, (self._find(), self.operands)

    def copy(self, operands: Sequence[Any], copies: "Copies") -> Any:
        def copy(value: Any, path: tree.Path) -> Any:
            if path in self.operands:
                return operands[self.operands[path]]
            if path not in self._containers and not isinstance(value, nn.Module):
                return value
            parts = {key: copy(part, (*path, key)) for key, part in (parts_of(value) or {}).items()}
            if isinstance(value, nn.Module):
                vars(made := objects.shell(value)).update(parts)
            else:
                made = tree.rebuild(value, parts)
            return copies.add(made)

        return copy(self._find(), ())


class Copies:
    """The containers that were made for one call. Whatever the target stores in them would be lost."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, dict]] = []

    def add(self, container: Any) -> Any:
        self._made.append((container, parts_of(container) or {}))
        return container

    def changed_key(self) -> str | None:
        """The name of an attribute or an item that has been set or deleted since."""
        for container, before in self._made:
            now = parts_of(container) or {}
            for key in now.keys() | before.keys():
                if now.get(key, objects.ABSENT) is not before.get(key, objects.ABSENT):
                    return str(key)
        return None


def parts_of(value: Any) -> dict[Any, Any] | None:
    """`tree.children`, and the attributes of a module."""
    return dict(vars(value)) if isinstance(value, nn.Module) else tree.children(value)


def tensors_within(value: Any) -> Iterator[tuple[tree.Path, Tensor]]:
    return ((path, leaf) for path, leaf in tree.leaves(value, children=parts_of) if isinstance(leaf, Tensor))


def fill(template: Any, operands: Sequence[Any], copies: Copies) -> Any:
    """``template`` with ``operands`` in the places of their stand-ins."""
    if isinstance(template, Operand):
        return operands[template.position]
    if isinstance(template, Held):
        return template.copy(operands, copies)
    if (parts := tree.children(template)) is None:
        return template
    return copies.add(tree.rebuild(template, {key: fill(part, operands, copies) for key, part in parts.items()}))
