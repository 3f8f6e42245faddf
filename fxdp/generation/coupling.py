"""Whether transformers' ``generate`` gives a shard the same results as it gives those rows of the whole batch."""

from torch import nn

from fxdp import _torch
from fxdp.arguments.call import Call
from fxdp.generation.arguments import generation_config, is_cache, is_from_known_library, setting
from fxdp.model.method import follow

# With these, a shard that ends early lacks values, or the caller's own object is written.
_WHOLE_BATCH_SETTINGS = ("return_dict_in_generate", "past_key_values", "negative_prompt_ids")


def what_couples_rows(model: nn.Module, path: str, call: Call) -> str | None:
    """The setting or layer with which transformers' ``generate`` gives a shard other results than the whole batch."""
    config = generation_config(model, path)
    for name in _WHOLE_BATCH_SETTINGS:
        value = setting(name, call, config)
        if value is not None and value is not False:
            return name
    if cache := next((name for name, value in call.values.items() if is_cache(value)), None):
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
        if not all(map(is_from_known_library, code)):
            return f"the code of {name or 'the model'}"
    return None
