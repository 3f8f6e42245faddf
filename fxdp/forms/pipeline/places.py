"""Remembering where fxdp has placed a model's layers, so that they keep their devices when the script moves it."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxdp import _torch
from fxdp.forms.pipeline.placement import accelerators_of, move
from fxdp.model.location import tensors_of

_PLACES = weakref.WeakKeyDictionary[nn.Module, dict[str, torch.device]]()


def _places_of(model: nn.Module) -> dict[str, torch.device]:
    found = ((name, next(tensors_of(module, False), None)) for name, module in model.named_modules())
    return {name: tensor.device for name, tensor in found if tensor is not None}


def remember_places(model: nn.Module) -> None:
    if len(accelerators_of(model)) > 1:
        for own, _ in _remembered(model):
            del _PLACES[own]
        _PLACES[model] = _places_of(model)


def update_places(model: nn.Module, part: nn.Module) -> None:
    """Remember the new places of ``part`` with whichever module of ``model`` has held the old ones."""
    for own, _ in _remembered(model):
        if any(module is part for module in own.modules()):
            _PLACES[own] = _places_of(own)


def way_back(models: Iterable[nn.Module]) -> Callable[[], None]:
    """A function that puts each tensor of ``models`` back where it lies now.

    It leaves out a model with the hooks of a ``device_map``, since those follow the model's move.
    """
    models = [model for model in models if not any(hasattr(part, "_hf_hook") for part in model.modules())]
    remembered = [entry for model in models for entry in _remembered(model)]
    homes = [(part, [own.device for own in tensors_of(part, False)]) for model in models for part in model.modules()]

    def go_back() -> None:
        for part, devices in homes:
            for index, device in enumerate(devices):
                if (tensor := list(tensors_of(part, False))[index]).device != device:
                    _move_tensor(part, tensor, device)
        for own, _ in [entry for model in models for entry in _remembered(model)]:
            _PLACES.pop(own, None)
        _PLACES.update(remembered)

    return go_back


def _move_tensor(module: nn.Module, tensor: Tensor, device: torch.device) -> None:
    moved = {id(tensor), id(tensor.grad if tensor.is_leaf else None)}
    _torch.convert_tensors(module, lambda own: own.to(device) if id(own) in moved else own, recurse=False)


def lies_as_placed(model: nn.Module) -> bool:
    """Whether fxdp has placed ``model`` or a model within it, and no layer of that has moved since."""
    for own, places in _remembered(model):
        # Only weights count, since a buffer that forward replaces lies wherever its new value was made.
        layers = ((name, module) for name, module in own.named_modules() if name in places)
        kept = [weight.device == places[name] for name, module in layers for weight in module.parameters(False)]
        if kept and all(kept):
            return True
    return False


def restore_places(model: nn.Module) -> None:
    """Put each layer back on its device, where the optimizer may still have its state."""
    for own, places in _remembered(model):
        for name, module in own.named_modules():
            if name in places:
                move(module, places[name], recurse=False)


def restore_if_collapsed(model: nn.Module, home: torch.device) -> None:
    """Undo a ``model.to(home)``, which a script for one device may well have after its call of fxdp."""
    weights = reversed(_torch.weights_of_module(model))  # the last one rarely lies there, which ends the search
    if not all(isinstance(weight, nn.Parameter) and weight.device == home for weight in weights):
        return
    if _remembered(model) and not (_torch.is_in_backward() or _torch.is_transforming()):
        with moving_optimizer_state(model):
            restore_places(model)


@contextmanager
def moving_optimizer_state(model: nn.Module) -> Iterator[None]:
    """If the block moves the model's weights, move what any optimizer keeps beside them too."""
    weights = set(map(id, model.parameters()))
    entries = [
        (weight, state, name)
        for optimizer in gc.get_objects()  # no weight refers to its optimizer
        if issubclass(type(optimizer), torch.optim.Optimizer)
        for weight, state in vars(optimizer).get("state", {}).items()
        if id(weight) in weights
        for name, value in state.items()
        if isinstance(value, Tensor) and value.device == weight.device
    ]
    with torch.inference_mode(False), torch.no_grad():
        yield
        for weight, state, name in entries:
            state[name] = state[name].to(weight.device)


def _remembered(model: nn.Module) -> list[tuple[nn.Module, dict[str, torch.device]]]:
    modules = set(map(id, model.modules()))
    return [(own, places) for own, places in list(_PLACES.items()) if id(own) in modules]


class KeepPlaces(TorchFunctionMode):
    """Within ``with``, a tensor on one of ``devices`` can change its type and its memory format, but stays there."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self._devices = devices

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if not (func in (Tensor.to, Tensor.cuda, Tensor.xpu) and args[0].device in self._devices):
            return func(*args, **kwargs)
        memory_format = kwargs.pop("memory_format", torch.preserve_format)
        dtype = func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs).dtype
        return Tensor.to(args[0], dtype=dtype, memory_format=memory_format)
