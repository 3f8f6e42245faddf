"""Reading the arguments of transformers' ``generate``, and those of the steps that it takes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxdp.arguments.call import Call
from fxdp.model.method import follow

# These get the batch at each step, and may tell its rows by their number or keep state.
_CALLBACKS = (
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "streamer",
    "assistant_model",
    "custom_generate",
)
_STEP_INPUTS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_KNOWN_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "kernels")


def generation_config(model: nn.Module, path: str) -> Any:
    """The settings of the method at ``path``, if it is the ``generate`` of a transformers model."""
    owner, _, name = path.rpartition(".")
    config = getattr(follow(model, owner), "generation_config", None) if name == "generate" else None
    return config if hasattr(config, "eos_token_id") else None


def setting(name: str, call: Call, config: Any) -> Any:
    if name in call.values:
        return call.values[name]
    values = (getattr(own, name, None) for own in (call.values.get("generation_config"), config))
    return next((value for value in values if value is not None), None)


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


def sequences_per_row(call: Call, config: Any) -> int:
    """How many sequences transformers' ``generate`` decodes for each row of the batch."""
    return max(setting(name, call, config) or 1 for name in ("num_beams", "num_return_sequences"))


def decoded_tokens(kwargs: Mapping[str, Any]) -> int | None:
    """How many tokens a call of a transformers model adds to its cache; ``None`` if it is no decoding step."""
    if torch.is_grad_enabled() or not any(map(is_cache, kwargs.values())):
        return None
    given = (kwargs.get(name) for name in _STEP_INPUTS)
    return next((value.shape[:2].numel() for value in given if isinstance(value, Tensor)), None)


def is_cache(value: Any) -> bool:
    """By its class, as the name of the argument differs between models and between releases."""
    return any(kind.__name__.endswith("Cache") and is_from_known_library(kind) for kind in type(value).__mro__)


def is_from_known_library(code: Any) -> bool:
    """Whether it is a library's, with all that it wraps. A wrapper takes on another's ``__module__``."""
    if isinstance(code, partial):
        return all(map(is_from_known_library, filter(callable, (code.func, *code.args, *code.keywords.values()))))
    module = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "")
    is_known = str(module).partition(".")[0] in _KNOWN_LIBRARIES
    return is_known and (not hasattr(code, "__wrapped__") or is_from_known_library(code.__wrapped__))
