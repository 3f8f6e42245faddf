"""LSTM, GRU and RNN layers as one node of a graph at any sequence length, and on packed sequences.

Dropout between the layers is applied here and not by cuDNN, so it follows each replica's seed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxdp import _torch
from fxdp.devices.naming import CPU, Autocast, as_current, is_autocasting
from fxdp.devices.randomness import draw_seeds, seeded
from fxdp.runtime.blame import as_replica
from fxdp.runtime.copies.refresh import call_on_copies
from fxdp.runtime.shards import Split

_LAYERS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def is_layer_function(function: Any) -> bool:
    return any(function is layer for layer in _LAYERS)


def result_dtypes(
    kind: str,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_bias: bool,
    depth: int,
    training: bool,
    both: bool,
) -> tuple[torch.dtype, ...]:
    """The types of a layer's results, given fake arguments. Each backend autocasts in its own way, so it is asked."""
    if not is_autocasting(x.device.type):
        return (x.dtype,) * (1 + len(states))

    def zeros(like: Tensor, *shape: int) -> Tensor:
        return torch.zeros([int(size) for size in shape], dtype=like.dtype, device=like.device)

    layer = functools.partial(_one_layer, kind, has_bias=has_bias, training=training, both=both)
    initial = [zeros(part, len(part), 1, part.shape[2]) for part in states]
    results = _stack(layer, zeros(x, 1, 1, x.shape[2]), initial, [zeros(w, *w.shape) for w in weights], depth, 0)
    return tuple(part.dtype for part in results)


def run_layer(
    kind: str,
    dtypes: Sequence[torch.dtype],
    x: Tensor,
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_bias: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """``torch.lstm`` and its like. Dropout is applied here, since cuDNN's follows no replica's seed."""
    one_layer = _stand_in if _torch.needs_stand_in(x) else _one_layer
    layer = functools.partial(one_layer, kind, has_bias=has_bias, training=training, both=bidirectional)
    x, *states = _stack(layer, x.transpose(0, 1) if batch_first else x, state, weights, depth, dropout * training)
    results = x.contiguous().transpose(0, 1) if batch_first else x.contiguous(), *states
    return tuple(part.to(dtype) for part, dtype in zip(results, dtypes, strict=True))


def is_packed_call(function: Any, args: Sequence[Any]) -> bool:
    """Whether this is a layer's call on the data and the batch sizes of a ``PackedSequence``."""
    return is_layer_function(function) and len(args) == 9 and isinstance(args[3], (list, tuple))


def draws(packed_args: Sequence[Any]) -> bool:
    *_, depth, dropout, training, _ = packed_args
    return depth > 1 and dropout > 0 and training


def spread_packed(
    kind: str,
    split: Split,
    data: Tensor,
    batch_sizes: Tensor,
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_bias: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """A layer's call on packed sequences, some on each device. They are dealt in turn, as they are sorted by length."""
    home, rate = split.devices[0], dropout * training * (depth > 1)
    turns = sorted(((row + 0.5) / size, index) for index, size in enumerate(split.sizes) for row in range(size))
    owners = torch.tensor([index for _, index in turns], device=CPU)
    is_present = torch.arange(split.rows, device=CPU) < batch_sizes[:, None]  # by step and sequence
    owners_of_data = owners.expand_as(is_present)[is_present]
    orders = [own.argsort(stable=True).to(home) for own in (owners_of_data, owners)]
    lengths = owners_of_data.bincount().tolist()
    parts = split.scatter_by(data, lambda x: x.index_select(0, orders[0]).split(lengths))
    states = [split.scatter_by(h, lambda h: h.index_select(1, orders[1]).split(split.sizes, 1)) for h in _listed(state)]
    copies = split.replicate_weights(weights)
    seeds = draw_seeds(home, len(split.devices)) if rate else [None] * len(split.devices)
    autocast, results = Autocast.current(home), []
    for index, device in enumerate(split.devices):
        sizes = is_present[:, owners == index].sum(1)
        options: dict[str, Any] = {
            "has_bias": has_bias,
            "training": training,
            "both": bidirectional,
            "batch_sizes": sizes[sizes > 0],
        }
        x, initial = parts[index], [own[index] for own in states]
        with as_replica((index, device)), as_current(device), autocast.on(device), seeded(device, seeds[index]):
            results.append(
                _stack(functools.partial(_one_layer, kind, **options), x, initial, copies[index], depth, rate)
            )
    output, *finals = zip(*results, strict=True)
    joined = [split.gather(shards, 1).index_select(1, orders[1].argsort()) for shards in finals]
    return split.gather(output).index_select(0, orders[0].argsort()), *joined


def _listed(state: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [state] if isinstance(state, Tensor) else state


def _stack(
    layer: Callable, x: Tensor, state: Tensor | Sequence[Tensor], weights: Sequence[Tensor], depth: int, dropout: float
) -> tuple[Tensor, ...]:
    """The output and the final states of ``depth`` layers, with dropout between them."""
    states, each, finals = [part.chunk(depth) for part in _listed(state)], len(weights) // depth, []
    for level in range(depth):
        x = F.dropout(x, dropout) if level and dropout else x
        x, *final = layer(x, [part[level].contiguous() for part in states], weights[level * each : (level + 1) * each])
        finals.append(final)
    return x, *(torch.cat(parts) for parts in zip(*finals, strict=True))


def _one_layer(
    kind: str,
    x: Tensor,
    states: list[Tensor],
    weights: Sequence[Tensor],
    has_bias: bool,
    training: bool,
    both: bool,
    batch_sizes: Tensor | None = None,
) -> tuple[Tensor, ...]:
    def layer(weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
        common = states if kind == "lstm" else states[0], weights, has_bias, 1, 0.0, training, both
        return getattr(torch, kind)(*((x, *common, False) if batch_sizes is None else (x, batch_sizes, *common)))

    if not (x.is_cuda and torch.backends.cudnn.is_acceptable(x) and _torch.has_cudnn_packing()):
        return layer(weights)
    pack = functools.partial(_torch.packed_for_cudnn, kind, has_bias=has_bias, bidirectional=both)
    if torch.is_autocast_enabled("cuda"):  # one device also works on copies then, so it sees no later edit
        return layer(pack(weights))
    return tuple(call_on_copies(layer, weights, pack, are_equal=True))


def _stand_in(
    kind: str, x: Tensor, states: list[Tensor], weights: Sequence[Tensor], has_bias: bool, training: bool, both: bool
) -> tuple[Tensor, ...]:
    """For fake tensors: the layer's shapes, dependencies and multiply-adds, without a loop over the steps."""
    outputs, finals = [], []
    each = len(weights) // (1 + both)
    for direction in range(1 + both):
        from_input, from_state, *rest = weights[direction * each : (direction + 1) * each]
        biases, projections = rest[: 2 * has_bias], rest[2 * has_bias :]
        previous = states[0][direction].expand(x.shape[0], -1, -1).contiguous()
        gates = sum(biases, F.linear(x.contiguous(), from_input) + F.linear(previous, from_state))
        cell = (gates[..., : states[-1].shape[-1]] + states[-1][direction]).cumsum(0)
        outputs.append(F.linear(cell, projections[0]) if projections else cell)
        finals.append([outputs[-1].sum(0), cell.sum(0)][: len(states)])
    return torch.cat(outputs, 2), *(torch.stack(parts) for parts in zip(*finals, strict=True))
