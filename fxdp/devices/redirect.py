"""Making the user's code run on one device, whichever devices it names or keeps its tensors on."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxdp import _torch
from fxdp.devices.links import send

_AUGMENTED = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "or", "and", "xor", "lshift", "rshift")
ASSIGNMENTS = frozenset(["__setitem__", *(f"__i{name}__" for name in _AUGMENTED)])
# Compared by identity, since Dynamo cannot read a function's name.
_WRITES_FIRST = tuple(
    getattr(owner, name)
    for owner in (Tensor, torch)
    for name in dir(owner)
    if name in ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
)
_CROSSES_DEVICES = (Tensor.copy_, Tensor.to, Tensor.type_as)
# `EagerRedirect` changes the calls of any other function only if they name a device, or raise.
ALWAYS_REDIRECTED = frozenset([Tensor.cuda, Tensor.numpy, Tensor.__array__, _torch.pack_padded_sequence])
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def is_among(func: Callable, functions: tuple) -> bool:
    """A trace gets the answer at once, since Dynamo would take thousands of steps through a long table."""
    return any(func is other for other in functions)


class Redirect(TorchFunctionMode):
    """Makes a named accelerator mean ``device``, and brings over an operand that lies elsewhere.

    Dynamo traces through this class, so it must stay simple.

    Args:
        device: Where the code is to run.
        moved_from_cpu: The model stores the CPU as its device, but has since been moved; then that means
            ``device`` too.
    """

    def __init__(self, device: torch.device, moved_from_cpu: bool) -> None:
        super().__init__()
        self.device, self.moved_from_cpu = device, moved_from_cpu

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.cuda:
            named = args[1] if len(args) > 1 else kwargs.get("device")
            return self.move(args[0], self._rename("cuda" if named is None else named))
        if func is Tensor.to:  # a later argument may be a flag such as ``non_blocking``, given as a number
            args = [args[0], *[self._rename(arg) for arg in args[1:2]], *args[2:]]
        if "device" in kwargs:
            kwargs["device"] = self._rename(kwargs["device"])
        return self.call(func, args, kwargs)

    def call(self, func: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
        if spans_devices(args, kwargs) and not self.crosses_devices(func):
            args, kwargs = self.bring_together(func, args, kwargs)
        return func(*args, **kwargs)

    def crosses_devices(self, func: Callable) -> bool:
        return is_among(func, _CROSSES_DEVICES)

    def _rename(self, value: Any) -> Any:
        if not isinstance(value, (str, torch.device)) and type(value) is not int:
            return value
        kind = value.type if isinstance(value, torch.device) else value
        if kind == "cpu":
            return self.device if self.moved_from_cpu else value
        return value if kind == "meta" else self.meaning_of(value)

    def meaning_of(self, accelerator: int | str | torch.device) -> Any:
        """The device that the code gets where it names ``accelerator``."""
        return self.device

    def meeting_device(self, func: Callable, operands: list[Tensor]) -> torch.device:
        """Where ``func`` runs if its operands lie on different devices, and it writes to none of them."""
        return self.device

    def bring_together(self, func: Callable, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The operands on the device of the tensor that ``func`` writes to, or else on the `meeting_device`."""
        writes_first = is_among(func, _WRITES_FIRST)
        written = list(operands_in(args[:1] if writes_first else [kwargs.get("out")]))
        operands = list(operands_in([*args, *kwargs.values()]))
        device = written[0].device if written else self.meeting_device(func, operands)
        moved = self._moved(list(args), device)
        if is_among(func, _RECURRENT) and isinstance(args[1], Tensor) and args[1].dim() == 1:
            moved[1] = args[1]  # the batch sizes of a packed sequence, which must stay on the CPU
        return moved, {key: self._moved(value, device) for key, value in kwargs.items()}

    def _moved(self, value: Any, device: torch.device) -> Any:
        if type(value) in (list, tuple):
            return type(value)([self._moved(item, device) for item in value])
        return self.move(value, device) if isinstance(value, Tensor) else value

    def move(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device)


class EagerRedirect(Redirect):
    """Moves operands only after the operator has refused them, since some must stay on the CPU."""

    def move(self, tensor: Tensor, device: torch.device) -> Tensor:
        return send(tensor, device)

    def call(self, func: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
        # These need on the CPU what fxdp may have moved from there.
        if func is _torch.pack_padded_sequence:
            return func(args[0], args[1].cpu(), *args[2:], **kwargs)
        if func is Tensor.numpy or func is Tensor.__array__:
            return func(args[0].cpu(), *args[1:], **kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            if not spans_devices(args, kwargs):
                raise
        args, kwargs = self.bring_together(func, args, kwargs)
        return func(*args, **kwargs)


def operands_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from operands_in(value)


def spans_devices(args: Any, kwargs: dict[str, Any]) -> bool:
    devices = [tensor.device for tensor in operands_in([*args, *kwargs.values()])]
    return any(device != devices[0] for device in devices)


def spans_accelerators(values: Any) -> bool:
    """Whether the tensors among ``values``, and in their lists, lie on several devices other than the CPU."""
    return len({tensor.device for tensor in operands_in(values) if not (tensor.is_cpu or tensor.is_meta)}) > 1
