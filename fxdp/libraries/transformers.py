"""transformers: the experts of a mixture, in a pipeline.

They sort all tokens by their expert, so all shards would have to meet in each layer. Each token's result depends on
that token alone, so each shard can sort its own. Replicas do without this, and split the sorted rows instead.
"""

from typing import Any

from torch import Tensor, nn
from transformers.integrations import moe

from fxdp.declared.registry import declare
from fxdp.runtime.ops.grouped import grouped_products_without_waiting


def _fake_mixture(self: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    sources = [weight.flatten()[0] for weight in self.parameters()]
    return sum((source.to(hidden_states.dtype) for source in (*sources, top_k_weights[:, :1])), hidden_states)


def _multiply_adds(self: nn.Module, hidden_states: Tensor, top_k_index: Tensor, *_: Any, **__: Any) -> int:
    return top_k_index.numel() * sum(weight[0].numel() for weight in self.parameters() if weight.dim() == 3)


_PER_TOKEN = ("hidden_states", "top_k_index", "top_k_weights")
_experts = getattr(moe, "grouped_mm_experts_forward", None)
if _experts and _experts.__code__.co_varnames[: _experts.__code__.co_argcount] == ("self", *_PER_TOKEN):
    declare(
        _experts,
        dict.fromkeys(_PER_TOKEN, 0),
        fake=_fake_mixture,
        multiply_adds=_multiply_adds,
        is_replayable=True,
        context=grouped_products_without_waiting,
        is_for_pipelines=True,
    )
