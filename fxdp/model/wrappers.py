"""Models and checkpoints that come wrapped by ``torch.compile`` or ``nn.DataParallel``."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

from torch import nn

from fxdp import _torch
from fxdp.errors import FxdpError

_WRAPPED_AS = ("module", _torch.COMPILED_MODULE)
_STEPS = ("__call__", "forward", "scatter", "replicate", "parallel_apply", "gather")
_PLAIN_CLASSES = {("torch", "Module"), ("torch", "DataParallel"), ("fxdp", "DataParallel")}


def unwrap(model: Any) -> tuple[Any, nn.DataParallel | None]:
    """The model inside any wrappers, and the outermost ``DataParallel`` among them. Nothing is changed."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise FxdpError(
            "The model is wrapped in DistributedDataParallel, which belongs outside: "
            "DistributedDataParallel(fxdp.parallelize(model, local_devices))."
        )
    if isinstance(model, nn.DataParallel):
        _require_plain(model, "module", [name for name in _STEPS if _overrides(model, name)])
        return unwrap(model.module)[0], model
    if (original := _torch.compiled_original(model)) is not None:
        _require_plain(model, _torch.COMPILED_MODULE, [])
        return unwrap(original)
    return model, None


def _overrides(wrapper: nn.DataParallel, name: str) -> bool:
    owner = next(kind for kind in type(wrapper).__mro__ if name in vars(kind))
    return name in vars(wrapper) or (owner.__module__.partition(".")[0], owner.__name__) not in _PLAIN_CLASSES


def _require_plain(wrapper: nn.Module, inner: str, overridden: list[str]) -> None:
    members = chain(wrapper.named_children(), wrapper.named_parameters(recurse=False), wrapper.named_buffers("", False))
    own = overridden + [name for name, _ in members if name != inner] + ["hooks"] * bool(_torch.call_hooks(wrapper))
    if own:
        keep = ", or derive the class from fxdp.DataParallel" if overridden else ""
        raise FxdpError(
            f"The model is wrapped in a {type(wrapper).__name__} with its own {', '.join(own)}, which unwrapping "
            f"would drop. Move that into the model and pass the wrapper's .{inner}{keep}."
        )


def refuse_inner_data_parallel(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, nn.DataParallel) and module.device_ids:
            raise FxdpError(
                f"The model's {path} is a {type(module).__name__}, which would spread each shard over the devices "
                "again. Put its .module in its place."
            )


def without_wrapper_prefix(state: Any, model: nn.Module, prefix: str = "") -> Any:
    """``state`` as the bare ``model`` at ``prefix`` would have saved it; ``state`` itself if it is that already."""
    if not isinstance(state, Mapping):
        return state
    keys = [key.removeprefix(prefix) for key in map(str, state) if key.startswith(prefix)]
    if not (wrapping := _wrapping(keys, model)):
        return state

    def bare(key: str) -> str:
        return prefix + key.removeprefix(prefix + wrapping) if key.startswith(prefix + wrapping) else key

    renamed: Any = OrderedDict((bare(key), value) for key, value in state.items())
    if metadata := getattr(state, _torch.STATE_VERSIONS, None):
        inside = (path for path in metadata if f"{path}.".startswith(prefix + wrapping))
        setattr(renamed, _torch.STATE_VERSIONS, {bare(f"{path}.")[:-1]: metadata[path] for path in inside})
    return renamed


def _wrapping(keys: Collection[str], model: nn.Module) -> str:
    """The wrappers' names with which all ``keys`` start. The model may have a child of such a name itself."""
    choices = [""]
    while keys and (name := _common_wrapper(keys, choices[-1])):
        choices.append(f"{choices[-1]}{name}.")
    if len(choices) == 1 or not any(name in _WRAPPED_AS for name, _ in model.named_children()):
        return choices[-1]
    tensors = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    known = {name for name, _ in tensors}
    return max(choices, key=lambda choice: sum(key.removeprefix(choice) in known for key in keys))


def _common_wrapper(keys: Collection[str], start: str) -> str | None:
    return next((name for name in _WRAPPED_AS if all(key.startswith(f"{start}{name}.") for key in keys)), None)
