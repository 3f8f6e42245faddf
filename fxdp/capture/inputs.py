"""Matching a captured graph's inputs with the call that was traced."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fxdp import _torch, tree
from fxdp.arguments.call import Call
from fxdp.capture.observer import current_observer
from fxdp.model.references import References
from fxdp.passes.analysis.facts import quotient, symbols_in
from fxdp.passes.program import Argument, Program


def program_for(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    call: Call,
    references: References,
    devices: tuple[torch.device, ...],
) -> Program:
    """Make the `Program` of a captured graph.

    ``batch`` stays ``None`` if the graph does not depend on the batch size, or is fixed to one.
    """
    passed: dict[int, Argument] = {}
    for slot in reversed(call.slots):
        for path, leaf in tree.leaves(slot.value, slot.path):
            if isinstance(leaf, Tensor):
                passed[id(leaf)] = Argument(tree.describe(path), slot.role if isinstance(slot.role, int) else None)
    examples = dict(zip((node for node in module.graph.nodes if node.op == "placeholder"), inputs, strict=True))
    arguments = {node: passed[id(value)] for node, value in examples.items() if id(value) in passed}
    program = Program(module, examples, arguments, references, devices)
    observer = current_observer.get()
    program.has_side_effects = bool(observer.messages or _torch.traced_side_effects())
    program.has_handlers = observer.has_handlers
    if call.open_axes:
        _find_batch_axes(program, call)
        return program
    sizes = [node.meta["example_value"].shape[arg.axis] for node, arg in arguments.items() if arg.axis is not None]
    program.batch = _common_symbol(sizes + _given_batch_sizes(program, call))
    return program


def _given_batch_sizes(program: Program, call: Call) -> list[Any]:
    """Find the inputs that are the batch size. The size may be an input when its tensor is not."""
    sources = [f"L['batch'][0][0].size()[{axis}]" for _, _, axis in call.marks[:1]]
    return [node.meta["example_value"] for node in program.examples if _torch.source_name(node) in sources]


def _common_symbol(sizes: Sequence[Any]) -> sympy.Symbol | None:
    expressions = {size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes}
    return symbol if len(expressions) == 1 and isinstance(symbol := expressions.pop(), sympy.Symbol) else None


def _find_batch_axes(program: Program, call: Call) -> None:
    """The batch axes are those that the trace has found to be a multiple of the first open one."""
    _, first, axis = call.marks[0]
    sizes = [node.meta["example_value"].shape[axis] for node, value in program.examples.items() if value is first]
    program.batch = _common_symbol(sizes + _given_batch_sizes(program, call))
    for node, argument in program.arguments.items():
        shape = [
            size.node.expr if isinstance(size, torch.SymInt) else size for size in node.meta["example_value"].shape
        ]
        axes = [axis for axis, size in enumerate(shape) if program.batch in symbols_in(size)]
        is_batch = len(axes) == 1 and quotient(shape[axes[0]], program.batch) is not None
        program.arguments[node] = Argument(argument.name, axes[0] if is_batch else None)
