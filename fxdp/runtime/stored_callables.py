"""Pickling the functions and operators that pickle cannot name, such as ``F.max_pool2d`` and ``torch.ops.aten.add``.

Stored files refer to `find`, so it must stay in this module.
"""

import copy
import importlib
import pickle
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxdp import _torch
from fxdp.errors import FxdpError
from fxdp.runtime.modes import InMode


class StoredAs:
    """Is pickled as a call of ``function``, whose result takes its place when the pickle is loaded."""

    def __init__(self, function: Callable, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple:
        return self._call


def storable(value: Any) -> Any:
    """``value``, or a stand-in if pickle would look for it under a wrong name.

    A callable that has no name at all, such as a local function, is left to the pickler and its error.
    """
    if isinstance(value, InMode):
        value = copy.copy(value)
        value.function = storable(value.function)
        return value
    if isinstance(value, torch.memory_format):  # the protocol of torch.save cannot name one either
        return StoredAs(find, str(value).replace(".", ":"), "torch")
    if not callable(value) or isinstance(value, torch.nn.Module):
        return value
    if isinstance(value, _torch.OpOverload) or hasattr(type(value), "overloads"):
        namespace = str(value).partition(".")[0]  # importing the package of that name registers the operator
        return StoredAs(find, f"torch:ops.{value}", namespace if namespace in sys.modules else "torch")
    try:
        pickle.dumps(value, torch.serialization.DEFAULT_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        if name := next(_names_of(value), None):
            return StoredAs(find, name, name.partition(":")[0])
    return value


def _names_of(function: Any) -> Iterator[str]:
    """Yield ``module:path`` for each place that holds ``function``, its own module first."""
    yield from (f"torch:Tensor.{name}" for name, value in vars(torch.Tensor).items() if value is function)
    modules = sys.modules.copy()
    for module in (getattr(function, "__module__", None), *sorted(modules, key=len)):
        members = getattr(modules.get(module or ""), "__dict__", {})
        yield from (f"{module}:{name}" for name, value in list(members.items()) if value is function)


def find(name: str, package: str) -> Any:
    """The object that was stored as ``name``, and that ``package`` defines."""
    try:
        importlib.import_module(package)
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise FxdpError(
            f"This lowered module calls {name.replace(':', '.')}, which this process does not have. Import the code "
            "that defines it before you load the module."
        ) from error
