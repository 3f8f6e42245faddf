"""A stage's operators compiled by Inductor, once for each shape that repeats.

Compiled code has one backward, which needs a gradient for each of its outputs and has no derivative itself. So a stage
is compiled for the outputs that its last backward reached, and any other backward runs the uncompiled code instead.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdp import _torch
from fxdp.costs import cost_model
from fxdp.errors import FxdpWarning
from fxdp.progress import Activity
from fxdp.runtime.history import Grads, is_differentiable
from fxdp.runtime.launch.compiled_call import CompiledCall


class CompiledBody:
    """Runs a stage through Inductor. Only replicas on one device share it, as the compiled code names the device.

    Args:
        differentiable: For each output, whether it has a gradient.

    Attributes:
        reached: The positions of the outputs that got a gradient in the latest backward, if there has been one.
    """

    def __init__(self, body: fx.GraphModule, device: torch.device, differentiable: Sequence[bool]) -> None:
        self.body, self.device, self._differentiable, self._costs = body, device, differentiable, cost_model(device)
        self.reached: frozenset[int] | None = None
        self._compiled: dict[tuple, Callable] = {}
        self._reached_in: int | None = None
        self._reruns, self._is_off = 0, False

    def run(self, weights: Sequence[Tensor], *others: Any) -> Sequence[Tensor]:
        weights, reached = list(weights), self.reached if torch.is_grad_enabled() else None
        tensors = [*weights, *(value for value in others if isinstance(value, Tensor))]
        key = torch.is_grad_enabled(), reached, *map(_signature, [*weights, *others])
        if key not in self._compiled and len(self._compiled) < self._costs.compiled_shapes and not self._is_off:
            self._compile(key, self._flattened(len(weights), others, reached), tensors)
        if key not in self._compiled:
            return self.run_uncompiled(weights, *others)
        if not (torch.is_grad_enabled() and any(map(is_differentiable, tensors))):
            return self._compiled[key](*tensors)
        call = CompiledCall(self._compiled[key], self.body.forward, self.device, self._note_rerun)
        return call(weights, others, self._differentiable)

    def run_uncompiled(self, weights: Sequence[Tensor], *others: Any) -> Sequence[Tensor]:
        """Run the body as it is, and learn from its backward which outputs to compile for."""
        outputs = list(self.body.forward(weights, *others))
        for position, output in enumerate(outputs if not self._is_off else ()):
            if output.requires_grad:  # an alias, since the body itself may use the output further
                outputs[position] = _torch.UNSAFE_VIEW(output, output.shape)
                outputs[position].register_hook(functools.partial(self._note_gradient, position))
        return outputs

    def _note_gradient(self, position: int, grad: Tensor | None) -> None:
        if self._reached_in != _torch.backward_id():
            self._reached_in, self.reached = _torch.backward_id(), frozenset()
        self.reached = (self.reached or frozenset()) | (set() if grad is None else {position})
        if torch.is_grad_enabled():  # which it is only under create_graph
            self._turn_off()

    def _note_rerun(self, grads: Grads) -> None:
        self._reruns += self._reached_in != _torch.backward_id()  # replicas that share a device count as one
        for position, grad in enumerate(grads):
            self._note_gradient(position, grad)
        if self._reruns > self._costs.tolerated_reruns:
            self._turn_off()

    def _turn_off(self) -> None:
        self._is_off, self._compiled = True, {}

    def _compile(self, key: tuple, module: fx.GraphModule, tensors: list[Tensor]) -> None:
        try:
            with Activity(f"compiling kernels for {self.device} with Inductor"):
                self._compiled[key] = _torch.inductor_compile(module, tensors)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # such as no C++ compiler, no Triton, or bf16 on a GPU that lacks it
            self._is_off = True
            reason = str(error).strip().partition("\n")[0]
            message = (
                f"Inductor cannot compile this model here ({type(error).__name__}: {reason}), so it runs as with "
                "compile=False: the same result, more slowly. Pass compile=False to skip the attempt."
            )
            warnings.warn(message, FxdpWarning, stacklevel=2)

    def _flattened(self, count: int, others: Sequence[Any], reached: frozenset[int] | None) -> fx.GraphModule:
        """The body as a function of tensors alone, with its numbers written in and its other outputs detached."""
        graph, root = fx.Graph(), nn.Module()
        root.body = self.body
        weights = [graph.placeholder(f"weight_{index}") for index in range(count)]
        args = [graph.placeholder(f"input_{i}") if isinstance(v, Tensor) else v for i, v in enumerate(others)]
        results = graph.call_module("body", (weights, *args))
        positions = range(len(self._differentiable))
        outputs = [graph.call_function(operator.getitem, (results, position)) for position in positions]
        for position in set(positions) - reached if reached is not None else ():
            outputs[position] = graph.call_method("detach", (outputs[position],))
        graph.output(tuple(outputs))
        return fx.GraphModule(root, graph)


def _signature(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype, value.requires_grad) if isinstance(value, Tensor) else value
