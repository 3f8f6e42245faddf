"""Sparing Dynamo work that it has done before in the same trace, or that only its logs need."""

import traceback
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, fx

from fxdp._torch.eager import storage_id, versions
from fxdp._torch.fakes import BlankLayout, blank_layout, kind_of_arguments
from fxdp._torch.names import declare

declare("torch._dynamo.utils.run_node torch._dynamo.symbolic_convert.get_funcname")


class Shortcuts:
    """What one trace remembers. Each method takes the place of the function that it gets as ``original``."""

    def __init__(self) -> None:
        self._results: dict[Hashable, BlankLayout] = {}
        self._frames: dict[Hashable, str] = {}

    def run_node(self, original: Callable, tracer: Any, node: fx.Node, args: Any, kwargs: Any, module: Any) -> Any:
        """A node's fake result. An operator that has returned a new tensor for like arguments need not run again.

        What it assumed about symbolic sizes is among the trace's guards since the first time.
        """
        tensors: list[Tensor] = []
        kind = kind_of_arguments((args, kwargs), tensors) if node.op in ("call_function", "call_method") else None
        if kind is None or any(tensor.is_inference() for tensor in tensors):
            return original(tracer, node, args, kwargs, module)
        key = node.target, kind, modes_of(tensors)
        if layout := self._results.get(key):
            return layout.make()
        before = versions(tensors)
        result = original(tracer, node, args, kwargs, module)
        layout = blank_layout(result) if isinstance(result, Tensor) and versions(tensors) == before else None
        if layout and storage_id(result) not in map(storage_id, tensors):
            self._results[key] = layout
        return result

    def format_frame(self, original: Callable, stack: Any, frame: traceback.FrameSummary, **options: Any) -> str:
        """One frame of a node's stack trace. Python parses the line to underline a part of it."""
        key = frame.filename, frame.name, frame.lineno, frame.end_lineno, frame.colno, frame.end_colno
        if options or frame.locals:
            return original(stack, frame, **options)
        if key not in self._frames:
            self._frames[key] = original(stack, frame)
        return self._frames[key]

    def function_name(self, original: Callable, filename: str, line: int) -> None:
        """No name for a line in Dynamo's log, for which it would tokenize the whole file."""


def modes_of(tensors: list[Tensor]) -> Hashable:
    """The settings of this thread that decide the types and the histories of results."""
    kinds = sorted({"cpu", "cuda", *(tensor.device.type for tensor in tensors)} - {"meta"})
    autocasts = tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), autocasts
