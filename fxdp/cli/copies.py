"""Copies to try things on, so that the user's model and inputs stay as they were built."""

import copy
import types
from typing import Any

import torch
from torch import Tensor, nn

from fxdp.runtime import tree
from fxdp.runtime.references import ReferenceGraph
from fxdp.runtime.replicas.clone import Blueprint, Clone


def spare_copy(function: Any, device: torch.device) -> Any:
    """A module's copy on ``device``; a plain function itself."""
    if not isinstance(function, nn.Module):
        return function
    references = ReferenceGraph(function)
    # deepcopy leaves a closure tied to the original, and refuses locks, files and computed tensors.
    if not any(isinstance(value, types.FunctionType) for _, value in references.bound_callables()):
        try:
            duplicate = copy.deepcopy(function)
        except Exception:
            duplicate = _cloned(references)
    else:
        duplicate = _cloned(references)
    return duplicate.to(device)


class _SameDevices(Clone):
    def of(self, value: Any) -> Any:
        return value if isinstance(value, torch.device) else super().of(value)


def _cloned(references: ReferenceGraph) -> nn.Module:
    home = next((tensor.device for tensor in references.model.parameters()), torch.device("cpu"))
    blueprint = Blueprint(references, home)
    clone = _SameDevices(blueprint, home)
    clone.refresh([copy.deepcopy(tensor if tensor.is_leaf else tensor.detach()) for tensor in blueprint.tensors])
    return clone.model


def fresh_tensors(value: Any, device: torch.device) -> Any:
    """Copies on ``device``, since a model may write to its inputs."""
    return tree.map_leaves(lambda leaf: leaf.to(device, copy=True) if isinstance(leaf, Tensor) else leaf, value)
