"""Which of a model's plain objects the replicas of a drop-in share, as they do under ``nn.DataParallel``."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch
from fxdp.model import objects
from fxdp.model.references import References
from fxdp.tree import is_a


def share_plain_objects(
    references: References, home: torch.device, records: Iterable[int], copies_blanks: bool
) -> list[Any]:
    """Drop from ``references`` whatever leads to nothing that must follow a replica to its device.

    Args:
        records: Ids of containers that ``forward`` adds to. The tensors in them are results, and stay where they are.
        copies_blanks: Whether an object with an attribute that is ``None`` is copied, since that may await a tensor.

    Returns:
        The holders that are no part of a module, be they shared or copied.
    """
    references.drop_records(home)
    tables = _module_tables(references)
    plain = {key: value for key, value in references.objects.items() if objects.is_holder(value) and key not in tables}

    modules = [key for key, value in references.objects.items() if isinstance(value, nn.Module)]
    weights = [id(tensor) for tensor in references.tensors() if references.is_registered(tensor)]
    results = [id(tensor) for tensor in references.tensors() if _is_like(tensor.device, home) and tensor.device != home]
    recorded = references.leading_to(results) | set(records)
    references.drop((recorded & plain.keys()) - references.leading_to(modules + weights))

    owners = (value for key, value in references.objects.items() if key not in tables)
    namespaces = {id(objects.attributes(value)) for value in owners} if copies_blanks else set()

    def must_follow(key: int, value: Any) -> bool:
        if isinstance(value, Tensor):
            return _is_like(value.device, home)
        held = objects.entries(value).values() if key in plain else ()
        held = objects.parts(value).values() if is_a(value, tuple) else held
        return any(_is_like(item, home) or (item is None and key in namespaces) for item in held)

    followers = [key for key, value in references.objects.items() if key in tables or must_follow(key, value)]
    references.drop(references.objects.keys() - references.leading_to(followers))
    return list(plain.values())


def _is_like(device: Any, home: torch.device) -> bool:
    return type(device) is torch.device and device.type == home.type


def _module_tables(references: References) -> set[int]:
    """The ids of the modules, of their attributes, weights and hooks, and of their tensors' attributes."""
    tables = {id(vars(tensor)) for tensor in references.tensors()}
    for module in references.objects.values():
        if isinstance(module, nn.Module):
            own = (table for name, table in vars(module).items() if _torch.is_module_table(name))
            tables.update(map(id, (module, vars(module), *own)))
    return tables
