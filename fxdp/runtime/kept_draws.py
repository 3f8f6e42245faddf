"""Random numbers in a checkpointed block of a CUDA graph. No generator can be rewound there, so they are kept."""

from collections import deque
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fxdp import _torch
from fxdp.concurrency.variables import Assigned

aten = torch.ops.aten

are_draws_kept = ContextVar("are_draws_kept", default=False)


def keeping_draws() -> Assigned:
    return Assigned(are_draws_kept, True)


def draws(op: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether an ATen operator draws random numbers, given its arguments by name."""
    is_off = arguments.get("dropout_p", arguments.get("dropout")) == 0 or arguments.get("train") is False
    return torch.Tag.nondeterministic_seeded in op.tags and not is_off


def checkpoint_contexts() -> tuple[Any, Any]:
    """A checkpoint's ``context_fn``, for one recomputation. Of a fused dropout only the mask is kept."""
    kept: deque[Any] = deque()
    return _Keep(kept), _Reuse(kept)


class _OnDraws(_torch.TorchDispatchMode):
    def __init__(self, kept: deque) -> None:
        super().__init__()
        self.kept = kept

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        given = _torch.arguments_by_name(op, args, kwargs)
        if not draws(op, given):
            return op(*args, **kwargs)
        return self.draw(op, args, kwargs, [given[name] for name in _torch.signature(op).written])


class _Keep(_OnDraws):
    def draw(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        result = op(*args, **kwargs)
        if op is aten.native_dropout.default:
            self.kept.append(result[1].detach())
        else:  # copies, as the block may go on to change them
            returned = next((place for place, tensor in enumerate(written) if tensor is result), None)
            copies = _torch.tree_map_only(Tensor, Tensor.clone, (result if returned is None else None, written))
            self.kept.append((returned, *copies))
        return result


class _Reuse(_OnDraws):
    def _next(self) -> Any:
        """What forward drew here. Its memory is freed after this use, unless another backward may follow."""
        if _torch.backward_keeps_graph():
            self.kept.append(self.kept[0])
        return self.kept.popleft()

    def draw(self, op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        if op is aten.native_dropout.default:
            return _dropped(args[0], mask := self._next(), args[1]), mask
        returned, result, contents = self._next()
        for tensor, content in zip(written, contents, strict=True):
            tensor.copy_(content)
        return result if returned is None else written[returned]


def _dropped(x: Tensor, mask: Tensor, rate: float) -> Tensor:
    """What the fused dropout made of ``x``, in the same memory format."""
    result = aten.native_dropout_backward(x, mask, 1 / (1 - rate) if rate < 1 else 0.0)
    return result if result.stride() == mask.stride() else torch.empty_like(mask, dtype=x.dtype).copy_(result)
