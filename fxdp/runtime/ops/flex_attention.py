"""torch's ``flex_attention`` on one shard, with the graphs that a trace has made of its two functions.

On a GPU the call is compiled. If that fails, it warns once and runs uncompiled, with the same result.
"""

import functools
import threading
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from fxdp import _torch
from fxdp.errors import FxdpWarning


class KernelVariant(NamedTuple):
    """What sets one kernel apart.

    Attributes:
        score: ``score_mod``, which takes what it has closed over as further arguments. So does ``mask``.
        wanted: Positions among the result, the log-sum-exp and the largest scores. A kernel need not compute them all.
    """

    score: Callable
    mask: Callable
    wanted: tuple[int, ...]


_unfusable: set[KernelVariant] = set()
# The operator traces with fx, and a checkpoint calls it on each device's thread of backward.
_TRACING = threading.Lock()


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kind: KernelVariant,
    blocks: tuple,
    scale: float,
    options: dict[str, Any],
    captured: tuple[tuple, tuple],
) -> tuple[Tensor, ...]:
    """The wanted results.

    A trace does not show whether the user has compiled the call, as nearly all do. So on a GPU it is always compiled,
    since it would otherwise hold all the scores in memory.
    """
    # A program runs without torch functions, by which the operator reads ``table[row]``.
    with _TRACING, _torch.with_torch_function():
        if query.is_cuda and kind not in _unfusable:
            try:
                with _torch.compiling_backward_at_once():
                    return _compiled(kind)(query, key, value, kind, blocks, scale, dict(options), captured)
            except _torch.compilation_error() as error:  # as for a head size that the kernel does not have
                _unfusable.add(kind)
                reason = str(error).strip().partition("\n")[0]
                message = (
                    f"torch cannot compile this call of flex_attention ({reason:.300}), so fxdp runs it uncompiled. "
                    "The result is the same, but it is slower and holds all the scores in memory."
                )
                warnings.warn(message, FxdpWarning, stacklevel=2)
        operator = _torch.flex_attention()
        results = operator(query, key, value, kind.score, (*blocks, kind.mask), scale, dict(options), *captured)
    return tuple(results[position] for position in kind.wanted)


@functools.cache
def _compiled(kind: KernelVariant) -> Callable:
    """Dynamo limits the traces of each code object, so each variant gets its own."""
    operator = _torch.flex_attention()

    def fused(query: Any, key: Any, value: Any, kind: Any, blocks: Any, scale: Any, options: Any, captured: Any) -> Any:
        def score(score: Tensor, row: Tensor, head: Tensor, at: Tensor, to: Tensor) -> Tensor:
            return kind.score(score, row, head, at, to, *captured[0])

        def mask(row: Tensor, head: Tensor, at: Tensor, to: Tensor) -> Tensor:
            return kind.mask(row, head, at, to, *captured[1])

        results = operator(query, key, value, score, (*blocks, mask), scale, options)
        return tuple(results[position] for position in kind.wanted)

    own = FunctionType(fused.__code__.replace(), fused.__globals__, closure=fused.__closure__)
    return _torch.compile_whole(own, "inductor")  # type: ignore[arg-type]
