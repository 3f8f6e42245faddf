"""Moving some nodes of a graph into a module of their own."""

import operator
from collections.abc import Callable, Sequence

from torch import fx, nn

# Given the body and the nodes whose values it returns, it makes the module that calls it.
Wrap = Callable[[fx.GraphModule, list[fx.Node]], nn.Module]


def outline(
    root: nn.Module,
    name: str,
    nodes: Sequence[fx.Node],
    leading: Sequence[fx.Node],
    wrap: Wrap,
    outputs: list[fx.Node] | None = None,
) -> fx.Node:
    """Replace ``nodes`` by one call, which stands in the place of the last and takes ``leading`` first.

    No other node between them may depend on them. By default its ``outputs`` are the nodes that others use.
    """
    graph, inside = nodes[0].graph, set(nodes)
    sources = (source for node in nodes for source in node.all_input_nodes if source not in inside)
    inputs = list(dict.fromkeys([*leading, *sources]))
    outputs = [node for node in nodes if not inside.issuperset(node.users)] if outputs is None else outputs
    body = fx.Graph()
    copies = {source: body.placeholder(source.name) for source in inputs}
    for node in nodes:
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output(tuple(copies[node] for node in outputs))
    root.add_module(name, wrap(fx.GraphModule(root, body), outputs))
    with graph.inserting_before(nodes[-1]):
        call = graph.call_module(name, tuple(inputs))
        for index, node in enumerate(outputs):
            result = graph.create_node("call_function", operator.getitem, (call, index), name=node.name)
            node.replace_all_uses_with(result, lambda user: user not in inside)
    for node in reversed(nodes):
        graph.erase_node(node)
    return call
