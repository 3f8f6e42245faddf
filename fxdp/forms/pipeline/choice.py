"""Choosing between replicas and a pipeline, and putting the model where that form needs it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from fxdp.devices.naming import CPU
from fxdp.errors import FxdpError
from fxdp.forms.pipeline.placement import (
    TRAINING_COPIES,
    accelerators_of,
    bytes_needed,
    move,
    move_off_the_cpu,
    place,
    plan_placement,
    room_on,
    tensors_of,
)
from fxdp.forms.pipeline.places import lies_as_placed, remember_places
from fxdp.forms.pipeline.rebalancing import note_guess
from fxdp.options import Options
from fxdp.reporting.sizes import in_words


def is_to_be_pipelined(model: nn.Module, devices: Sequence[torch.device], pipeline: bool | str) -> bool:
    """Whether ``model`` becomes a pipeline, with these values of the options."""
    if pipeline is False or len(devices := _accelerators(devices)) < 2:
        return False
    return pipeline is True or _spans(model, devices) or not _fits(model, devices[0])


def _accelerators(devices: Sequence[torch.device]) -> list[torch.device]:
    return [device for device in dict.fromkeys(devices) if device.type != "cpu"]


def _spans(model: nn.Module, devices: Sequence[torch.device]) -> bool:
    return len({*accelerators_of(model)} & {*devices}) > 1


def as_pipeline(models: Sequence[nn.Module], options: Options) -> Options | None:
    """The options for pipelining ``models``, which are placed if need be. ``None`` if they are to be replicated."""
    devices = _accelerators(options.devices)
    if not any(is_to_be_pipelined(model, devices, options.pipeline) for model in models):
        return None
    if any(_spans(model, devices) for model in models):
        _check(options, "its layers lie on several devices")
        used = tuple(dict.fromkeys(device for model in models for device in accelerators_of(model)))
        # If fxdp has placed them before, their own code does not know where their layers lie.
        if is_placed := any(map(lies_as_placed, models)):  # and the work passes through the devices in their order
            used = tuple(dict.fromkeys([used[0], *(own for own in devices if own in used), *used]))
        output_device = options.output_device if options.is_output_stated else used[0]
        options = replace(options, devices=used, shares=[1] * len(used), output_device=output_device)
        return replace(options, layout="placed" if is_placed else "given")
    _check(options, "pipeline=True" if options.pipeline is True else f"its weights do not fit {devices[0]}")
    shares = [sum(s for own, s in zip(options.devices, options.shares, strict=True) if own == d) for d in devices]
    for model in models:
        place(plan_placement(model, devices, shares))
        move_off_the_cpu(model, devices[0])  # the state of modules that have no weights, such as metrics
        remember_places(model)
        note_guess(model, devices, shares)
    return replace(options, layout="placed", devices=tuple(devices), shares=shares)


def _check(options: Options, reason: str) -> None:
    if options.capture == "eager" or any(own.get("capture") == "eager" for own in options.methods.values()):
        raise FxdpError(
            f'capture="eager" gives each device a replica, but this model is to be pipelined ({reason}). Drop that '
            "option, or pass pipeline=False."
        )


def _fits(model: nn.Module, device: torch.device, copies: int = 1) -> bool:
    return bytes_needed(list(tensors_of(model)), copies) <= room_on(device, model)


def refuse_offloading(model: nn.Module) -> None:
    """Raise for a ``device_map`` that keeps some layers on the CPU or on disk, and fetches them for each call."""
    for module in model.modules():
        places = vars(module).get("hf_device_map") or {}
        away = [name for name, place in places.items() if str(place) in ("cpu", "disk")]
        if away and (len(away) < len(places) or "disk" in places.values()):
            tensors = list(tensors_of(module))
            offloaded = bytes_needed([tensor for tensor in tensors if tensor.is_cpu or tensor.is_meta])
            raise FxdpError(
                f"The model's device_map keeps {in_words(offloaded)} of its {in_words(bytes_needed(tensors))} on the "
                f"CPU or on disk, beginning with {away[0] or 'all of it'}. fxdp needs every layer on a GPU. Give the "
                "map more GPUs or a higher max_memory, or load the model in a smaller type."
            )


def memory_warning(model: nn.Module, options: Options) -> str | None:
    """What to say if replicas of ``model`` will probably run out of memory once the optimizer has its state."""
    home, copies = options.devices[0], TRAINING_COPIES[0]
    if options.pipeline != "auto" or len(set(options.devices)) < 2 or _fits(model, home, copies):
        return None
    return (
        f"The weights, their gradients and an optimizer such as Adam need "
        f"{in_words(bytes_needed(list(tensors_of(model)), copies))} on {home}, which has room for "
        f"{in_words(room_on(home, model))}. If training runs out of memory, pass pipeline=True to divide them among "
        "the devices."
    )


def bring_together(model: nn.Module, home: torch.device) -> None:
    """Undo a placement, so that the model runs without fxdp: on ``home`` if it fits there, and else on the CPU."""
    move(model, home if _fits(model, home) else CPU)


def redirect_device_map(model: nn.Module, home: torch.device) -> None:
    """Have the hooks of a ``device_map`` send each layer's inputs to ``home``, where the model has been moved."""
    for module in model.modules():
        if "hf_device_map" in vars(module) and any(hasattr(part, "_hf_hook") for part in module.modules()):
            vars(module)["hf_device_map"] = {"": home}
        hook = vars(module).get("_hf_hook")
        for own in getattr(hook, "hooks", [hook]):
            if getattr(own, "execution_device", None) is not None:
                own.execution_device = home
