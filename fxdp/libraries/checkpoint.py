"""torch's ``checkpoint_sequential``, which Dynamo does not trace.

Replicas open such a model and spread its layers. A pipeline needs them in one graph, since each lies on one device.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from fxdp.declared.registry import replace


def _in_segments(functions: Any, segments: int, input: Any, use_reentrant: bool | None = None, **others: Any) -> Any:
    layers = list(functions.children() if isinstance(functions, nn.Sequential) else functions)
    if use_reentrant is None or others or not 0 < segments <= len(layers):  # torch warns or raises for most of these
        return NotImplemented
    length = len(layers) // segments
    for number in range(segments - 1):
        segment = functools.partial(_in_order, layers[number * length : (number + 1) * length])
        input = checkpoint(segment, input, use_reentrant=use_reentrant)
    return _in_order(layers[(segments - 1) * length :], input)


def _in_order(layers: Sequence[Callable], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


replace(checkpoint_sequential, _in_segments, is_for_pipelines=True)
