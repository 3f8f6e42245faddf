"""The functions that Dynamo traces. Each of their arguments is guarded."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.capture.observer import follow_batch_size, start_trace, take_messages


class NotTraced(Exception):
    """Dynamo is switched off for this call."""


class SkippedTraces:
    """Has an attribute named after each trace that is not to serve this call. Its guards then fail."""


def tie_batch_sizes(batch: list[tuple[Tensor, int]]) -> None:
    """Give all batch axes one symbol."""
    sizes = [tensor.size(axis) for tensor, axis in batch]
    for size in sizes[1:]:
        _torch.check(size == sizes[0])
    if sizes:
        follow_batch_size(sizes[0])


def apply_criterion(criterion: Any, output: Any, target: Any) -> Any:
    """Call the criterion. Its name in a node's stack marks the criterion."""
    return criterion(output, target)


def call_model(
    batch: list,
    hooks: str,
    skipped: SkippedTraces,
    prepared: Any,
    model: Any,
    args: tuple,
    kwargs: dict,
    criterion: Any,
    target: Any,
    keep: bool,
) -> tuple[Any, str, tuple]:
    """Call the model and the criterion.

    Returns the result, the name of the trace, and the values of the messages that it deferred.
    """
    if not torch.compiler.is_dynamo_compiling():  # the arguments may be blanks, or one shard that stands for all
        raise NotTraced
    trace, _ = start_trace(), prepared  # Dynamo drops an argument that the code never names
    # Dynamo does not guard global module hooks or the process group, so it is made to guard their description.
    if hooks != "unread" and not hasattr(skipped, trace):
        tie_batch_sizes(batch)
    result = model(*args, **kwargs)
    if criterion is not None:
        loss = apply_criterion(criterion, result, target)
        result = (loss, result) if keep else loss
    return result, trace, take_messages()


class ReplicaOutput(nn.Module):
    """Plays the model once the real one has run in the replica form, so that the criterion can be traced alone."""

    def forward(self, output: Any) -> Any:
        # The criterion gets copies, so that whatever it stores or returns is a result of the graph.
        return _copy_tensors(output)


def _copy_tensors(value: Any) -> Any:
    """Copy the tensors in a nested value. Plainer than `fxdp.tree`, which Dynamo cannot trace."""
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, (list, tuple)):
        items = [_copy_tensors(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        entries = {key: _copy_tensors(item) for key, item in value.items()}
        return type(value)(**entries) if dataclasses.is_dataclass(value) else type(value)(entries)
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: _copy_tensors(item) for name, item in vars(value).items()})  # type: ignore[operator, misc]
    if value is None or isinstance(value, (str, int, float)):
        return value
    raise TypeError("the output holds an object that cannot be copied in a graph")
