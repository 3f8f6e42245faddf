"""TRL: the chunked head with which its trainers score tokens, without ever holding all the logits."""

import inspect
from typing import Any

import torch
from torch import Tensor
from trl.kernels.chunked_logprob import ChunkedLogProbFunction

from fxdp.declared.registry import declare

_PER_TOKEN = ("hidden", "targets", "support_ids", "score_ids")


def _fake_scores(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1"),
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Tensors that are like the head's results, with a history where those have one."""
    scores = hidden[:, 0].float() + weight[0, 0].float() + (0 if bias is None else bias[0].float())
    optional = {
        "entropy": scores.clone(),
        "log_sum_sq_probs": scores.detach().clone(),
        "mean_logits": scores.detach().clone(),
        "is_top1": torch.empty_like(scores, dtype=torch.bool),
    }
    of_others = None if score_ids is None else scores[:, None] + score_ids
    return scores, *(result if name in outputs else None for name, result in optional.items()), of_others


def _multiply_adds(hidden: Tensor, weight: Tensor, *_: Any) -> int:
    return hidden.numel() * weight.shape[0]


def _declare_head() -> None:
    """If a release of TRL has other arguments, its results may differ too, and a probe has to show them."""
    names = list(inspect.signature(ChunkedLogProbFunction.forward).parameters)[1:]
    in_dims = {name: 0 for name in _PER_TOKEN if name in names}
    if names == list(inspect.signature(_fake_scores).parameters):
        declare(ChunkedLogProbFunction, in_dims, fake=_fake_scores, multiply_adds=_multiply_adds)
    elif "hidden" in names:
        declare(ChunkedLogProbFunction, in_dims)


_declare_head()
