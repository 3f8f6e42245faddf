"""Declare ``flex_attention`` per sample. Its ``score_mod`` and ``mask_mod`` must still see each row's own number."""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxdp import _torch, tree
from fxdp.declared.arguments import Operand
from fxdp.declared.call import Behaviour, DeclaredCall, Result
from fxdp.declared.registry import Declaration
from fxdp.passes.program import Program, add_call, example_size
from fxdp.reporting import Row
from fxdp.runtime.ops.flex_attention import KernelVariant, attend

_SCORE_ARGUMENTS, _MASK_ARGUMENTS = 5, 4  # the last four of each are the row, the head and two positions

_functions: dict[str, Callable] = {}  # by their code, so that like layers share a compiled kernel


def declare_flex_attention(program: Program) -> list[Row]:
    """Make each call a node of declared code, also within checkpointed blocks. The analysis reports it as such."""
    for module in [own for own in program.module.modules() if isinstance(own, fx.GraphModule)]:
        calls = [node for node in module.graph.nodes if isinstance(node.target, _torch.HigherOrderOperator)]
        for node in calls:
            if node.target.name() == "flex_attention":  # type: ignore[union-attr]
                _Rewrite(module, node).run()
                module.recompile()
    return []


class _Rewrite:
    def __init__(self, module: fx.GraphModule, node: Any) -> None:
        self._module, self._node = module, node
        self._query = node.args[0].meta["example_value"]
        self._operands: list[fx.Node] = []
        self._axes: list[int | None] = []

    def run(self) -> None:
        node = self._node
        *inputs, score, (*blocks, mask), scale, options, score_captures, mask_captures = node.args
        graphs = [getattr(self._module, attribute.target).graph for attribute in (score, mask)]
        if any(graph.find_nodes(op="get_attr") for graph in graphs):
            return  # a constant tensor lies on the first device, so the capture ends
        inputs = [self._operand(own, self._has_batch(own)) for own in inputs]
        score_mod, score_captures = self._modification(graphs[0], _SCORE_ARGUMENTS, score_captures)
        mask_mod, mask_captures = self._modification(graphs[1], _MASK_ARGUMENTS, mask_captures)
        blocks = tuple(map(self._block_table, blocks))
        settings = self._operand(scale, False), dict(options), (score_captures, mask_captures)
        for unused in [use for use in node.users if not use.users]:
            self._module.graph.erase_node(unused)
        examples, uses = node.meta["example_value"], list(node.users)
        used = tuple(use.args[1] for use in uses)
        template = (*inputs, KernelVariant(score_mod, mask_mod, used), blocks, *settings), dict[str, Any]()

        # The result has the heads and the positions in the query's order, which a later ``view`` may rely on.
        swaps = [
            not index and example_size(examples[0].stride(1)) < example_size(examples[0].stride(2)) for index in used
        ]
        results = tuple(Result((), examples[index].dtype, examples[index].requires_grad, 0) for index in used)
        run = functools.partial(_swapped, attend, swaps)
        fake = functools.partial(_swapped, functools.partial(_fake, [own.dtype for own in examples]), swaps)
        declaration = Declaration(attend, "flex_attention", run, inspect.signature(attend), multiply_adds=_count)
        behaviour = Behaviour(tuple(map(Operand, range(len(used)))), results, fake=fake)
        node.target, node.args = DeclaredCall(declaration, template, self._axes, (), behaviour), tuple(self._operands)
        for index, (use, is_swapped) in enumerate(zip(uses, swaps, strict=True)):
            use.args = node, index
            if is_swapped:
                use.op, use.target, use.args = (
                    "call_method",
                    "transpose",
                    (add_call(use, operator.getitem, node, index), 1, 2),
                )
        for attribute in {score, mask}:
            if not attribute.users:
                self._module.graph.erase_node(attribute)

    def _operand(self, value: Any, is_split: bool) -> Any:
        if not isinstance(value, fx.Node):
            return value
        self._operands.append(value)
        self._axes.append(0 if is_split else None)
        return Operand(len(self._operands) - 1)

    def _has_batch(self, node: fx.Node) -> bool:
        value = node.meta["example_value"]
        is_table = isinstance(value, Tensor) and value.dim() > 0
        return is_table and _torch.statically_known_true(value.shape[0] == self._query.shape[0])

    @functools.cached_property
    def _rows(self) -> fx.Node:
        """The number of each row in the whole batch."""
        count = add_call(self._node, "size", self._node.args[0], 0)
        return add_call(self._node, torch.arange, count, dtype=torch.int32, device=self._query.device)

    def _block_table(self, part: Any) -> Any:
        """A part of the block mask. One that was made for a fixed number of rows is read at the shard's rows."""
        value = part.meta["example_value"] if isinstance(part, fx.Node) else None
        if not isinstance(value, Tensor) or _torch.statically_known_true(value.shape[0] == 1):
            return self._operand(part, False)
        return self._operand(
            part if self._has_batch(part) else add_call(self._node, "index_select", part, 0, self._rows), True
        )

    def _modification(self, original: fx.Graph, count: int, captures: tuple) -> tuple[Callable, tuple]:
        """One of the two functions as a shard runs it, and the operands that it closes over.

        A tensor that it reads only as ``tensor[row]`` is split. Every other use of the row gets the whole batch's.
        """
        graph = fx.Graph()
        graph.output(graph.graph_copy(original, {}))
        parameters = [node for node in graph.nodes if node.op == "placeholder"]
        row, operands, local = parameters[count - 4], [], set[fx.Node]()
        for parameter, capture in zip(parameters[count:], captures, strict=True):
            if not parameter.users:  # as the sizes of the tensors are
                graph.erase_node(parameter)
                continue
            is_split = self._has_batch(capture) and all(_reads_row(use, parameter, row) for use in parameter.users)
            local.update(parameter.users if is_split else ())
            operands.append(self._operand(capture, is_split))
        if others := [use for use in row.users if use not in local]:
            with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
                number = graph.call_function(operator.getitem, (graph.placeholder("rows"), row))
            for use in others:
                use.replace_input_with(row, number)
            operands.append(self._operand(self._rows, True))
        _follow_device(graph, row, self._query.device)
        for position, node in enumerate(graph.nodes):
            node.name, node.type = f"value_{position}", None
            node.target = node.name if node.op == "placeholder" else node.target
        module = fx.GraphModule(torch.nn.Module(), graph)
        return _functions.setdefault(module.code, module), tuple(operands)


def _reads_row(use: fx.Node, table: fx.Node, row: fx.Node) -> bool:
    """Whether ``use`` is ``table[row]`` or ``table[row, ...]``, with no further use of either."""
    if use.target is not operator.getitem or use.args[0] is not table:
        return False
    first, *others = use.args[1] if isinstance(use.args[1], tuple) and use.args[1] else (use.args[1],)
    return first is row and not any(other is row or other is table for other in others)


def _follow_device(graph: fx.Graph, row: fx.Node, home: torch.device) -> None:
    """Have the nodes that name the first device use that of their shard."""

    def follow(arg: Any) -> Any:
        is_home = isinstance(arg, (str, torch.device)) and str(arg) in (str(home), home.type)
        return graph.call_function(getattr, (row, "device")) if is_home else arg

    for node in [own for own in graph.nodes if own.op.startswith("call")]:
        with graph.inserting_before(node):
            node.args, node.kwargs = (
                tuple(map(follow, node.args)),
                {key: follow(arg) for key, arg in node.kwargs.items()},
            )


def _swapped(function: Callable, swaps: list[bool], *args: Any) -> tuple[Tensor, ...]:
    return tuple(own.transpose(1, 2) if swap else own for own, swap in zip(function(*args), swaps, strict=True))


def _fake(
    dtypes: list[torch.dtype], query: Tensor, key: Tensor, value: Tensor, kind: KernelVariant, *others: Any
) -> list:
    history = sum(tensor.sum() for tensor in tree.tensors((query, key, value, others[-1])) if tensor.requires_grad)
    shapes = (*query.shape[:-1], value.shape[-1]), query.shape[:-1], query.shape[:-1]
    return [(query.new_empty(shapes[position]) + history).to(dtypes[position]) for position in kind.wanted]


def _count(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> int:
    """As for other attention, masked positions count too."""
    return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
