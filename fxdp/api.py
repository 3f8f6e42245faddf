"""`parallelize`, `parallelize_`, `release` and `report`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal, TypeVar, cast

from torch import nn

from fxdp import _torch, in_place
from fxdp.compat.parallel import DataParallel
from fxdp.devices.naming import DeviceLike, resolve_device, resolve_devices
from fxdp.errors import FxdpError
from fxdp.forms.pipeline.choice import as_pipeline, bring_together, redirect_device_map, refuse_offloading
from fxdp.forms.pipeline.places import way_back
from fxdp.function import ParallelFunction
from fxdp.model.function import Function, named_arguments, reached_modules
from fxdp.model.location import tensors_of
from fxdp.model.references import References
from fxdp.model.wrappers import refuse_inner_data_parallel, unwrap
from fxdp.module import ParallelModule
from fxdp.options import Options
from fxdp.reporting import Report

_Function = TypeVar("_Function", bound=Callable)
_Model = TypeVar("_Model", bound=nn.Module)
_STATED_TRUE: Any = object()


def _telling_stated_sync(function: _Function) -> _Function:
    """Pass `_STATED_TRUE` for a ``sync_batchnorm=True`` that the caller wrote, which the replica form heeds."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        return function(**given | ({"sync_batchnorm": _STATED_TRUE} if given.get("sync_batchnorm") else {}))

    return cast(_Function, call)


def _also_as_decorator(function: Callable[..., Any]) -> Callable[..., Any]:
    """Without its first argument, ``function`` returns a decorator that has the others."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if args or "model" in kwargs else functools.partial(call, **kwargs)

    return call


@_also_as_decorator
@_telling_stated_sync
def parallelize(
    model: nn.Module | Callable,
    devices: Sequence[DeviceLike] | None = None,
    criterion: Callable | None = None,
    target_key: str = "target",
    return_outputs: bool = False,
    example_inputs: tuple | Mapping[str, Any] | None = None,
    output_device: DeviceLike | None = None,
    dim: int = 0,
    in_dims: Mapping[str, Any] | None = None,
    out_dims: Any = None,
    shares: Sequence[float] | None = None,
    sync_batchnorm: bool = True,
    capture: Literal["auto", "graph", "eager"] = "auto",
    cuda_graphs: bool = True,
    compile: bool = False,
    max_graph_bytes: int | None = None,
    pad_value: Any = None,
    methods: Mapping[str, Mapping[str, Any]] | None = None,
    pipeline: bool | Literal["auto"] = "auto",
    microbatches: int | None = None,
) -> ParallelModule | ParallelFunction:
    """Spread each batch over ``devices``, with the result that ``model`` gives on one.

    Args:
        model: Any module. It keeps its own parameters, and moves to the first device unless it is pipelined. A
            ``torch.compile`` or ``nn.DataParallel`` around it is taken off; the latter's devices and ``dim`` are then
            the defaults. Or a function of a batch, which may use several models; ``@parallelize(devices=...)``
            decorates one.
        devices: Indices, names or devices; repeats and mixed types are allowed. By default every accelerator,
            else the CPU.
        criterion: Called as ``criterion(output, target)``, on each device as far as the loss allows.
        target_key: ``net(x, target=y)`` gives the loss, and ``net(x)`` the output.
        return_outputs: Have ``net(x, target=y)`` give ``(loss, output)``.
        example_inputs: Positional or keyword arguments to compile for now. The model is not run.
        output_device: Where results go, as plain tensors. By default they belong to the first device, and a large one
            stays in shards until it is read.
        dim: The axis of the inputs that holds the batch.
        in_dims: By argument name: its batch axis, ``None`` to pass it whole, ``"items"`` to split a list, or a
            function of the value and the shard sizes that returns the shards.
        out_dims: For the replica form, a prefix tree of the output that says how to join each part: an axis,
            ``"items"``, ``"sum"``, ``"mean"``, a function of the list of shards, or within the tree ``None`` for
            the first replica's value.
        shares: Relative shard sizes, one per device.
        sync_batchnorm: ``False`` has BatchNorm use each shard's own statistics. So does the replica form, unless this
            is passed as ``True``.
        capture: ``"graph"`` raises if the model cannot be captured; ``"eager"`` runs its code on each device, on
            one shard.
        cuda_graphs: Replay shapes that repeat as CUDA graphs.
        compile: Compile the model's layers with Inductor, once calls repeat.
        max_graph_bytes: The most memory that CUDA graphs may hold on one device; by default half of the device's.
        pad_value: For the replica form, what to append to outputs that are shorter on some replicas than on others:
            a number, or a prefix tree of the output.
        methods: For `ParallelModule.run`, by method: its own ``in_dims``, ``out_dims``, ``pad_value``, ``dim`` and
            ``capture``.
        pipeline: Keep each layer on one device, and pass the shards through all devices. ``"auto"`` does that for a
            model that lies on several of the devices, or does not fit the first. ``True`` has fxdp place any model.
        microbatches: How many shards a pipeline cuts the batch into. By default fxdp chooses, by the counted work.

    Raises:
        FxdpError: An option is wrong. The model is left as it was.
    """
    is_function = callable(model) and not isinstance(model, (nn.Module, type, ParallelFunction))
    model, wrapper = (Function(model), None) if is_function else unwrap(model)
    require_module(model, "parallelize")
    assert isinstance(model, nn.Module)
    is_output_stated = output_device is not None
    if wrapper is not None:
        dim = dim or getattr(wrapper, "dim", 0)  # without an accelerator it has none
        if devices is None and wrapper.device_ids:
            devices = wrapper.device_ids
            output_device = wrapper.output_device if output_device is None else output_device
    resolved = resolve_devices(devices)
    if len(set(resolved)) > 1:
        refuse_inner_data_parallel(model)
    options = Options(
        devices=resolved,
        criterion=criterion,
        target_key=target_key,
        return_outputs=return_outputs,
        output_device=resolved[0] if output_device is None else resolve_device(output_device, "output_device"),
        dim=dim,
        in_dims={} if in_dims is None else in_dims,
        out_dims="auto" if out_dims is None else out_dims,
        shares=[1] * len(resolved) if shares is None else shares,
        sync_batchnorm=bool(sync_batchnorm),
        is_sync_stated=sync_batchnorm is _STATED_TRUE,
        is_output_stated=is_output_stated,
        capture=capture,
        cuda_graphs=cuda_graphs,
        compile=compile,
        max_graph_bytes=max_graph_bytes,
        pad_value=pad_value,
        methods={} if methods is None else methods,
        pipeline=pipeline,
        microbatches=microbatches,
    )
    options.check(model)
    example = _example_call(example_inputs)
    if resolved[0].type != "cpu" and _thinks_it_is_on_the_cpu(model):
        options = dataclasses.replace(options, moved_from_cpu=True)
    go_back = way_back([] if example is None else _modules_of_call(model, criterion, *example))
    try:
        return _make_parallel(model, options, example, is_function)
    except BaseException:
        go_back()
        raise


def _modules_of_call(model: nn.Module, criterion: Any, args: tuple, kwargs: dict[str, Any]) -> list[nn.Module]:
    found = [model, criterion]
    if isinstance(model, Function):
        found += reached_modules(model.forward, named_arguments(model.forward, args, kwargs)).values()
    return [own for own in found if isinstance(own, nn.Module)]


def _make_parallel(model: nn.Module, options: Options, example: tuple | None, is_function: bool) -> Any:
    """Move or place the model, and compile for the example."""
    options = as_pipeline([] if is_function else [model], options) or options
    for module in (None if options.is_pipeline else model, options.criterion):
        if isinstance(module, nn.Module):
            module.to(options.devices[0])
            redirect_device_map(module, options.devices[0])
    net = ParallelModule(model, options)
    function = ParallelFunction(net) if is_function else None
    if example is not None:
        with function.reaching(*example) if function else nullcontext():
            net._dispatcher.prepare(*example)
    return function or net


def parallelize_(model: _Model, devices: Sequence[DeviceLike] | None = None, **options: Any) -> _Model:
    """Spread the calls of ``model`` itself over ``devices``, and those of its parts from its other methods.

    The model keeps its class, signature, ``state_dict`` and methods, and its copies and pickles are plain models.
    It moves to the first device. While it is anywhere else, it runs there alone. A ``torch.compile`` around
    it, whether added before or afterwards, means ``compile=True``.

    Args:
        options: Those of `parallelize`, but for ``criterion``.

    Returns:
        ``model``.

    Raises:
        FxdpError: An option is wrong. The model is left as it was.
    """
    require_module(model, "parallelize_")
    if unwrap(model)[1] is not None:
        raise FxdpError(f"parallelize_ was given a {type(model).__name__}. Pass the model inside it, and call that.")
    if options.get("criterion") is not None:
        raise FxdpError(
            "parallelize_ keeps the model's signature, so it takes no criterion. Compute the loss from the output, "
            "or use fxdp.parallelize(model, criterion=...)."
        )
    example, earlier = _example_call(options.pop("example_inputs", None)), _net_of(model)
    go_back = way_back([] if example is None else [model])
    in_place.install(net := parallelize(model, devices, **options))
    try:
        if example is not None:  # only now, since a trace does not outlast the hook that `install` adds
            net._dispatcher.prepare(*example)
    except BaseException:
        in_place.remove(net.module)
        go_back()
        if isinstance(earlier, ParallelModule):
            in_place.install(earlier)
        raise
    return model


def release(model: _Model) -> _Model:
    """Undo `parallelize_`, and free the other devices. A plain model is left alone.

    The model stays where it is, unless fxdp has placed its layers. Then it moves to the first device, or to the CPU if
    it does not fit there.
    """
    if not isinstance(model, nn.Module) or isinstance(model, ParallelModule):
        raise FxdpError(
            f"release needs a model that was given to fxdp.parallelize_, not a {type(model).__name__}. "
            "What fxdp.parallelize returned frees its devices when it is deleted."
        )
    net = _net_of(model)
    in_place.remove(_inside_compile(model))
    if isinstance(net, ParallelModule) and net._dispatcher.options.layout == "placed":
        bring_together(net.module, net._dispatcher.options.devices[0])
    return model


def as_call_of_net(subject: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, tuple, dict[str, Any]]:
    """A call of a parallel function, or of a model that is parallel in place, as one of a `ParallelModule`."""
    if inspect.ismethod(subject) and isinstance(subject.__func__, ParallelFunction):
        subject, args = subject.__func__, (subject.__self__, *args)
    if isinstance(subject, ParallelFunction):
        return subject.holding_models(args, kwargs)
    return _net_of(subject), args, kwargs


def _net_of(subject: Any) -> Any:
    net = in_place.net_of(_inside_compile(subject)) if isinstance(subject, nn.Module) else None
    return subject if net is None else net


def _inside_compile(model: nn.Module) -> nn.Module:
    return model if (original := _torch.compiled_original(model)) is None else _inside_compile(original)


def require_module(model: Any, function: str) -> None:
    if isinstance(model, type) and issubclass(model, nn.Module):
        raise FxdpError(f"{function} was given the class {model.__name__}. Pass an instance: {model.__name__}(...).")
    if isinstance(model, ParallelFunction):
        raise FxdpError(f"{function} was given a function that is parallel already. Pass its .__wrapped__ instead.")
    if not isinstance(model, nn.Module):
        raise FxdpError(
            f"{function} needs a torch.nn.Module, not a {type(model).__name__}. Pass the model itself. "
            "fxdp.parallelize also takes a function, as in fxdp.parallelize(step, devices=[0, 1])."
        )
    if isinstance(model, ParallelModule):
        raise FxdpError(f"{function} was given a module that is parallel already. Pass its .module instead.")
    refuse_offloading(model)
    if any(tensor.is_meta for tensor in tensors_of(model)):
        raise FxdpError(
            f"{function} was given a model on the meta device, which has no values. Load its weights first."
        )


def _example_call(example_inputs: Any) -> tuple[tuple, dict[str, Any]] | None:
    if not isinstance(example_inputs, (tuple, Mapping, type(None))):
        raise FxdpError(
            f"example_inputs is a {type(example_inputs).__name__}. Give a tuple of positional arguments, "
            "as in (x,), or a dict of keyword arguments."
        )
    if example_inputs is None:
        return None
    return (example_inputs, {}) if isinstance(example_inputs, tuple) else ((), dict(example_inputs))


def _thinks_it_is_on_the_cpu(model: nn.Module) -> bool:
    is_there = all(parameter.is_cpu for parameter in model.parameters())
    return is_there and {str(device) for _, device in References(model).stored_devices} == {"cpu"}


def report(net: nn.Module | ParallelFunction) -> Report:
    """What fxdp did for the latest call of ``net``; before any call, what it found in the model."""
    if isinstance(net, DataParallel):
        if not net.device_ids:
            raise FxdpError("Without an accelerator fxdp.DataParallel only calls its module, so it has no report.")
        return net.dispatcher().report()
    if isinstance(function := getattr(net, "__func__", net), ParallelFunction):
        return function.report()
    if not isinstance(net := _net_of(net), ParallelModule):
        raise FxdpError(
            "report needs a net from fxdp.parallelize or fxdp.DataParallel, or a model after fxdp.parallelize_, "
            f"not a {type(net).__name__}."
        )
    return net._dispatcher.report()
