"""Whether transformers' ``generate`` may run once for each shard, or have its steps replayed.

Either would run the model's Python more or less often than one device does, so all of it must come from a known
library. For shards, a dry run must also show that the rows are independent.
"""

import inspect
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.arguments.call import Call
from fxdp.generation.arguments import callbacks_in, is_cache, is_from_known_library
from fxdp.generation.dry_run import find_coupling

_MOST_VERDICTS = 64


def unknown_code(owner: nn.Module) -> str | None:
    """Code that ``owner.generate`` may run and that comes from no known library; ``None`` if there is none."""
    if _torch.global_module_hooks() != ((), (), (), ()):
        return "a global module hook"
    for name, module in owner.named_modules():
        if not all(map(is_from_known_library, _code_of(module))):
            return f"the code of {name or 'the model'}"
    return None


def _code_of(module: nn.Module) -> Iterator[Any]:
    """The class of ``module``, its main methods, its hooks, the functions that it holds and its attention function."""
    yield from (type(module), module.forward)
    yield from (hook for table in _torch.forward_hook_tables(module) for hook in table.values())
    yield from (value for value in vars(module).values() if inspect.isroutine(value) or isinstance(value, partial))
    if hasattr(module, "generate"):
        yield module.generate
    if name := getattr(vars(module).get("config"), "_attn_implementation", None):
        from transformers import AttentionInterface

        yield from filter(None, [AttentionInterface().get(name)])


class Couplings:
    """Finds what may couple the rows of a call. A dry run takes seconds for a large model, so verdicts are kept."""

    def __init__(self, home: torch.device) -> None:
        self._home = home
        self._verdicts: dict[Hashable, str | None] = {}

    def find(self, owner: nn.Module, call: Call) -> str | None:
        """Why ``owner.generate`` might give a shard other results than the whole batch; ``None`` if it cannot."""
        if cache := next((name for name, value in call.values.items() if is_cache(value)), None):
            return f"each shard would write to {cache}"
        # A callback only gets here if the user has said in ``in_dims`` that the shards may have it.
        declared = callbacks_in(call)
        slots = [slot for slot in call.slots if slot.path[0] not in declared]
        call = replace(call, values=call.values | dict.fromkeys(declared), slots=slots)
        if (key := _outline(owner, call)) not in self._verdicts:
            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts.clear()
            self._verdicts[key] = find_coupling(owner, call, self._home)
        return self._verdicts[key]


def _outline(owner: nn.Module, call: Call) -> Hashable:
    """What a verdict holds for: these modules with these settings, and such arguments of any size."""
    modules = list(owner.modules())
    settings = [(type(part), *(own for own in vars(part).values() if _is_plain(own))) for part in modules]
    configs = {id(own): own for part in modules for name, own in vars(part).items() if name.endswith("config")}
    arguments = [
        (path, role, (value.dtype, value.dim()) if isinstance(value, Tensor) else repr(value))
        for path, value, role in call.slots
    ]
    return *settings, *map(repr, configs.values()), *arguments


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, (int, float, str)) or inspect.isroutine(value)
