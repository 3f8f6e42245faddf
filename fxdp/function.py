"""The function that `parallelize` returns for a function."""

import copy
import functools
import types
import weakref
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from fxdp.model.function import Function, leads_to_modules, named_arguments, reached_modules
from fxdp.model.location import other_device
from fxdp.module import ParallelModule
from fxdp.reporting import Report, Row


class ParallelFunction:
    """A function whose calls are spread over several devices. It has the name and signature of ``__wrapped__``.

    The modules that it reaches are looked up at each call, so they may be made, replaced or put in another mode later.
    """

    def __init__(self, net: ParallelModule) -> None:
        self.net, self._model = net, cast(Function, net.module)
        self._known: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._rows: list[Row] = []
        functools.update_wrapper(self, self._model.forward, updated=())
        self._find_modules({})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the user's own torch.compile must not trace fxdp
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        self._find_modules(named_arguments(self._model.forward, args, kwargs))
        return self.net.forward(*args, **kwargs)

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        """So that it can decorate a method."""
        return self if owner is None else types.MethodType(self, owner)

    def _find_modules(self, arguments: dict[str, Any]) -> None:
        """New modules move to the first device, unless the user has placed some of them there and not others."""
        modules = reached_modules(self._model.forward, arguments)
        home = self.net._dispatcher.options.devices[0]
        if new := [module for module in modules.values() if id(module) not in self._known]:
            if other_device(nn.ModuleList(new), home):
                for module in new:
                    module.to(home)
            self._known.update({id(module): module for module in new})
        self._model.adopt(modules)
        self._rows = [
            Row("function", name, f"{type(module).__name__} in {_mode(module)} mode", "followed at each call")
            for name, module in modules.items()
        ]

    def holding_models(self, args: tuple, kwargs: dict[str, Any]) -> tuple[ParallelModule, tuple, dict[str, Any]]:
        """The same call as one of a net that holds the models among the arguments, so that a copy of it has them."""
        function, given = self._model.forward, dict(enumerate(args)) | kwargs
        self._find_modules(named_arguments(function, args, kwargs))
        modules = dict(self._model.named_children())
        held = {key: value for key, value in given.items() if leads_to_modules(function, value)}

        @functools.wraps(function, updated=())
        def call(*own: Any, **named: Any) -> Any:
            return function(
                *(held.get(index, value) for index, value in enumerate(own)),
                **{name: held.get(name, value) for name, value in named.items()},
            )

        (model := Function(call)).adopt(modules)
        net = ParallelModule(model, self.net._dispatcher.options)
        args = tuple(None if index in held else value for index, value in enumerate(args))
        return net, args, {name: None if name in held else value for name, value in kwargs.items()}

    def report(self) -> Report:
        found = self.net._dispatcher.report()
        return replace(found, rows=(*self._rows, *found.rows))

    def __deepcopy__(self, memo: dict) -> "ParallelFunction":
        """A function is its own copy, but a bound method follows its object."""
        function = copy.deepcopy(self._model.forward, memo)
        return self if function is self._model.forward else _restore(function, self.net._dispatcher.options)

    def __reduce__(self) -> str | tuple:
        """A decorated function is stored by its name, as any other is."""
        function = self._model.forward
        if getattr(function, "__globals__", {}).get(getattr(function, "__qualname__", "")) is self:
            return function.__qualname__
        return _restore, (function, self.net._dispatcher.options)

    def __repr__(self) -> str:
        devices = ", ".join(map(str, self.net._dispatcher.options.devices))
        return f"ParallelFunction(devices=[{devices}], function={self._model.forward!r})"


def _mode(module: nn.Module) -> str:
    return "training" if module.training else "evaluation"


def _restore(function: Any, options: Any) -> ParallelFunction:
    return ParallelFunction(ParallelModule(Function(function), options))
