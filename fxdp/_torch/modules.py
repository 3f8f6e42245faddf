"""The tables in which a module keeps its parts."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxdp._torch.names import declare

declare("torch._C.ParameterDict torch._C.ModuleDict")

_TABLES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set)))


def is_module_table(name: str) -> bool:
    """Whether the attribute ``name`` holds a module's parameters, buffers, children or hooks."""
    return name in _TABLES


def replace_children(module: nn.Module, children: dict[str, nn.Module]) -> None:
    """Unlike ``add_module``, it takes any names, and is one step for other threads."""
    vars(module)["_modules"] = children


def parts_of_module(module: nn.Module) -> list[nn.Module]:
    """What ``module.modules()`` gives, but breadth first and several times as fast."""
    found, seen = [module], {id(module)}
    for part in found:
        for _, child in part._modules.items():  # TorchScript's table has no ``values``
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def weights_of_module(module: nn.Module) -> list[Tensor]:
    """What ``module.parameters()`` gives, but in another order and several times as fast."""
    found = {id(own): own for part in parts_of_module(module) for _, own in part._parameters.items() if own is not None}
    return list(found.values())


def first_tensor_of(module: nn.Module) -> Tensor | None:
    """A parameter of ``module``, or else a buffer."""
    parts = parts_of_module(module) if module._modules else [module]
    for name in ("_parameters", "_buffers"):
        for part in parts:
            for _, tensor in getattr(part, name).items():
                if tensor is not None:
                    return tensor
    return None


def outline_of(module: nn.Module) -> list:
    """A list that changes when a part of ``module`` is replaced or moved, or gets a hook or a further attribute."""
    found: list = []
    for part in parts_of_module(module):
        found += id(part), len(vars(part)), *part._forward_hooks, *part._forward_pre_hooks
        for tensor in (*part._parameters.values(), *part._buffers.values()):
            found.append(None if tensor is None else tensor.device)
    return found


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> None:
    """Do what ``module.to`` does, with any function. A subclass's own version of this may not take ``recurse``."""
    if recurse or next(module.children(), None) is None:
        module._apply(convert)
    else:
        nn.Module._apply(module, convert, recurse=False)


def hooks_on(modules: Sequence[nn.Module]) -> list[tuple[nn.Module | None, Any]]:
    """The forward and backward hooks of these modules, each with its module. That is ``None`` for a global hook."""
    names = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    tables: list[tuple[Any, dict]] = [(None, getattr(torch.nn.modules.module, f"_global{name}")) for name in names]
    tables += [(module, table) for module in modules for name in names if (table := vars(module).get(name))]
    return [(module, hook) for module, table in tables for hook in table.values()]


def first_weight_of_script(module: Any) -> Tensor | None:
    """A parameter of the compiled module that is the ``owner`` of a ``ScriptMethod``, or of one within it."""
    own = (weight for _, weight in torch._C.ParameterDict(module).items())  # type: ignore[attr-defined]
    inner = (first_weight_of_script(child) for _, child in torch._C.ModuleDict(module).items())
    return next((weight for weight in itertools.chain(own, inner) if weight is not None), None)
