"""Running the user's plain code on the first device, as it would run without fxdp."""

import functools
from collections.abc import Callable
from itertools import chain
from typing import Any, Self

import torch
from torch import nn

from fxdp import _torch, tree
from fxdp.arguments.origins import Origins
from fxdp.capture.blind_spots import takes_nested_path
from fxdp.devices.naming import accelerators
from fxdp.devices.redirect import EagerRedirect
from fxdp.forms.graph import recomputation
from fxdp.forms.islands.interception import Intercepting, OutsideScope
from fxdp.model.location import tensors_of
from fxdp.options import Options
from fxdp.runtime.lazy.tensor import pass_for_plain


class OneDevice(Intercepting, EagerRedirect):
    """Within ``with``, plain code runs as it would without fxdp. `Scope` adds the islands.

    Where one device would raise because operands lie on different devices, they are brought together.

    Attributes:
        origins: Follows the caller's arguments that lie off the first device, if there are any.
    """

    origins: Origins | None = None

    def __init__(self, options: Options, model: nn.Module) -> None:
        super().__init__(options.devices[0], options.moved_from_cpu)
        self._options, self._model = options, model

    def __enter__(self) -> Self:
        self._outer_hooks = len(_torch.saving_hooks())
        EagerRedirect.__enter__(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        _torch.remove_mode(self)

    # --- Modules ---

    def handler_of(self, module: nn.Module) -> Callable | None:
        if isinstance(module, nn.TransformerEncoder):
            return functools.partial(self._call_encoder, module)
        if not self.origins:
            return None
        # Scripted and compiled code would raise for an argument that has yet to be brought over.
        if isinstance(module, torch.jit.ScriptModule):
            return functools.partial(self._call_script, module)
        return _torch.call_past_compile(module)

    def _call_script(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        has_weights_here = any(tensor.device == self.device for tensor in tensors_of(module))
        if has_weights_here and all(tensor.device != self.device for tensor in tree.tensors((args, kwargs))):
            args, kwargs = self.bring_together(type(module).__call__, args, kwargs)
        return self.call_module(module, *args, **kwargs)

    def _call_encoder(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not takes_nested_path(module, args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")):
            return self.call_module(module, *args, **kwargs)
        for value in (*args, *kwargs.values()):
            pass_for_plain(value)
        if self.origins:  # the fast path is off under any mode, so no operand can be brought over later
            args, kwargs = self.bring_together(type(module).forward, args, kwargs)
        with OutsideScope():
            return _torch.call_without_dispatch(module, *args, **kwargs)

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _torch.call_without_dispatch(module, *args, **kwargs)

    # --- Devices ---

    def meaning_of(self, accelerator: int | str | torch.device) -> torch.device:
        """The device of that index. One that the code can only have meant as "the GPU" is the first device."""
        if torch.compiler.is_dynamo_compiling():  # the user's own torch.compile is tracing
            return self.device
        index = accelerator if isinstance(accelerator, int) else torch.device(accelerator).index
        index = torch.accelerator.current_device_index() if index is None else index
        return self.device if index == self.device.index else self._nameable.get(index, self.device)

    @functools.cached_property
    def _nameable(self) -> dict[int, torch.device]:
        """The accelerators that exist, by index. Hard-coded models name number 0, so it counts only if it is in use."""
        found = dict(enumerate(accelerators()))
        held = (tensor.device for tensor in tensors_of(self._model))
        if found and found[0] not in chain(self._options.devices, held):
            del found[0]
        return found

    def call(self, func: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().call(func, args, kwargs)
        if not torch.compiler.is_dynamo_compiling() and self.origins:
            self.origins.follow(func, (*args, *kwargs.values()), result)
        return result

    def bring_together(self, func: Callable, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if self.origins:
            self.origins.note_needed((*args, *kwargs.values()))
        # A block that runs again in backward will need the same help.
        recomputation.resume_in_backward(self.resumed(), self._outer_hooks, replaces=False)
        recomputation.resume_in_functions(self.resumed())
        return super().bring_together(func, args, kwargs)

    def resumed(self) -> Callable[[], "OneDevice"]:
        """Makes the mode of a block that runs again in backward. It must not keep this one alive."""
        return functools.partial(OneDevice, self._options, self._model)
