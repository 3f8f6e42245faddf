"""A stage's operators compiled by Inductor, once for each shape that repeats."""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdp import _torch
from fxdp.errors import FxdpWarning

MOST_SHAPES = 8  # a compilation takes up to minutes; further shapes run as they are


class CompiledBody:
    """Runs a stage through Inductor. Only replicas on one device share it, as the compiled code names the device."""

    def __init__(self, body: fx.GraphModule) -> None:
        self._body = body
        self._compiled: dict[tuple, Callable] = {}
        self._has_failed = False

    def __call__(self, weights: Sequence[Tensor], *others: Any) -> Sequence[Tensor]:
        tensors = [*weights, *(value for value in others if isinstance(value, Tensor))]
        key = torch.is_grad_enabled(), *map(_signature, [*weights, *others])
        if key not in self._compiled and len(self._compiled) < MOST_SHAPES and not self._has_failed:
            self._compile(key, self._flattened(len(weights), others), tensors)
        return self._compiled[key](*tensors) if key in self._compiled else self._body.forward(weights, *others)

    def _compile(self, key: tuple, module: fx.GraphModule, tensors: list[Tensor]) -> None:
        try:
            self._compiled[key] = _torch.inductor_compile(module, tensors)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # such as no C++ compiler, no Triton, or bf16 on a GPU that lacks it
            self._has_failed = True
            reason = str(error).strip().partition("\n")[0]
            message = (
                f"Inductor cannot compile this model here ({type(error).__name__}: {reason}), so it runs as with "
                "compile=False: the same result, more slowly. Pass compile=False to skip the attempt."
            )
            warnings.warn(message, FxdpWarning, stacklevel=2)

    def _flattened(self, count: int, others: Sequence[Any]) -> fx.GraphModule:
        """The body as a function of tensors alone, with its numbers written in."""
        graph, root = fx.Graph(), nn.Module()
        root.body = self._body
        weights = [graph.placeholder(f"weight_{index}") for index in range(count)]
        args = [graph.placeholder(f"input_{i}") if isinstance(v, Tensor) else v for i, v in enumerate(others)]
        results = graph.call_module("body", (weights, *args))
        outputs = range(len(self._body.graph.output_node().args[0]))  # type: ignore[arg-type]
        graph.output(tuple(graph.call_function(operator.getitem, (results, index)) for index in outputs))
        return fx.GraphModule(root, graph)


def _signature(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype, value.requires_grad) if isinstance(value, Tensor) else value
