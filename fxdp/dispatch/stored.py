"""Finding the tensors that a call has stored for the script, as a hook does with a layer's output.

The script of a model that fxdp has placed expects them on the first device, like the results.
"""

import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch, tree
from fxdp.generation.arguments import is_cache
from fxdp.model import objects
from fxdp.model.function import names_in
from fxdp.model.objects import Entry
from fxdp.tree import is_a

# What their code stores is for their own use.
_LIBRARIES = frozenset(["torch", "transformers", "accelerate", "peft", "bitsandbytes", "fxdp"])
_DEEPEST = 7  # as from a hook through its cell, an object, its attributes, a dict, a list and a tuple
_NEWEST_ITEMS = 1000  # of a list that the script lets grow


class StoredTensors:
    """Notes what ``model`` and its hooks hold on ``devices``, so that `new_entries` can tell what is added later.

    Attributes:
        has_hooks: Whether the script has hooks on the model, which may store more during backward.
    """

    def __init__(self, model: nn.Module, devices: Sequence[torch.device]) -> None:
        modules, self._devices = _torch.parts_of_module(model), set(devices)
        hooks = [(owner, hook) for owner, hook in _torch.hooks_on(modules) if not _is_from_a_library(hook)]
        kinds = {kind for kind in set(map(type, modules)) if _is_users(kind)}
        # A large model has thousands of modules, and the user's code is near few of them.
        near = [own for module in modules if type(module) in kinds for own in (module, *module.children())]
        near += modules if any(owner is None for owner, _ in hooks) else [own for own, _ in hooks if own is not None]
        self._near, self._all = list({id(own): own for own in near}.values()), set(map(id, modules))
        self._code = [*(hook for _, hook in hooks), *(getattr(kind, "forward", None) for kind in kinds)]
        self.has_hooks = bool(hooks)
        self._known = {id(tensor): tensor for entry in self._entries() for tensor in self._tensors_in(entry.value)}

    def new_entries(self) -> list[tuple[Entry, list[Tensor]]]:
        """Each entry that has new tensors on those devices, with these tensors."""
        found = ((own, [t for t in self._tensors_in(own.value) if id(t) not in self._known]) for own in self._entries())
        return [(entry, tensors) for entry, tensors in found if tensors]

    def _tensors_in(self, value: Any) -> list[Tensor]:
        if is_a(value, tuple):
            return [tensor for part in tree.builtin_parts(value).values() for tensor in self._tensors_in(part)]
        return (
            [value] if is_a(value, Tensor) and not is_a(value, nn.Parameter) and value.device in self._devices else []
        )

    def _entries(self) -> Iterator[Entry]:
        """Breadth first, so that the limit on the depth hides nothing that is near."""
        seen = set(self._all)
        level = [entry for module in self._near for entry in _attributes_of(module)]
        level += [Entry(None, None, code) for code in self._code]
        for _ in range(_DEEPEST):
            yield from (own for own in level if own.holder is not None and is_a(own.value, (Tensor, tuple)))
            values = {id(own.value): own.value for own in level if not is_a(own.value, (Tensor, *objects.ATOMS))}
            level = [entry for key, value in values.items() if key not in seen for entry in _entries_of(value)]
            seen |= values.keys()


def replace_in(entry: Entry, copies: dict[int, Tensor]) -> None:
    """Put ``copies``, which are listed by the ids of their originals, into the place that ``entry`` names."""

    def replaced(value: Any) -> Any:
        if is_a(value, tuple):
            return tree.tuple_like(value, list(map(replaced, tree.builtin_parts(value).values())))
        return copies.get(id(value), value)

    objects.put(entry.holder, entry.key, replaced(entry.value))


def _attributes_of(module: nn.Module) -> list[Entry]:
    """Without a weight that a hook computes for the layer itself, as under ``weight_norm`` and pruning."""
    own = vars(module)
    names = (name for name in own.keys() - objects.OF_EVERY_MODULE if not is_a(own[name], objects.ATOMS))
    return [Entry(own, name, own[name]) for name in sorted(names) if not _is_derived_weight(module, name)]


def _is_derived_weight(module: nn.Module, name: str) -> bool:
    weights = module.named_parameters(recurse=False) if is_a(vars(module)[name], Tensor) else ()
    return any(own in (f"{name}_orig", f"{name}_v") for own, _ in weights)


def _entries_of(value: Any) -> list[Entry]:
    """What ``value`` refers to. The holder is ``None`` where that cannot be replaced."""
    if is_a(value, list):
        start = max(0, list.__len__(value) - _NEWEST_ITEMS)
        return [Entry(value, *pair) for pair in enumerate(list.__getitem__(value, slice(start, None)), start)]
    if is_a(value, nn.Module):
        return _attributes_of(value)
    if is_a(value, (*objects.CONTAINERS, tuple)):
        is_editable = is_a(value, objects.CONTAINERS) and not is_a(value, set)
        parts = {} if objects.is_opaque(value) else objects.entries(value) if is_editable else dict(enumerate(value))
        found = [Entry(value if is_editable else None, *pair) for pair in parts.items()]
        return [*found, Entry(None, None, objects.attributes(value))]
    if _is_from_a_library(value) or is_cache(value):
        return []
    if is_a(value, types.FunctionType):
        names = sorted(value.__globals__.keys() & names_in(value.__code__))
        found = [Entry(None, None, part) for part in objects.parts(value).values()]
        return found + [Entry(value.__globals__, name, value.__globals__[name]) for name in names]
    if objects.is_opaque(value):
        return []
    if objects.is_composite(value):
        return [Entry(None, None, part) for part in objects.parts(value).values()]
    found = [Entry(value, *pair) for pair in objects.entries(value).items()] if objects.is_holder(value) else []
    return [*found, Entry(None, None, objects.attributes(value))]


def _is_users(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] not in _LIBRARIES


def _is_from_a_library(value: Any) -> bool:
    while is_a(value, (functools.partial, types.MethodType)):
        value = value.func if is_a(value, functools.partial) else value.__func__
    name = value.__globals__.get("__name__") if is_a(value, types.FunctionType) else type(value).__module__
    return str(name).partition(".")[0] in _LIBRARIES
