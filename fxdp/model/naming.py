"""The name by which the user knows a model, a method or a function."""

import functools
from typing import Any

from torch import nn

from fxdp.model.function import Function
from fxdp.model.method import Method


@functools.singledispatch
def display_name(model: Any) -> str:
    """The class of a module, or the name of a function. A module that only plays another registers its own rule."""
    return type(model).__name__ if isinstance(model, nn.Module) else getattr(model, "__name__", type(model).__name__)


@display_name.register
def _(model: Method) -> str:
    return f"{display_name(model.model)}.{model.path}"


@display_name.register
def _(model: Function) -> str:
    return display_name(model.forward)
