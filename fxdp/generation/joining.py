"""Joining what transformers' ``generate`` returns for each shard."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxdp import tree
from fxdp.arguments.call import Call
from fxdp.errors import FxdpError
from fxdp.forms.replica.joining import BY_PARTS, Joiner, are_equal
from fxdp.forms.replica.padding import first_token, follows_rows, lengths_differ, pad_to_longest
from fxdp.generation.arguments import setting
from fxdp.runtime.shards import Split


class _Unequal(Exception):
    """The shards hold this value for different numbers of tokens."""


@dataclass(frozen=True)
class GeneratedJoiner(Joiner):
    """Joins what transformers' ``generate`` returns, where axis 0 always holds some rows for each sample."""

    config: Any
    call: Call
    split: Split
    pad_value: Any
    warn_once: Callable[[str, str], None]

    @staticmethod
    def knows(output: Any) -> bool:
        return isinstance(output, Tensor) or (isinstance(output, Mapping) and "sequences" in output)

    def join_outputs(self, outputs: Sequence[Any]) -> Any:
        """Join the outputs field by field, and leave out a field that cannot be joined."""
        first = outputs[0]
        if isinstance(first, Tensor):
            return self.join(outputs, ("sequences",))
        joined, filled, dropped = {}, [], []
        for key in first:
            values = [output[key] for output in outputs]
            try:
                joined[key] = self.join(values, (key,))
            except _Unequal:
                dropped.append(key)
            else:
                filled += [key] * (isinstance(values[0], tuple) and len(set(map(len, values))) > 1)
        if filled or dropped:
            losses = [f"{key} holds zeros for the steps that a shard did not take" for key in filled]
            losses += [f"{key} is left out" for key in dropped]
            self.warn_once(
                "steps",
                f"Some shards finished generating before the others. The sequences are exact, but {', '.join(losses)}. "
                "If you need the values past a sequence's end, call net.generate, which uses one device.",
            )
        return type(first)(**joined)

    def join_whole(self, values: Sequence[Any], path: tree.Path) -> Any:
        first = values[0]
        if path == ("sequences",):
            padded = (
                pad_to_longest(values, 0, self._pad_token(), "the sequences") if lengths_differ(values, 0) else values
            )
            return self.split.gather(padded)
        if path == ("beam_indices",):  # they number the rows of the scores, which each shard counts from zero
            starts = [start * self._beams for start in self.split.starts]
            shifted = [torch.where(rows < 0, rows, rows + start) for rows, start in zip(values, starts, strict=True)]
            return self.split.gather(pad_to_longest(shifted, 0, -1, "beam_indices"))
        if tree.children(first) is not None:
            return BY_PARTS
        if isinstance(first, Tensor) and follows_rows(values, self.split, 0) and not lengths_differ(values, 0):
            return self.split.gather(values)
        if isinstance(first, (Tensor, int)) and not are_equal(values):
            raise _Unequal
        return first

    def join_unlike(self, values: Sequence[Any], path: tree.Path) -> Any:
        """Join tuples with an item for each step, where a shard that ended early gets zeros."""
        if not isinstance(values[0], tuple):
            raise _Unequal
        sized = list(zip(values, self.split.sizes, strict=True))
        longest, rows = max(sized, key=lambda pair: len(pair[0]))

        def zeros(size: int, like: Any) -> Any:
            return like.new_zeros(len(like) * size // rows, *like.shape[1:]) if isinstance(like, Tensor) else like

        filled = [steps + tree.map_leaves(partial(zeros, size), longest[len(steps) :]) for steps, size in sized]
        return self.join(filled, path)

    @property
    def _beams(self) -> int:
        return setting("num_beams", self.call, self.config) or 1

    def _pad_token(self) -> float:
        if (named := tree.subtree(self.pad_value, "sequences", None)) is not None:
            return named
        pad, end = (first_token(setting(name, self.call, self.config)) for name in ("pad_token_id", "eos_token_id"))
        # Beam search takes a pad token of zero for none.
        token = end if pad is None or (pad == 0 and self._beams > 1 and end is not None) else pad
        if token is None:
            raise FxdpError(
                "generate gave sequences of different lengths on different devices, and has neither a pad token nor "
                "an end token to fill them with. Pass pad_token_id=..."
            )
        return token
