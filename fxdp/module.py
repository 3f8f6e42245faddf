"""The module that `parallelize` returns."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import fx, nn

from fxdp.errors import FxdpError
from fxdp.forms.dispatch import Dispatcher
from fxdp.options import Options

PICKLE_VERSION = 1

# These read through to the model, so that both always agree.
_MODEL_STATE = ("training", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


class ParallelModule(fx.GraphModule):
    """A model whose calls are spread over several devices.

    ``graph`` and ``code`` are those of the program that served the latest call. Parameters, ``state_dict`` keys,
    attributes and methods are those of ``module``, the user's model.
    """

    module: nn.Module
    _dispatcher: Dispatcher

    def __new__(cls, *args: Any) -> Self:
        # GraphModule makes a subclass per instance to hold a generated forward; here the programs do that.
        return object.__new__(cls)

    def __init__(self, model: nn.Module, options: Options) -> None:
        own = {name: value for name, value in vars(nn.Module()).items() if name not in _MODEL_STATE}
        vars(self).update(own, module=model, meta={}, _dispatcher=Dispatcher(model, options))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.call(args, kwargs)

    @property  # type: ignore[misc]
    def graph(self) -> fx.Graph:
        return self._dispatcher.program.graph

    @property
    def code(self) -> str:
        return self._dispatcher.program.code

    def recompile(self) -> Any:
        return self._dispatcher.program.recompile()

    def print_readable(self, *args: Any, **kwargs: Any) -> str:
        return self._dispatcher.program.print_readable(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self):
            raise AttributeError(name)
        try:
            return getattr(self.module, name)
        except AttributeError:
            parts = dict(self._dispatcher.program.named_children())  # which the nodes of ``graph`` refer to
            if name not in parts:
                raise
            return parts[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("module", "graph", "code"):
            raise FxdpError(f"net.{name} cannot be replaced. Call fxdp.parallelize on the new model instead.")
        # Libraries such as accelerate replace ``forward`` by a wrapper that calls the old one.
        if name in vars(self) or name in ("forward", "_compiled_call_impl"):
            vars(self)[name] = value
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        if name == "forward":
            object.__delattr__(self, name)
        else:
            delattr(self.module, name)

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *dir(self.module)})

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return self

    def apply(self, fn: Callable) -> Self:
        self.module.apply(fn)
        return self

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable, recurse: bool = True) -> Self:
        home = self._dispatcher.options.devices[0]
        moved = fn(torch.empty(0, device=home)).device
        if moved != home:
            raise FxdpError(
                f"This module keeps its weights on {home}, its first device, and cannot move to {moved}. "
                "Move net.module to use the model alone, or parallelize it again with other devices."
            )
        self.module._apply(fn, recurse)
        return self

    def __reduce__(self) -> tuple:
        """Programs are not stored: they are compiled again at the first call."""
        return _restore, (PICKLE_VERSION, self.module, vars(self._dispatcher.options))

    def __copy__(self) -> Self:
        return type(self)(self.module, self._dispatcher.options)

    def __deepcopy__(self, memo: dict) -> Self:
        return type(self)(*copy.deepcopy((self.module, self._dispatcher.options), memo))

    def __repr__(self) -> str:
        devices = ", ".join(map(str, self._dispatcher.options.devices))
        return f"ParallelModule(devices=[{devices}], module={self.module!r})"

    __str__ = __repr__


def _restore(version: int, model: nn.Module, options: dict[str, Any]) -> ParallelModule:
    if version > PICKLE_VERSION:
        raise FxdpError(f"This module was saved by a later fxdp (format {version}). Upgrade fxdp to load it.")
    return ParallelModule(model, Options(**options))
