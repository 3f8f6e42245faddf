"""`DataParallel` and `data_parallel`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from fxdp.arguments.call import Call
from fxdp.compat.devices import device_of, devices_of
from fxdp.compat.gathering import gather
from fxdp.compat.replicas import parallel_apply, replicate
from fxdp.compat.scattering import scatter_kwargs
from fxdp.devices.naming import DeviceLike, WrongDevice, accelerators, require_on
from fxdp.dispatch.replicated import ReplicatedDispatcher
from fxdp.errors import FxdpError
from fxdp.forms.replica.launch import scripted_weights
from fxdp.model.exporting import is_exporting
from fxdp.options import Options
from fxdp.runtime.shards import has_axis

Module = TypeVar("Module", bound=nn.Module)


class DataParallel(nn.DataParallel[Module]):
    """``nn.DataParallel`` with its conventions, without its faults, and as fast as `parallelize`.

    Each replica sees one shard, and a scalar comes back as one value per replica. A subclass that overrides
    ``replicate`` or ``parallel_apply`` has them called, and so does without CUDA graphs.
    """

    _dispatcher: ReplicatedDispatcher | None = None
    _purpose: tuple = ()
    _has_scripts = False  # TorchScript modules with weights, which neither form can serve

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise FxdpError(f"DataParallel needs a torch.nn.Module, not {module!r:.60}. Pass the model itself.")
        if accelerators() and device_ids is not None:
            devices_of(device_ids, "device_ids")
        super().__init__(module, device_ids, output_device, dim)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self.device_ids or is_exporting():
            return self.module(*inputs, **kwargs)
        if torch.compiler.is_dynamo_compiling():  # the user's own torch.compile must not trace fxdp
            return torch.compiler.disable(DataParallel.forward)(self, *inputs, **kwargs)
        shards, named = self.scatter(inputs, kwargs, self.device_ids)
        if not shards and not named:
            shards, named = ((),), ({},)
        if len(self.device_ids) == 1:
            require_on(self.src_device_obj, self.module, copied=False)
            return self.module(*shards[0], **named[0])
        dispatcher = None if self._overrides("replicate") or self._overrides("parallel_apply") else self.dispatcher()
        if dispatcher is None or self._has_scripts:
            require_on(self.src_device_obj, self.module)
            outputs = self.parallel_apply(self.replicate(self.module, self.device_ids[: len(shards)]), shards, named)
        else:
            outputs = dispatcher.call_shards([_read_shard(*own, self.dim) for own in zip(shards, named, strict=True)])
        return self.gather(outputs, self.output_device)

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(DataParallel, method)

    def dispatcher(self) -> ReplicatedDispatcher:
        """What runs the replicas. It follows an assignment to ``module``, ``device_ids`` or ``dim``."""
        purpose = self.module, list(self.device_ids), self.dim
        if self._dispatcher is None or self._purpose != purpose:
            devices = devices_of(self.device_ids, "device_ids")
            require_on(devices[0], self.module)
            self._dispatcher = ReplicatedDispatcher(self.module, Options.plain(devices, self.dim), like_stock=True)
            self._purpose, self._has_scripts = purpose, bool(scripted_weights(self.module))
        return self._dispatcher

    def scatter(self, inputs: tuple, kwargs: dict[str, Any] | None, device_ids: Sequence[int | torch.device]) -> Any:
        return scatter_kwargs(inputs, kwargs, device_ids, self.dim)

    def replicate(self, module: Module, device_ids: Sequence[int | torch.device]) -> list[Module]:
        return replicate(module, device_ids, not torch.is_grad_enabled())

    def parallel_apply(self, replicas: Sequence[Module], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        return parallel_apply(replicas, inputs, kwargs, self.device_ids[: len(replicas)])

    def gather(self, outputs: Any, output_device: int | torch.device) -> Any:
        return gather(outputs, output_device, self.dim)

    def __getstate__(self) -> dict[str, Any]:
        """The state without the programs, which are compiled again at the first call."""
        derived = "_dispatcher", "_purpose", "_has_scripts"
        return {name: value for name, value in super().__getstate__().items() if name not in derived}


def _read_shard(args: Any, kwargs: dict[str, Any], dim: int) -> Call:
    """One replica's call. Its rows are those of its first tensor that has the axis ``dim``, or else one."""
    call = Call.without_roles(args if isinstance(args, (list, tuple)) else (args,), kwargs)
    sizes = (leaf.shape[dim] for _, leaf, _ in call.slots if isinstance(leaf, torch.Tensor) and has_axis(leaf, dim))
    return replace(call, rows=next(sizes, 1))


def data_parallel(
    module: nn.Module,
    inputs: Any,
    device_ids: Sequence[DeviceLike] | None = None,
    output_device: DeviceLike | None = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    """``module(*inputs, **module_kwargs)`` over ``device_ids``. ``inputs`` is one input, or a tuple of several.

    It keeps nothing between calls, so it compiles nothing; `DataParallel` is faster.
    """
    if not accelerators():
        raise WrongDevice("data_parallel found no accelerator. Call the module itself, or use fxdp.DataParallel.")
    devices = devices_of(accelerators() if device_ids is None else device_ids, "device_ids")
    output = devices[0] if output_device is None else device_of(output_device, "output_device")
    require_on(devices[0], module, copied=len(devices) > 1)
    args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    shards, named = scatter_kwargs(args, module_kwargs, devices, dim)
    shards, named = shards or ((),), named or ({},)
    if len(devices) == 1:
        return module(*shards[0], **named[0])
    used = devices[: len(shards)]
    return gather(parallel_apply(replicate(module, used), shards, named, used), output, dim)
