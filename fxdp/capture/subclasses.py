"""Tensor subclasses whose ``__torch_function__`` Dynamo cannot trace, such as those that carry an image's metadata.

Dynamo is shown plain tensors in their place. That holds only while the model cannot tell the difference, so the trace
ends where the model asks. `SubclassReplay` then finds the class and the metadata of each result.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, fx

from fxdp import _torch
from fxdp._torch import TracedCall, Variable, Wrapper


def has_only_metadata(kind: type) -> bool:
    """Whether ``kind`` is a tensor subclass with its own ``__torch_function__``, plain memory and a ``__dict__``."""
    if not issubclass(kind, Tensor) or issubclass(kind, torch.nn.Parameter):
        return False
    own = {name for base in kind.__mro__ if base not in Tensor.__mro__ for name in vars(base)}
    return "__torch_function__" in own and not own & {"__torch_dispatch__", "__slots__"}


class HiddenSubclasses:
    """The tensors of one trace that Dynamo takes for plain ones.

    Attributes:
        seen: The subclasses that the trace has met, hidden or not.
        inputs: The hidden tensors' nodes in the graph.
    """

    def __init__(self, kinds: frozenset[type]) -> None:
        self._kinds = kinds
        self.seen: set[type] = set()
        self.inputs: set[fx.Node | None] = set()

    def stand_in(self, value: Any, wrap: Wrapper) -> Variable:
        """What the trace uses for an existing object."""
        if has_only_metadata(type(value)):
            self.seen.add(type(value))
        if type(value) not in self._kinds:
            return wrap.as_usual()
        self.inputs.add(_torch.node_of(variable := wrap.as_plain_tensor()))
        return variable

    def is_revealed_by_attribute(self, owner: Variable, name: Any) -> bool:
        """Whether reading this attribute would tell a hidden tensor from a plain one. Methods are replayed."""
        if not self.inputs:
            return False
        plain = inspect.getattr_static(Tensor, name, None)
        own = (inspect.getattr_static(kind, name, None) for kind in self._kinds)
        is_same = plain is not None and all(found is plain or inspect.isfunction(found) for found in own)
        return (name == "__class__" or not is_same) and self._may_be_hidden(owner)

    def is_revealed_by(self, call: TracedCall) -> bool:
        """Whether the result of ``call`` would tell a hidden tensor from a plain one."""
        function, args = call.function, call.args
        if not self.inputs:
            return False
        if any(function is other for other in (getattr, hasattr, setattr, delattr)):
            return self.is_revealed_by_attribute(args[0], _torch.constant_value(args[1]))
        if function is isinstance or function is torch.jit.isinstance:
            is_told = (kind for kind in self._kinds if issubclass(kind, _classes_in(args[1])))
            return self._may_be_hidden(args[0]) and any(is_told) and not issubclass(Tensor, _classes_in(args[1]))
        if call.name.startswith("has_torch_function"):
            return any(self._may_be_hidden(item) for arg in args for item in _torch.items_of(arg) or [arg])
        return (function is type or function is vars) and any(map(self._may_be_hidden, args))

    def _may_be_hidden(self, variable: Variable) -> bool:
        """Whether ``variable`` is a tensor that is computed from a hidden one."""
        pending = {_torch.node_of(variable)} if isinstance(_torch.example_of(variable), Tensor) else set()
        visited: set[Any] = set()
        while pending and self.inputs.isdisjoint(pending):
            visited |= pending
            pending = {source for node in pending for source in node.all_input_nodes} - visited  # type: ignore[union-attr]
        return bool(pending)


def _classes_in(variable: Variable) -> Any:
    """The second argument of ``isinstance``."""
    if (items := _torch.items_of(variable)) is not None:
        return tuple(map(_classes_in, items))
    return _torch.python_object(variable)
