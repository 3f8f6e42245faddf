"""The module that `parallelize` returns."""

import copy
import dataclasses
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import MethodType
from typing import Any, NoReturn, Self

import torch
from torch import fx, nn

from fxdp import _torch, tree
from fxdp.devices.naming import CPU, accelerators, as_current
from fxdp.dispatch import Dispatcher, dispatcher_for
from fxdp.errors import FxdpError
from fxdp.forms.pipeline.places import KeepPlaces, remember_places, restore_places
from fxdp.model.exporting import cannot_export, is_called_from, is_exporting, is_listed_by_symbolic_trace
from fxdp.model.location import other_device
from fxdp.model.method import follow
from fxdp.model.wrappers import without_wrapper_prefix
from fxdp.options import Options

PICKLE_VERSION = 1

# These read through to the model, so that both always agree.
_MODEL_STATE = ("training", *_torch.MODULE_TABLES)

# The model may override these, so its own are called.
_MODEL_METHODS = """
    add_module apply buffers children eval get_buffer get_extra_state get_parameter named_buffers
    named_children named_parameters parameters register_buffer register_load_state_dict_post_hook
    register_load_state_dict_pre_hook register_module register_parameter register_state_dict_post_hook
    register_state_dict_pre_hook requires_grad_ set_extra_state set_submodule share_memory state_dict train zero_grad
"""
_CONVERSIONS = "bfloat16 cpu cuda double float half to type xpu"


class ParallelModule(fx.GraphModule):
    """A model whose calls are spread over several devices.

    ``graph`` and ``code`` are those of the program that served the latest call. Parameters, ``state_dict`` keys,
    attributes and methods are those of ``module``, the user's model.
    """

    module: nn.Module
    _dispatcher: Dispatcher
    _lineno_map = None  # torch.compile reads it from every GraphModule; this forward is not generated

    def __new__(cls, *args: Any) -> Self:
        # GraphModule makes a subclass per instance to hold a generated forward; here the programs do that.
        return object.__new__(cls)

    def __init__(self, model: nn.Module, options: Options) -> None:
        own = {name: value for name, value in vars(nn.Module()).items() if not _is_model_state(name)}
        vars(self).update(own, module=model, meta={}, _dispatcher=dispatcher_for(model, options))
        if options.layout == "placed":
            remember_places(model)  # it may be a copy

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_exporting() or self._stays_on_the_cpu(args, kwargs):
            return self._call_plainly(args, kwargs)
        return self._dispatcher.call(args, kwargs)

    def _stays_on_the_cpu(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        """Whether the model has been moved to the CPU, and the batch is there too. Such a call is counted."""
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._stays_on_the_cpu)(args, kwargs)
        is_there = other_device(self.module, self._dispatcher.options.devices[0]) == CPU
        if stays := is_there and all(tensor.is_cpu for tensor in tree.tensors((args, kwargs))):
            self._dispatcher.count_call_elsewhere(CPU)
        return stays

    def _call_plainly(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        options = self._dispatcher.options
        if options.criterion is None or options.target_key not in kwargs:
            return self.module(*args, **kwargs)
        target = kwargs.pop(options.target_key)
        output = self.module(*args, **kwargs)
        loss = options.criterion(output, target)
        return options.result_of(loss, output)

    def _free_devices(self) -> None:
        """Drop the programs, with the copies of the weights and the CUDA graphs that they hold."""
        vars(self)["_dispatcher"] = self._dispatcher.renewed()

    def _start_compiling(self) -> None:
        """Go on as with ``compile=True``, unless the replica form has been asked for, which is never compiled."""
        options = self._dispatcher.options
        if not options.compile and options.capture != "eager":
            self._use(dataclasses.replace(options, compile=True))

    def _use(self, options: Options) -> None:
        """Go on with other options."""
        vars(self)["_dispatcher"] = dispatcher_for(self.module, options)

    def run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call another method of the model in parallel, as in ``net.run("encode", x)``.

        ``method`` may be a dotted path to a submodule or to one of its methods. Its options are those under its name
        in ``parallelize(methods=...)``.
        """
        if is_exporting():
            return follow(self.module, method)(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():  # the user's own torch.compile must not trace fxdp
            return torch.compiler.disable(self.run)(method, *args, **kwargs)
        dispatcher = self._dispatcher.of_method(method)
        if self._stays_on_the_cpu(args, kwargs):
            return follow(self.module, method)(*args, **kwargs)
        return dispatcher.call(args, kwargs)

    @property  # type: ignore[misc]
    def graph(self) -> fx.Graph:
        if is_called_from("torch.onnx."):  # with ``dynamo=False`` it would take this for a graph of TorchScript
            raise AttributeError("graph")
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
        if name == "module":
            raise FxdpError("net.module cannot be replaced. Call fxdp.parallelize on the new model instead.")
        if name in ("graph", "code", "run"):
            raise FxdpError(f"net.{name} cannot be replaced. To set the model's, write net.module.{name} = ...")
        # Libraries such as accelerate replace ``forward`` by a wrapper that calls the old one.
        if name in vars(self) or name in ("forward", _torch.COMPILED_CALL):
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

    def __bool__(self) -> bool:
        return bool(self.module)

    def modules(self, /, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
        """The model's. ``nn.DataParallel`` would replicate these, and so run without fxdp."""
        if not torch.compiler.is_dynamo_compiling() and sys._getframe(1).f_code is nn.parallel.replicate.__code__:
            raise FxdpError(
                "nn.DataParallel is replicating a module that is parallel already. Call the module without it. If "
                "transformers' Trainer added it, give the plain model to fxdp.parallel_trainer(Trainer)."
            )
        return self.module.modules(*args, **kwargs)

    def named_modules(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's. ``torch.export`` begins with these, and would go on to run ``graph`` in place of ``forward``."""
        if is_called_from("torch.export."):
            raise cannot_export("torch.export, which the ONNX exporter also uses,")
        if is_listed_by_symbolic_trace():
            raise cannot_export("fx.symbolic_trace")
        return self.module.named_modules(*args, **kwargs)

    def __prepare_scriptable__(self) -> NoReturn:
        """TorchScript could be given the model here, but would then take the net out of any module that holds it."""
        raise cannot_export("torch.jit.script")

    def get_submodule(self, target: str) -> nn.Module:
        try:
            return self.module.get_submodule(target)
        except AttributeError:
            return super().get_submodule(target)  # a part of the program

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Also takes the keys that ``nn.DataParallel``, DDP and ``torch.compile`` write."""
        return self.module.load_state_dict(without_wrapper_prefix(state_dict, self.module), *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:  # type: ignore[override]
        """Called by a module that holds this one. It goes on to the children with the same dict."""
        if (renamed := without_wrapper_prefix(state_dict, self.module, prefix)) is not state_dict:
            state_dict.clear()
            state_dict.update(renamed)
        self.module._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable, recurse: bool = True) -> Self:
        return self._convert(lambda module: module._apply(fn, recurse))

    def _convert(self, change: Callable[[nn.Module], Any]) -> Self:
        """Convert the model and the criterion, unless that would take them to an accelerator but the first.

        For a model that fxdp has placed, the first device stands for all of its devices.
        """
        options, probe = self._dispatcher.options, nn.Module()
        home = options.devices[0]
        start = CPU if other_device(self.module, home) == CPU else home
        if start != CPU:
            options.require_devices()
        probe.register_buffer("weight", torch.empty(0, device=start))
        with as_current(home if home in accelerators() else CPU):  # so that a plain "cuda" means that device
            change(probe)
            if (moved := probe.get_buffer("weight").device) not in (home, CPU):
                options.require_devices()
                raise FxdpError(
                    f"This module keeps its weights on {home}, its first device, and cannot move to {moved}. "
                    "Move net.module to use the model alone, or parallelize it again with other devices."
                )
            keeps_places = options.layout == "placed" and moved == home
            if keeps_places and start == CPU:
                restore_places(self.module)
            with KeepPlaces(options.devices) if keeps_places else nullcontext():
                change(self.module)
            if isinstance(options.criterion, nn.Module):
                change(options.criterion)
        if moved == CPU != start:
            self._free_devices()
        return self

    def __reduce__(self) -> tuple:
        """Programs are not stored: they are compiled again at the first call."""
        return _restore, (PICKLE_VERSION, self.module, vars(self._dispatcher.options)), _torch.call_hooks(self) or None

    def __setstate__(self, hooks: dict[str, Any]) -> None:
        vars(self).update(hooks)

    def __copy__(self) -> Self:
        other = type(self)(self.module, self._dispatcher.options)
        other.__setstate__(_torch.call_hooks(self))
        return other

    def __deepcopy__(self, memo: dict) -> Self:
        other = memo[id(self)] = type(self)(*copy.deepcopy((self.module, self._dispatcher.options), memo))
        other.__setstate__(copy.deepcopy(_torch.call_hooks(self), memo))
        return other

    def __repr__(self) -> str:
        devices = ", ".join(map(str, self._dispatcher.options.devices))
        return f"ParallelModule(devices=[{devices}], module={self.module!r})"

    __str__ = __repr__


def _is_model_state(name: str) -> bool:
    return name in _MODEL_STATE or "state_dict" in name  # the tables of checkpoint hooks


def _model_method(name: str) -> Callable:
    """Where the model's method returns the model, this returns the net."""

    def method(self: ParallelModule, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.module, name)(*args, **kwargs)
        return self if result is self.module else result

    return method


def _conversion(name: str) -> property:
    def convert(self: ParallelModule, /, *args: Any, **kwargs: Any) -> Any:
        return self._convert(operator.methodcaller(name, *args, **kwargs))

    def get(self: ParallelModule) -> Any:
        found = getattr(self.module, name)  # a model may have a setting of this name, such as ``self.cuda = True``
        return MethodType(convert, self) if callable(found) else found

    return property(get)


def _container_method(function: Callable) -> Callable:
    return lambda self, *args: function(self.module, *args)


for _name in _MODEL_METHODS.split():
    setattr(ParallelModule, _name, _model_method(_name))
for _name in _CONVERSIONS.split():
    setattr(ParallelModule, _name, _conversion(_name))
for _function in (len, iter, reversed, operator.contains, operator.getitem, operator.setitem, operator.delitem):
    setattr(ParallelModule, f"__{_function.__name__}__", _container_method(_function))


def _restore(version: int, model: nn.Module, options: dict[str, Any]) -> ParallelModule:
    if version > PICKLE_VERSION:
        raise FxdpError(f"This module was saved by a later fxdp (format {version}). Upgrade fxdp to load it.")
    return ParallelModule(model, Options(**options))
