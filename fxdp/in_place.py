"""Models that are parallel in place: their own calls, and those of their parts, go to a parallel module.

A module is known by its identity, so that no copy of it can be taken for the original.
"""

import functools
import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.nn.modules.module import register_module_module_registration_hook

from fxdp import _torch
from fxdp.errors import FxdpError
from fxdp.forms.graph import recomputation
from fxdp.forms.islands.interception import OutsideScope, stop_watching, watch_calls
from fxdp.model.exporting import is_exporting
from fxdp.model.function import named_arguments, reached_modules
from fxdp.model.location import other_device
from fxdp.module import ParallelModule
from fxdp.reporting.outcome import Warnings

_TORCH = os.path.dirname(torch.__file__) + os.sep
_length: Callable[[Any], int] = nn.ModuleList.__len__  # counts the children, whatever a subclass's own does


class InPlace(_torch.Attachment):
    """What `parallelize_` leaves with a model. The model owns it, so both are collected together."""

    def __init__(self, net: ParallelModule) -> None:
        self.net = net
        self._warnings, self._is_away = Warnings(), False
        self._lists: list[tuple[weakref.ref, int]] = []

    @functools.cached_property
    def parts(self) -> weakref.WeakValueDictionary[int, nn.Module]:
        modules = list(self.net.module.modules())
        lists = (module for module in modules if isinstance(module, (nn.ModuleList, nn.Sequential)))
        self._lists = [(weakref.ref(module), _length(module)) for module in lists]
        return weakref.WeakValueDictionary({id(module): module for module in modules})

    def has_part(self, module: nn.Module) -> bool:
        """A list's ``insert`` calls no registration hook, so its length has to tell."""
        if self.parts.get(id(module)) is module:
            return True
        if all((found := reference()) is None or _length(found) == length for reference, length in self._lists):
            return False
        vars(self).pop("parts", None)
        return self.parts.get(id(module)) is module

    def forget_parts_below(self, parent: nn.Module) -> None:
        if id(parent) in vars(self).get("parts", ()):
            vars(self).pop("parts", None)

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Runs in place of the ``__call__`` of the model or of one of its parts."""
        if not self._spreads(module, (*args, *kwargs.values())):
            return _call_plainly(module, args, kwargs)
        if _torch.is_compiled(self.compiled):  # after ``model.compile()``
            self.net._start_compiling()
        dispatcher, is_model = self.net._dispatcher, module is self.net.module
        # Within a method such as ``generate`` the model is one part among others, and is spread only if that pays.
        is_whole = is_model and (dispatcher.options.capture != "auto" or not _is_called_by_own_method(module))
        if _torch.is_in_backward():  # a checkpoint runs its block again, which must go as it went in forward
            is_whole = recomputation.recall((self, id(module)))
            if is_whole is recomputation.UNRECORDED:
                is_whole = is_model and _torch.saved_tensor_hooks() is None  # the reentrant kind keeps no record
                if not is_whole:
                    return _call_plainly(module, args, kwargs)
        recomputation.record((self, id(module)), is_whole)
        if is_whole and type(module).__call__ is nn.Module.__call__:  # any other ``__call__`` has run already
            return dispatcher.call(args, kwargs)
        if dispatcher.has_work(module, kwargs):
            return dispatcher.call_part(module, args, kwargs)
        return _call_plainly(module, args, kwargs)

    def serves(self, module: nn.Module) -> bool:
        """Whether a call of ``module`` would be spread, if it ran as plain Python.

        Dynamo follows a module's ``forward`` without calling the module, so fxdp would never see a compiled call.
        """
        devices = self.net._dispatcher.options.devices
        is_related = self.has_part(module) or self._lies_in(module)
        return is_related and len(devices) > 1 and not other_device(self.net.module, devices[0])

    def _lies_in(self, holder: nn.Module) -> bool:
        return any(module is self.net.module for module in holder.modules())

    def handler_of_compiled(self, wrapper: nn.Module, original: nn.Module) -> Callable | None:
        """What runs in place of a ``torch.compile`` around ``original``, which then means ``compile=True``."""
        if not self.serves(original):
            return None
        if self._lies_in(original) and _torch.is_compiled(wrapper):
            self.net._start_compiling()
        return _torch.call_past_compile(wrapper)

    def _spreads(self, module: nn.Module, arguments: tuple) -> bool:
        options = self.net._dispatcher.options
        if is_exporting() or any(isinstance(argument, fx.Proxy) for argument in arguments):
            return False
        if _torch.is_transforming() and not options.moves_operands:  # a placed model cannot run without fxdp
            return False
        home = options.devices[0]
        if (device := other_device(module, home)) is None or (options.is_pipeline and device in options.devices):
            self._is_away = False
            return True
        if not self._is_away and other_device(self.net.module, home):
            self._is_away = True
            self.net._free_devices()
            if device.type == home.type:
                self._warnings.once(
                    "moved",
                    f"The model has moved to {device} and runs there alone, as its first device is {home}. Move it "
                    f"back, or call fxdp.parallelize_ again with {device} first.",
                )
        if module is self.net.module:
            self.net._dispatcher.count_call_elsewhere(device)
        return False


def _call_plainly(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    with OutsideScope():
        return _torch.call_without_dispatch(module, *args, **kwargs)


def _is_called_by_own_method(model: nn.Module) -> bool:
    """Never within a reentrant checkpoint, whose second run could not tell."""
    if _torch.enclosing_functions():
        return False
    frame = inspect.currentframe()
    while frame and (frame.f_code.co_filename.startswith((_TORCH, __file__)) or frame.f_code.co_name == "__call__"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_varnames[:1] == ("self",) and _defines(model, frame.f_code)


def _defines(model: nn.Module, code: Any) -> bool:
    methods = (vars(kind).get(code.co_name) for kind in type(model).__mro__)
    return any(getattr(inspect.unwrap(method), "__code__", None) is code for method in methods if callable(method))


class _Models:
    """All that are parallel in place. Calls of modules are watched only while there is one."""

    def __init__(self) -> None:
        self._living: list[weakref.ref[InPlace]] = []
        self._registration_hook: Any = None

    def living(self) -> list[InPlace]:
        return [found for reference in self._living if (found := reference()) is not None]

    def keep(self, living: list[InPlace]) -> None:
        self._living = list(map(weakref.ref, living))
        if living and self._registration_hook is None:
            self._registration_hook = register_module_module_registration_hook(self._note_new_child)
            watch_calls(self._handler_of, self._is_spread)
        elif not living and self._registration_hook is not None:
            hook, self._registration_hook = self._registration_hook, None
            hook.remove()
            stop_watching(self._handler_of)

    def _note_new_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if not torch.compiler.is_dynamo_compiling():
            for own in self.living():
                own.forget_parts_below(parent)

    def _is_spread(self, function: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
        """Whether a compiled function reaches one of the models. fxdp's own tracer is such a function too."""
        if str(getattr(function, "__module__", "")).startswith("fxdp.") or is_exporting():
            return False
        reached = reached_modules(function, named_arguments(function, args, kwargs)).values()
        return any(own.serves(module) for own in self.living() for module in reached)

    def _handler_of(self, module: nn.Module) -> Callable | None:
        if not (living := self.living()):  # not in a finalizer, which could change nn.Module in the middle of a trace
            self.keep([])
        elif (own := _own(module)) is not None:
            return functools.partial(own.call, module)
        elif (original := _torch.compiled_original(module)) is not None:
            if handlers := [handler for own in living if (handler := own.handler_of_compiled(module, original))]:
                return handlers[0]
        elif _torch.is_stock_replica(module) and _torch.Attachment.of(module) in living:
            raise FxdpError(
                f"nn.DataParallel is replicating a {type(module).__name__} that fxdp.parallelize_ spreads already. "
                "Call the model without it. If transformers' Trainer added it, write "
                "Trainer = fxdp.parallel_trainer(Trainer) in place of fxdp.parallelize_."
            )
        for own in reversed(living):
            if own.has_part(module):
                return functools.partial(own.call, module)
        return None


_MODELS = _Models()


def _own(model: nn.Module) -> InPlace | None:
    found = _torch.Attachment.of(model)
    return found if isinstance(found, InPlace) and hasattr(found, "net") and found.net.module is model else None


def net_of(model: nn.Module) -> ParallelModule | None:
    """The parallel module that serves ``model``, if that is parallel in place."""
    return None if (own := _own(model)) is None else own.net


def install(net: ParallelModule) -> None:
    """Have ``net`` serve the calls of its model, in place of any earlier one."""
    remove(net.module)
    (own := InPlace(net)).attach(net.module)
    _MODELS.keep([*_MODELS.living(), own])


def remove(model: nn.Module) -> None:
    if (own := _own(model)) is not None:
        _MODELS.keep([other for other in _MODELS.living() if other is not own])
        own.detach(model)
        del own.net  # a shallow copy of the model may keep the attachment
