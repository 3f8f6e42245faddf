"""The function that `parallelize` returns for a function."""

import copy
import functools
import sys
import types
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from fxdp import in_place
from fxdp.forms.pipeline.choice import as_pipeline
from fxdp.model.exporting import is_called_from, is_exporting
from fxdp.model.function import Function, leads_to_modules, named_arguments, reached_modules
from fxdp.model.location import tensors_of
from fxdp.module import ParallelModule
from fxdp.reporting import Report, Row


class ParallelFunction:
    """A function whose calls are spread over several devices. It has the name and signature of ``__wrapped__``.

    The modules that it reaches are looked up at each call, so they may be made, replaced or put in another mode later.
    """

    def __init__(self, net: ParallelModule, is_copy: bool = False) -> None:
        """The modules of a copy may be half built by now, and stay where they are put."""
        self.net, self._model = net, cast(Function, net.module)
        # For each module seen so far, whether it was on the first device by the user's doing.
        self._known: dict[int, tuple[weakref.ref[nn.Module], bool]] = {}
        self._rows: list[Row] = []
        self._is_new_copy = is_copy
        functools.update_wrapper(self, self._model.forward, updated=())
        if not is_copy:
            with self.reaching((), {}):  # a report before any call describes them
                pass

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_exporting():
            return self._model.forward(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():  # the user's own torch.compile must not trace fxdp
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        with self.net._dispatcher._resources.lock, self.reaching(args, kwargs):
            return self.net.forward(*args, **kwargs)

    def reaching(self, args: tuple, kwargs: dict[str, Any]) -> AbstractContextManager:
        """Within ``with``, the net's children are the modules that this call reaches."""
        return self._model.holding(self._find_modules(named_arguments(self._model.forward, args, kwargs)))

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        """So that it can decorate a method. What is bound already, or is no function, takes no ``self``."""
        function = self._model.forward
        is_bound = isinstance(function, (types.MethodType, functools.partial)) or not hasattr(function, "__get__")
        if not is_bound and (is_exporting() or is_called_from("torch.fx.")):  # tracers take only a plain function
            return function if owner is None else functools.partial(function, owner)
        return self if owner is None or is_bound else types.MethodType(self, owner)

    @property
    def __code__(self) -> types.CodeType:
        """``torch.export`` reads this from a module's ``forward``."""
        return self._model.forward.__code__

    def _find_modules(self, arguments: dict[str, Any]) -> dict[str, nn.Module]:
        if self._is_new_copy:
            self._note(reached_modules(self._model.forward, {}).values())
            self._is_new_copy = False
        modules = reached_modules(self._model.forward, arguments)
        self._place(list(modules.values()))
        self._rows = [
            Row("function", name, f"{type(module).__name__} in {_mode(module)} mode", "followed at each call")
            for name, module in modules.items()
        ]
        return modules

    def _place(self, modules: list[nn.Module]) -> None:
        """New modules move to the first device, unless the user has placed some of the modules there and not others."""
        if not (new := self._note(modules)):
            return
        options = self.net._dispatcher.options
        if not options.is_pipeline and (pipelined := as_pipeline(modules, options)):
            self.net._use(pipelined)
        elif options.layout == "placed":
            as_pipeline(new, replace(options, pipeline=True))
        else:
            is_placed = any(self._known[id(module)][1] and self._is_home(module) for module in modules)
            for module in () if is_placed else new:
                if _is_movable(module):
                    module.to(self.net._dispatcher.options.devices[0])

    def _note(self, modules: Iterable[nn.Module]) -> list[nn.Module]:
        """Returns those that are seen for the first time."""
        self._known = {key: entry for key, entry in self._known.items() if entry[0]() is not None}
        new = [module for module in modules if id(module) not in self._known]
        self._known |= {id(module): (weakref.ref(module), self._is_home(module)) for module in new}
        return new

    def _is_home(self, module: nn.Module) -> bool:
        return any(tensor.device == self.net._dispatcher.options.devices[0] for tensor in tensors_of(module))

    def holding_models(self, args: tuple, kwargs: dict[str, Any]) -> tuple[ParallelModule, tuple, dict[str, Any]]:
        """The same call as one of a net that holds the models among the arguments, so that a copy of it has them."""
        function, given = self._model.forward, dict(enumerate(args)) | kwargs
        modules = self._find_modules(named_arguments(function, args, kwargs))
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
        found = sys.modules.get(getattr(function, "__module__", ""))
        for name in getattr(function, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        if found is self:
            return function.__qualname__
        return _restore, (function, self.net._dispatcher.options)

    def __repr__(self) -> str:
        devices = ", ".join(map(str, self.net._dispatcher.options.devices))
        return f"ParallelFunction(devices=[{devices}], function={self._model.forward!r})"


def _is_movable(module: nn.Module) -> bool:
    """One that is parallel already has its own first device."""
    is_parallel = isinstance(module, ParallelModule) or in_place.net_of(module) is not None
    return not is_parallel and not any(tensor.is_meta for tensor in tensors_of(module))


def _mode(module: nn.Module) -> str:
    return "training" if module.training else "evaluation"


def _restore(function: Any, options: Any) -> ParallelFunction:
    return ParallelFunction(ParallelModule(Function(function), options), is_copy=True)
