"""Copying nodes of the analysed graph into a new one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from fxdp import _torch
from fxdp.passes.analysis.facts import symbols_in
from fxdp.passes.meta import Meta, inherit


def add_placeholder(graph: fx.Graph, name: str) -> fx.Node:
    node = graph.placeholder(name)
    node.target = node.name  # which the graph has made unique and legal
    return node


def copy_node(graph: fx.Graph, node: fx.Node, lookup: Callable[[fx.Node], Any]) -> fx.Node:
    """Append ``node`` with its inputs replaced. Fake tensors stay behind, so that the trace can be freed."""

    def operand(source: fx.Node) -> Any:
        value = lookup(source)
        if source in Meta(node).contiguous_gradients:  # backward flattens the gradient, which puts it in order
            value = call("view_as", call("flatten", value), value)
        if Meta(node).takes_channels_last and source in node.args[:2]:
            return call("contiguous", value, memory_format=torch.channels_last)
        if source in Meta(node).copied_inputs:
            return call("clone", value, memory_format=torch.contiguous_format)
        return value

    def call(method: str, *values: fx.Node, **options: Any) -> fx.Node:
        inherit(added := graph.call_method(method, values, options), node)
        return added

    args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
    copy = graph.create_node(node.op, node.target, args, kwargs, node.name)  # type: ignore[arg-type]
    inherit(copy, node)
    if Meta(node).restores_layout:
        copy = call("contiguous", copy)
    return call("clone", copy) if Meta(node).must_copy else copy


def last_node(graph: fx.Graph) -> fx.Node:
    return next(iter(reversed(graph.nodes)))


def nodes_after(node: fx.Node) -> Iterator[fx.Node]:
    while (node := node.next).op != "root":
        yield node


class Sizes:
    """Computes sympy expressions in a graph, each once."""

    def __init__(self, graph: fx.Graph, symbol: Callable[[Any], fx.Node]) -> None:
        self._graph, self._symbol = graph, symbol
        self._done: dict[Any, Any] = {}

    def __getitem__(self, expression: Any) -> Any:
        if isinstance(expression, int):
            return expression
        if expression not in self._done:
            symbols: Mapping = {symbol: self._symbol(symbol) for symbol in sorted(symbols_in(expression), key=str)}
            self._done[expression] = _torch.emit_expression(self._graph, expression, symbols)
        return self._done[expression]
