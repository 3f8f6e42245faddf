"""The one kernel behind nearly every operator: check the devices as CUDA would, then compute on the host."""

from numbers import Number
from typing import Any

import torch

from fxdp import _torch
from fxdp.virtual import counters
from fxdp.virtual.backend import CPU, NAME, resolve
from fxdp.virtual.errors import DeviceMismatchError
from fxdp.virtual.memory import point_at, to_host, to_virtual


def run_on_host(op: _torch.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    signature = _torch.signature(op)
    aliases = _HostAliases(signature)
    with _torch.plain_dispatch():
        host_args = [aliases.unwrap(value, name) for value, name in zip(args, signature.arguments, strict=False)]
        kwargs = {name: aliases.unwrap(value, name) for name, value in kwargs.items()}
        is_copy = signature.name in _torch.COPIES
        if not is_copy:
            aliases.require_one_device(op)

        device = kwargs.get("device") or next(iter(aliases.devices), None) or resolve(None)
        if device.type == NAME and kwargs.get("device"):
            device, kwargs["device"] = resolve(device), CPU
        kwargs.pop("non_blocking", None)  # would ask for pinned memory

        # `x % 2` arrives as remainder.Tensor(x, 2), which only overload resolution accepts back.
        named_args = zip(host_args, signature.arguments, strict=False)
        has_bare_number = any(isinstance(value, Number) and name in signature.tensors for value, name in named_args)
        result = (op.overloadpacket if has_bare_number else op)(*host_args, **kwargs)

        if device.type == NAME:
            counters.count_products(signature.name, host_args, result, device.index)
            for source in (other for other in aliases.devices if is_copy and other.type == NAME and other != device):
                counters.count_copy(host_args[0].nbytes, source.index, device.index)
        aliases.follow_resizes()
        return aliases.wrap(result, device)


class _HostAliases:
    """The CPU stand-ins for the arguments of one call."""

    def __init__(self, signature: _torch.Signature) -> None:
        self.signature = signature
        self.devices: dict[torch.device, str] = {}  # each with the first argument found on it
        self.written: dict[int, tuple[torch.Tensor, torch.Tensor, object]] = {}  # by id of the stand-in

    def unwrap(self, value: Any, argument: str) -> Any:
        if isinstance(value, (list, tuple)):
            return [self.unwrap(item, argument) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        is_written = argument in self.signature.written
        if value.is_cpu:
            is_scalar = value.dim() == 0 and not is_written
            if not is_scalar and self.signature.name not in _torch.CPU_ARGUMENTS_ALLOWED.get(argument, ()):
                self.devices.setdefault(CPU, argument)
            return value
        self.devices.setdefault(value.device, argument)
        host = to_host(value)
        if is_written:
            self.written[id(host)] = value, host, _geometry(host)
        return host

    def wrap(self, value: Any, device: torch.device) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(self.wrap(item, device) for item in value)
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in self.written:
            return self.written[id(value)][0]
        return to_virtual(value, device) if device.type == NAME else value

    def require_one_device(self, op: _torch.OpOverload) -> None:
        if len(self.devices) > 1:
            found = " and ".join(f"{device} ({argument})" for device, argument in self.devices.items())
            # It opens with CUDA's words, which people search for and tests match on.
            raise DeviceMismatchError(
                f"Expected all tensors to be on the same device, but found at least two devices, {found}, "
                f"in {op}; move one of them with .to(device)"
            )

    def follow_resizes(self) -> None:
        """Point each written tensor at its alias again, where ``resize_`` or ``out=`` has changed that."""
        for tensor, host, before in self.written.values():
            if _geometry(host) != before:
                point_at(tensor, host)


def _geometry(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
