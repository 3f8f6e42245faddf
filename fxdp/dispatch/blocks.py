"""Recognising the blocks of a placed model that need nothing from fxdp but their arguments.

In plain Python fxdp looks at every operation, because an operand may lie on another device. That takes the host
longer than the operation does. But a library's block, such as a transformer's layer, reads only its own tensors and
its arguments.
"""

import inspect
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdp import _torch
from fxdp.devices.redirect import operands_in
from fxdp.generation.arguments import is_cache, is_from_known_library
from fxdp.generation.coupling import unknown_code
from fxdp.model.function import names_in
from fxdp.model.location import tensors_of
from fxdp.model.objects import ATOMS

_HOLD_USERS_CODE = (torch.jit.ScriptModule, fx.GraphModule)


class Blocks:
    """Judges each module once, and again if its outline changes."""

    def __init__(self) -> None:
        # For each module that is a block, its outline and the numbers of its layers in a cache.
        self._verdicts = weakref.WeakKeyDictionary[nn.Module, tuple[list, set[int]] | None]()

    def is_block(self, module: nn.Module) -> bool:
        """Whether ``module`` lies on one device, and has only the code of known libraries."""
        if (known := self._verdicts.get(module, ())) is None:
            return False
        outline = _torch.outline_of(module)
        if not known or known[0] != outline:
            numbers = {vars(part).get("layer_idx") for part in module.modules()}
            known = (outline, {own for own in numbers if type(own) is int}) if _is_block(module) else None
            self._verdicts[module] = known
        return known is not None and not _torch.hooks_on(())  # the global ones

    def operands(self, block: nn.Module, arguments: Iterable[Any], device: torch.device) -> list[Tensor] | None:
        """The tensors among the arguments. ``None`` if moving them to ``device`` might not be enough."""
        found, pending = [], list(arguments)
        for value in pending:
            if type(value) is Tensor and not value.is_cpu:
                found.append(value)
            elif type(value) is tuple:
                pending += value
            elif type(value) not in ATOMS and not (is_cache(value) and self._lies_on(device, value, block)):
                return None
        return found

    def _lies_on(self, device: torch.device, cache: Any, block: nn.Module) -> bool:
        """Whether ``cache`` has the entries of ``block`` on ``device``. It may have been filled anywhere."""
        numbers, layers = (self._verdicts[block] or ((), ()))[1], vars(cache).get("layers")
        if not all(map(is_from_known_library, {type(cache), *map(type, layers or ())})):
            return False  # the block would run the user's code, which may read tensors on any device
        if layers is None:  # as for an encoder and a decoder
            parts = list(filter(is_cache, vars(cache).values()))
            return bool(parts) and all(self._lies_on(device, part, block) for part in parts)
        held = [value for number in numbers if number < len(layers) for value in vars(layers[number]).values()]
        held += [value for own in held if type(own) is dict for value in own.values()]
        return bool(numbers) and all(own.device == device or not own.dim() for own in operands_in(held))


def _is_block(module: nn.Module) -> bool:
    parts = list(module.modules())
    if len(parts) == 1 and type(module).__module__.startswith("torch."):  # it has too few operations
        return False
    if (weight := _torch.first_tensor_of(module)) is None or weight.is_cpu:
        return False
    held = operands_in(value for part in parts for value in vars(part).values())
    if any(tensor.device != weight.device for tensor in (*tensors_of(module), *held)):
        return False
    if _torch.COMPILED_CALL in vars(module) or any(isinstance(part, _HOLD_USERS_CODE) for part in parts):
        return False
    return unknown_code(module) is None and not any(map(_is_patched, set(map(type, parts))))


def _is_patched(kind: type) -> bool:
    """Whether a script has replaced a method of this library's class, or a function that the methods call."""
    return not all(
        is_from_known_library(own) or own.__globals__.get("__name__", "").partition(".")[0] in sys.stdlib_module_names
        for own in _functions_of(kind)
    )


def _functions_of(kind: type) -> Iterator[FunctionType]:
    members = (own for base in kind.__mro__ if base is not nn.Module for own in vars(base).values())
    for method in filter(inspect.isfunction, members):
        yield method
        if inspect.isfunction(inner := inspect.unwrap(method)):
            yield from filter(inspect.isfunction, map(inner.__globals__.get, names_in(inner.__code__)))
