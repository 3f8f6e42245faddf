"""Replaying an island whose results depend on different inputs, as those of a detector's head do on its feature maps.

A replay is one autograd node, so a backward from some of its results reaches all of its inputs. On one device the other
inputs would not be reached. That makes no difference if all of them come straight from one earlier island with a trunk:
what lies between passes on the missing gradients, its hooks can be skipped, and what it frees no later backward could
use, as the trunk is freed too. docs/limits.md has the exception, a backward that stops short of the trunk.
"""

import heapq
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from fxdp import _torch
from fxdp.runtime.history import is_differentiable
from fxdp.runtime.unreached import skip_calls_with_none

# The autograd nodes of torch's operators, and of replays, gathers and scatters. Others may take zeros for no gradient.
_PASSES_ON_NONE = re.compile(r"\w+Backward\d|_(Replayed|Link|Alias|LazyGather|LazyScatter)Backward")


class IslandResults:
    """The differentiable results of an island that has just run. It keeps none of them alive.

    Args:
        first_node: The number that this thread's next autograd node had when the island began.
        has_trunk: Says whether any two of the results have a product in common.
    """

    def __init__(self, results: Iterable[Any], first_node: int, has_trunk: Callable[[], bool]) -> None:
        self._nodes, self._has_trunk = range(first_node, _torch.next_node_number()), has_trunk
        with _torch.without_torch_function():
            self._results = [weakref.ref(result) for result in results if is_differentiable(result)]

    def may_share_a_node(self, inputs: Sequence[Tensor]) -> bool:
        """Whether a backward that is meant for some of ``inputs`` may also reach the others, without a gradient."""
        with _torch.without_torch_function():
            nodes = [value.grad_fn for value in inputs]
        if None in nodes or not self._has_trunk():
            return False
        # For each node that is still to be visited, the inputs that lead to it, as the bits of an integer.
        reached_by, everyone = dict[Any, int](), 2 ** len(nodes) - 1
        newest_first: list[tuple[int, int, Any]] = []

        def reach(node: Any, bits: int) -> None:
            if node not in reached_by:
                heapq.heappush(newest_first, (-_torch.age_rank(node), id(node), node))
            reached_by[node] = reached_by.get(node, 0) | bits

        for number, node in enumerate(nodes):
            reach(node, 1 << number)
        while any(bits != everyone for bits in reached_by.values()):
            bits = reached_by.pop(node := heapq.heappop(newest_first)[2])
            is_own = _torch.age_rank(node) in self._nodes
            if not (is_own and (bits == everyone or _PASSES_ON_NONE.fullmatch(node.name()))):
                return False
            for child, _ in node.next_functions:
                if child is not None and not hasattr(child, "variable"):  # a replay itself skips the hooks of leaves
                    reach(child, bits)
        return True

    def skip_hooks_behind(self, later: Iterable[Any]) -> None:
        """In a backward from the ``later`` tensors, call the hooks of these results only with a real gradient."""
        with _torch.without_torch_function():
            tables = [_hook_table(result) for own in self._results if (result := own()) is not None]
            nodes = {value.grad_fn for value in later if isinstance(value, Tensor)} - {None}

        def skip(_: Any) -> None:
            for table in tables:
                skip_calls_with_none(table)

        for node in nodes:
            node.register_prehook(skip)  # type: ignore[union-attr]


def _hook_table(tensor: Tensor) -> Any:
    """The table that has the tensor's hooks, and that later ones join. It outlives the tensor, as the hooks do."""
    with tensor.register_hook(lambda _: None) as handle:
        return handle.hooks_dict_ref()
