"""Finding what a call returns or stores, and replacing it with copies on the first device."""

import functools
import itertools
import weakref
from collections.abc import Callable, Collection, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch, tree
from fxdp.devices.links import send
from fxdp.dispatch.stored import StoredTensors, replace_in
from fxdp.forms.pipeline.results import bring_home
from fxdp.generation.arguments import is_cache
from fxdp.options import Options


class Delivery:
    """Serves one call of ``part`` of ``model``, and is made before that call.

    A model that came on several devices leaves everything where it was made, unless ``output_device`` is stated.
    """

    def __init__(self, model: nn.Module, part: nn.Module, options: Options) -> None:
        self._model, self._part, self._options = model, part, options
        self._stored = StoredTensors(part, options.devices[1:]) if options.layout == "placed" else None

    def of(self, result: Any, arguments: Collection[Any]) -> Any:
        """What the script gets in place of ``result``."""
        devices = self._options.devices
        if self._stored is None and not self._options.is_output_stated:
            return result
        # A cache stays with its layers, and the caller's own objects are not replaced by copies.
        kept = tuple(map(id, (*arguments, *filter(is_cache, (tree.children(result) or {}).values()))))
        written = _entries_of(arguments) if self._stored else []
        stored = self._stored.new_entries() if self._stored else []
        given = [*(leaf for _, leaf in tree.leaves(result, within=kept)), *(value for _, _, value in written)]
        given = [own for own in given if isinstance(own, Tensor) and own.device in devices]
        given = [own for own in given if not (id(own) in kept and own.device == devices[0])]
        found = {id(own): own for own in itertools.chain(given, *(tensors for _, tensors in stored))}
        copies = bring_home(list(found.values()), devices, self._model)
        for key, copy in copies.items():
            if found[key].retains_grad and copy.requires_grad:
                copy.retain_grad()
        for container, name, value in written:
            if id(value) in copies and not isinstance(value, nn.Parameter):
                container[name] = copies[id(value)]
        for entry, _ in stored:
            replace_in(entry, copies)
        if self._stored and self._stored.has_hooks and (followed := [own for own in given if own.grad_fn]):
            last = max(followed, key=lambda own: _torch.age_rank(own.grad_fn))
            node: Any = copies.get(id(last), last).grad_fn
            node = node.next_functions[0][0] if node and id(last) in copies else node  # or it would count as the user's
            if node is not None:
                node.register_prehook(functools.partial(_deliver_after_backward, weakref.ref(self._part), devices))
        return tree.map_leaves(lambda leaf: copies.get(id(leaf), leaf), result, kept)


def _entries_of(arguments: Any) -> list[tuple[Any, Any, Any]]:
    """What the dicts and lists among ``arguments`` hold, since a model may write its results into them."""
    containers = (value for value in arguments if isinstance(value, (MutableMapping, list)) and not is_cache(value))
    return [(own, key, value) for own in containers for key, value in (tree.children(own) or {}).items()]


def _deliver_after_backward(find_model: Callable[[], Any], devices: Sequence[torch.device], _: Any) -> None:
    """The gradients that hooks store have to lie beside the outputs that they have stored."""

    def deliver() -> None:
        for entry, tensors in stored.new_entries():
            replace_in(entry, {id(own): send(own, devices[0]) for own in tensors})

    if (model := find_model()) is not None:
        stored = StoredTensors(model, devices[1:])
        _torch.after_backward(deliver)
