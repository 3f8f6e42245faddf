"""The tables in which a module keeps its parts."""

from torch import nn

_TABLES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set)))


def is_module_table(name: str) -> bool:
    """Whether the attribute ``name`` holds a module's parameters, buffers, children or hooks."""
    return name in _TABLES


def replace_children(module: nn.Module, children: dict[str, nn.Module]) -> None:
    """Unlike ``add_module``, it takes any names, and is one step for other threads."""
    vars(module)["_modules"] = children
