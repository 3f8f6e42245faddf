"""One decoding step as a CUDA graph, with a static cache behind the dynamic one that ``generate`` goes on seeing."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.runtime.cuda_graphs.replica_stream import ReplicaStream

_ROOM = 64  # tokens; a static cache has at least this many to spare, or half as many as it holds
# Above rounding; a model that takes the cache's capacity for its length is further off.
_TOLERANCE, _HALF_TOLERANCE = 0.003, 0.05


def _cache_in(kwargs: Mapping[str, Any]) -> Any:
    """By its class, as the argument's name differs between releases."""
    import transformers as hf

    return next((value for value in kwargs.values() if isinstance(value, hf.Cache)), None)


def _growing(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


@functools.cache
def _static_layer_class() -> Any:
    import transformers as hf

    class PromotingLayer(hf.StaticLayer):
        """Under autocast keys and values may differ in type, which a dynamic layer's ``cat`` puts up with."""

        def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
            if self.is_initialized:
                keys, values = keys.to(self.keys), values.to(self.values)
            return super().update(keys, values, *args, **kwargs)

    return PromotingLayer


def can_be_static(kwargs: Mapping[str, Any], most_layer_bytes: int) -> bool:
    """Whether this call adds one token to an ordinary cache that is small enough."""
    import transformers as hf

    cache, tokens = _growing(_cache_in(kwargs)), kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
    if type(cache) is not hf.DynamicCache or cache.offloading or not isinstance(tokens, Tensor):
        return False
    if (
        tokens.shape[1:] != (1,)
        or not cache.layers
        or kwargs.get("output_hidden_states")
        or kwargs.get("output_attentions")
    ):
        return False
    return all(
        type(layer) is hf.DynamicLayer and layer.get_seq_length() and 2 * layer.keys.nbytes <= most_layer_bytes
        for layer in cache.layers
    )


class StepGraph:
    """The step with these arguments, which has just been made without it.

    Attributes:
        shape: The rows and the capacity.
    """

    def __init__(self, model: Any, kwargs: Mapping[str, Any], stream: ReplicaStream) -> None:
        import transformers as hf

        self._model: nn.Module = model
        self._stream, self._given, self._cache = stream, dict(kwargs), _cache_in(kwargs)
        self._layers = _growing(self._cache).layers
        self._length = self._layers[0].get_seq_length() - 1
        self._capacity = -(-(self._length + max(_ROOM, self._length // 2)) // _ROOM) * _ROOM
        self.shape = len(self._layers[0].keys), self._capacity
        static = hf.StaticCache(config=model.config, max_cache_len=self._capacity)
        if [type(layer) for layer in static.layers] != [hf.StaticLayer] * len(self._layers):
            raise TypeError("the model's static cache has other layers than its dynamic one")
        self._static_layers = static.layers = [_static_layer_class()(self._capacity) for _ in self._layers]
        self._shown: list[Tensor] = []
        self._load()
        has_encoder = _growing(self._cache) is not self._cache
        self._mask = "decoder_attention_mask" if has_encoder else "attention_mask"
        self._cross = self._cross_attention()
        self._static = hf.EncoderDecoderCache(static, self._cache.cross_attention_cache) if has_encoder else static
        self._inputs = {name: self._static_copy(name, value) for name, value in kwargs.items()}
        if kwargs.get(self._mask) is None and self._mask in inspect.signature(model.forward).parameters:
            # Some models would make one, for which they read the length on the host.
            self._inputs[self._mask] = torch.ones(self.shape, dtype=torch.long, device=stream.device)
        self._graph: Any = None
        self._output: Any = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in _tensors(self._static_layers))

    @property
    def is_full(self) -> bool:
        return self._length >= self._capacity

    def capture(self, warms_up: bool) -> None:
        def step() -> Any:
            return _torch.call_without_dispatch(self._model, **self._inputs)

        self._stream.claim()
        if warms_up:
            self._stream.warm_up(step)
            self._load()
        self._graph, self._output = self._stream.capture(step)

    def repeats(self, expected: Any) -> bool:
        """Replay the step that it was captured from, and say whether that gives ``expected`` again."""
        self._run()
        ours = self._output
        is_alike = type(ours) is type(expected) and isinstance(ours, Mapping) and ours.keys() == expected.keys()
        is_half = torch.is_autocast_enabled(self._stream.device.type) or self._layers[0].values.itemsize < 4
        close = functools.partial(_is_close, tolerance=_HALF_TOLERANCE if is_half else _TOLERANCE)
        if not is_alike or not all(
            close(ours[name], expected[name]) for name in ours if ours[name] is not self._static
        ):
            return False
        self._load()  # the plain step's own keys and values
        self._show()
        return True

    def serves(self, kwargs: Mapping[str, Any]) -> bool:
        """Whether this call differs from the captured one only in its tensors' values and the cache's length."""
        if self.is_full or kwargs.keys() != self._given.keys() or self._layers[0].get_seq_length() != self._length:
            return False
        is_alike = all(self._is_alike(name, value) for name, value in kwargs.items())
        return is_alike and _are_same(self._cross_attention(), self._cross)

    def replay(self, kwargs: Mapping[str, Any]) -> Any:
        self._stream.claim()
        if not _are_same(_tensors(self._layers), self._shown):  # beam search has reordered the rows
            self._load()
        for name, value in kwargs.items():
            if isinstance(value, Tensor):
                (self._inputs[name][:, : self._length + 1] if name == self._mask else self._inputs[name]).copy_(value)
        self._run()
        self._show()
        fresh = {name: self._cache if value is self._static else value.clone() for name, value in self._output.items()}
        return type(self._output)(**fresh)

    def let_go(self) -> None:
        """Give the dynamic cache memory of its own size, as the user may keep it."""
        for layer in self._layers:
            layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()

    def _run(self) -> None:
        self._stream.replay(self._graph)
        self._stream.join()
        self._length += 1

    def _load(self) -> None:
        """Fill the static cache from the dynamic one."""
        for layer, static in zip(self._layers, self._static_layers, strict=True):
            parts = [part[:, :, : self._length] for part in (layer.keys, layer.values)]
            is_shown = static.is_initialized and _torch.storage_id(layer.keys) == _torch.storage_id(static.keys)
            parts = [part.clone() for part in parts] if is_shown else parts
            static.reset()
            static.update(*parts)

    def _show(self) -> None:
        """Make the dynamic cache a view of the static one."""
        for layer, static in zip(self._layers, self._static_layers, strict=True):
            layer.keys, layer.values = static.keys[:, :, : self._length], static.values[:, :, : self._length]
        self._shown = _tensors(self._layers)

    def _static_copy(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return self._static if value is self._cache else value
        if name == self._mask:
            return nn.functional.pad(value.view(len(value), self._length + 1), (0, self._capacity - self._length - 1))
        return value.clone()

    def _is_alike(self, name: str, value: Any) -> bool:
        given = self._given[name]
        if not (isinstance(value, Tensor) and isinstance(given, Tensor)):
            return value is given or (type(value) is type(given) is int and value == given)
        shape = (len(given), self._length + 1) if name == self._mask else given.shape
        return (value.shape, value.dtype, value.device) == (shape, given.dtype, self._stream.device)

    def _cross_attention(self) -> list[Tensor]:
        cache = getattr(self._cache, "cross_attention_cache", None)
        return [] if cache is None else _tensors(cache.layers)


def _tensors(layers: Any) -> list[Tensor]:
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]


def _are_same(first: list[Tensor], second: list[Tensor]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _is_close(ours: Any, expected: Any, tolerance: float) -> bool:
    """By the differences within each row, which are all that logits mean. Entries that are masked out do not count."""
    if not isinstance(ours, Tensor) or (ours.shape, ours.dtype) != (expected.shape, expected.dtype):
        return False
    counts = expected > torch.finfo(expected.dtype).min / 2
    ours, expected = (part.float().where(counts, torch.nan) for part in (ours, expected))
    error, spread = ((part - part.nanmean(-1, keepdim=True)).square().nansum() for part in (ours - expected, expected))
    return bool((error <= tolerance**2 * spread) & (ours.isfinite() == counts).all())
