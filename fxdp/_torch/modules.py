"""The tables in which a module keeps its parts."""

from collections.abc import Callable

from torch import Tensor, nn

_TABLES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set)))


def is_module_table(name: str) -> bool:
    """Whether the attribute ``name`` holds a module's parameters, buffers, children or hooks."""
    return name in _TABLES


def replace_children(module: nn.Module, children: dict[str, nn.Module]) -> None:
    """Unlike ``add_module``, it takes any names, and is one step for other threads."""
    vars(module)["_modules"] = children


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> None:
    """Do what ``module.to`` does, with any function. A subclass's own version of this may not take ``recurse``."""
    if recurse or next(module.children(), None) is None:
        module._apply(convert)
    else:
        nn.Module._apply(module, convert, recurse=False)
