"""Noticing an operator that would raise because its operands lie on different devices.

Fake tensors raise for most. But they let a convolution, a recurrent layer or an embedding take a batch on the CPU, and
that error is how fxdp learns that a model does not move its batch.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxdp import _torch
from fxdp._torch import TracedCall, Variable
from fxdp.devices.links import send

# These may take tensors on several devices, as indices, lengths, or a pattern for a shape or a type.
_MAY_MIX = frozenset(
    """
    to type_as copy_ view_as reshape_as expand_as resize_as_ is_same_size result_type new_tensor
    __getitem__ __setitem__ index_put index_put_ tensor_split ctc_loss _pack_padded_sequence _pad_packed_sequence
    broadcast_tensors atleast_1d atleast_2d atleast_3d
    """.split()  # noqa: SIM905
)


def mixes_devices(call: TracedCall) -> bool:
    module = getattr(call.function, "__module__", None) or ""
    is_function = module == "torch.nn.functional" or (module.startswith("torch") and inspect.isbuiltin(call.function))
    is_method = call.receiver is not None and isinstance(_torch.example_of(call.receiver), Tensor)
    if not (is_function or is_method) or call.name in _MAY_MIX or call.name.startswith("_foreach_"):
        return False
    operands = [*call.args, *call.kwargs.values(), *[call.receiver] * is_method]
    tensors = (tensor for operand in operands for tensor in _torch.tensors_of(operand))
    return len({tensor.device for tensor in tensors if tensor.dim() and not tensor.is_meta}) > 1


def cross_entropy_loss(*settings: Any, **named: Any) -> Callable:
    """Is traced in place of making an ``nn.CrossEntropyLoss``, whose calls Dynamo would hide from a `Redirect`."""
    return lambda input, target: F.cross_entropy(input, target, *settings, **named)


def brought_to(call: TracedCall, value: Variable, device: torch.device) -> Variable:
    """A tensor, or a tuple of them, on ``device`` if it lies on another accelerator.

    It is for the operands of a node that fxdp adds itself, which no `Redirect` gets to see.
    """
    if (items := _torch.items_of(value)) is not None:
        return _torch.tuple_of([brought_to(call, item, device) for item in items])
    own = _torch.example_of(value)
    is_away = isinstance(own, Tensor) and own.device != device and not {own.device.type, device.type} & {"cpu", "meta"}
    return call.add_node(send, value, call.constant(device)) if is_away else value
