"""``generate``: telling a decoding loop from other methods, and the conventions of transformers' own."""

import dis
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch, tree
from fxdp.arguments.call import Call
from fxdp.errors import FxdpError
from fxdp.forms.replica.joining import BY_PARTS, Joiner, are_equal
from fxdp.forms.replica.padding import follows_rows, lengths_differ, pad_to_longest
from fxdp.model.method import follow
from fxdp.runtime.shards import Split

# These get the batch at each step, and may tell its rows by their number or keep state.
_CALLBACKS = (
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "streamer",
    "assistant_model",
    "custom_generate",
)
# With these, a shard that ends early lacks values, or the caller's own object is written.
_WHOLE_BATCH_SETTINGS = ("return_dict_in_generate", "past_key_values", "negative_prompt_ids")
_STEP_INPUTS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_KNOWN_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "kernels")


def generation_config(model: nn.Module, path: str) -> Any:
    """The settings of the method at ``path``, if it is the ``generate`` of a transformers model."""
    owner, _, name = path.rpartition(".")
    config = getattr(follow(model, owner), "generation_config", None) if name == "generate" else None
    return config if hasattr(config, "eos_token_id") else None


def is_decoding_loop(model: nn.Module, path: str) -> bool:
    """Whether the method is a ``generate`` with a loop, which a trace would unroll once for each token."""
    if path.rpartition(".")[2] != "generate":
        return False
    code = getattr(inspect.unwrap(follow(model, path)), "__code__", None)
    loops = code is not None and any("JUMP_BACKWARD" in step.opname for step in dis.get_instructions(code))
    return loops or generation_config(model, path) is not None


def without_compilation(call: Call, config: Any) -> Call:
    """Keep transformers from compiling for a static cache: that is bound to one model and the main thread."""
    configs = [vars(own) for own in (config, call.values.get("generation_config")) if own is not None]
    if not any(settings.get("cache_implementation") for settings in (call.values, *configs)):
        return call
    return replace(call, values=call.values | {"disable_compile": True})


def whole_arguments(config: Any) -> dict[str, None]:
    """The ``in_dims`` that keep settings whole, such as lists of stop words that are as long as the batch."""
    names = {*vars(config), "generation_config", "tokenizer"} - {"decoder_start_token_id"}
    return dict.fromkeys(names)


def callbacks_in(call: Call) -> list[str]:
    return [name for name in _CALLBACKS if call.values.get(name)]


def what_couples_rows(model: nn.Module, path: str, call: Call) -> str | None:
    """The setting or layer with which transformers' ``generate`` gives a shard other results than the whole batch."""
    config = generation_config(model, path)
    for name in _WHOLE_BATCH_SETTINGS:
        value = _setting(name, call, config)
        if value is not None and value is not False:
            return name
    if cache := next((name for name, value in call.values.items() if _is_cache(value)), None):
        return cache
    for name, module in follow(model, path.rpartition(".")[0]).named_modules():
        if isinstance(module, _torch.BatchNorm) and (module.training or module.running_mean is None):
            return f"the batch statistics of {name}"
    return None


def unknown_code(model: nn.Module, path: str) -> str | None:
    """Code that transformers' ``generate`` runs and that comes from no known library; ``None`` if there is none."""
    if _torch.global_module_hooks() != ((), (), (), ()):
        return "a global module hook"
    for name, module in follow(model, path.rpartition(".")[0]).named_modules():
        hooks = [hook for table in _torch.forward_hook_tables(module) for hook in table.values()]
        code = [module.forward, *hooks, *([module.generate] if hasattr(module, "generate") else [])]
        if not all(map(_is_from_known_library, code)):
            return f"the code of {name or 'the model'}"
    return None


def tokens_per_step(model: nn.Module, path: str, call: Call) -> int:
    """How many tokens each decoding step of transformers' ``generate`` makes."""
    config = generation_config(model, path)
    return call.rows * max(_setting(name, call, config) or 1 for name in ("num_beams", "num_return_sequences"))


def decoded_tokens(kwargs: Mapping[str, Any]) -> int | None:
    """How many tokens a call of a transformers model adds to its cache; ``None`` if it is no decoding step."""
    if torch.is_grad_enabled() or not any(map(_is_cache, kwargs.values())):
        return None
    given = (kwargs.get(name) for name in _STEP_INPUTS)
    return next((value.shape[:2].numel() for value in given if isinstance(value, Tensor)), None)


def _is_cache(value: Any) -> bool:
    """By its class, as the name of the argument differs between models and between releases."""
    return any(kind.__name__.endswith("Cache") and _is_from_known_library(kind) for kind in type(value).__mro__)


def _is_from_known_library(code: Any) -> bool:
    """Whether it is a library's, with all that it wraps. A wrapper takes on another's ``__module__``."""
    module = getattr(code, "__globals__", {}).get("__name__") or (
        "" if isinstance(code, partial) else getattr(code, "__module__", "")
    )
    is_known = str(module).partition(".")[0] in _KNOWN_LIBRARIES
    return is_known and (not hasattr(code, "__wrapped__") or _is_from_known_library(code.__wrapped__))


def _setting(name: str, call: Call, config: Any) -> Any:
    if name in call.values:
        return call.values[name]
    values = (getattr(own, name, None) for own in (call.values.get("generation_config"), config))
    return next((value for value in values if value is not None), None)


class _Unequal(Exception):
    """The shards hold this value for different numbers of tokens."""


@dataclass(frozen=True)
class GeneratedJoiner(Joiner):
    """Joins what transformers' ``generate`` returns, where axis 0 always holds some rows for each sample."""

    config: Any
    call: Call
    split: Split
    pad_value: Any
    warn_once: Callable[[str, str], None]

    @staticmethod
    def knows(output: Any) -> bool:
        return isinstance(output, Tensor) or (isinstance(output, Mapping) and "sequences" in output)

    def join_outputs(self, outputs: Sequence[Any]) -> Any:
        """Join the outputs field by field, and leave out a field that cannot be joined."""
        first = outputs[0]
        if isinstance(first, Tensor):
            return self.join(outputs, ("sequences",))
        joined, filled, dropped = {}, [], []
        for key in first:
            values = [output[key] for output in outputs]
            try:
                joined[key] = self.join(values, (key,))
            except _Unequal:
                dropped.append(key)
            else:
                filled += [key] * (isinstance(values[0], tuple) and len(set(map(len, values))) > 1)
        if filled or dropped:
            losses = [f"{key} holds zeros for the steps that a shard did not take" for key in filled]
            losses += [f"{key} is left out" for key in dropped]
            self.warn_once(
                "steps",
                f"Some shards finished generating before the others. The sequences are exact, but {', '.join(losses)}. "
                "If you need the values past a sequence's end, call net.generate, which uses one device.",
            )
        return type(first)(**joined)

    def join_whole(self, values: Sequence[Any], path: tree.Path) -> Any:
        first = values[0]
        if path == ("sequences",):
            padded = (
                pad_to_longest(values, 0, self._pad_token(), "the sequences") if lengths_differ(values, 0) else values
            )
            return self.split.gather(padded)
        if path == ("beam_indices",):  # they number the rows of the scores, which each shard counts from zero
            starts = [start * self._beams for start in self.split.starts]
            shifted = [torch.where(rows < 0, rows, rows + start) for rows, start in zip(values, starts, strict=True)]
            return self.split.gather(pad_to_longest(shifted, 0, -1, "beam_indices"))
        if tree.children(first) is not None:
            return BY_PARTS
        if isinstance(first, Tensor) and follows_rows(values, self.split, 0) and not lengths_differ(values, 0):
            return self.split.gather(values)
        if isinstance(first, (Tensor, int)) and not are_equal(values):
            raise _Unequal
        return first

    def join_unlike(self, values: Sequence[Any], path: tree.Path) -> Any:
        """Join tuples with an item for each step, where a shard that ended early gets zeros."""
        if not isinstance(values[0], tuple):
            raise _Unequal
        sized = list(zip(values, self.split.sizes, strict=True))
        longest, rows = max(sized, key=lambda pair: len(pair[0]))

        def zeros(size: int, like: Any) -> Any:
            return like.new_zeros(len(like) * size // rows, *like.shape[1:]) if isinstance(like, Tensor) else like

        filled = [steps + tree.map_leaves(partial(zeros, size), longest[len(steps) :]) for steps, size in sized]
        return self.join(filled, path)

    @property
    def _beams(self) -> int:
        return _setting("num_beams", self.call, self.config) or 1

    def _pad_token(self) -> float:
        if (named := tree.subtree(self.pad_value, "sequences", None)) is not None:
            return named
        pad, end = (first_token(_setting(name, self.call, self.config)) for name in ("pad_token_id", "eos_token_id"))
        # Beam search takes a pad token of zero for none.
        token = end if pad is None or (pad == 0 and self._beams > 1 and end is not None) else pad
        if token is None:
            raise FxdpError(
                "generate gave sequences of different lengths on different devices, and has neither a pad token nor "
                "an end token to fill them with. Pass pad_token_id=..."
            )
        return token


def first_token(tokens: Any) -> int | None:
    """The first of some token ids, which come as a number, a list or a tensor."""
    return None if tokens is None else next(iter(torch.as_tensor(tokens).flatten().tolist()), None)
