"""Bringing the graphs of torch 2.10 into the form that later releases give them."""

import operator
from typing import Any

import torch
from torch import fx

from fxdp.errors import CaptureError


def is_boxed_float(result: Any) -> bool:
    """Whether torch 2.10 will unpack this result of a graph, and trace the function mode that it meets in doing so."""
    return torch.__version__ < "2.11" and getattr(result, "target", None) is torch.scalar_tensor


def modernize_graph(module: fx.GraphModule) -> None:
    """Rewrite a graph from Dynamo and its subgraphs in place. On a later torch this does nothing."""
    if torch.__version__ >= "2.11":
        return
    for owner in [owner for owner in module.modules() if isinstance(owner, fx.GraphModule)]:
        for node in list(owner.graph.nodes):
            if getattr(node.target, "__name__", None) == "_check_is_size":  # an assertion of the same follows it
                owner.graph.erase_node(node)
            elif "args_tensor_mask" in node.kwargs:
                _modernize_function(owner, node)
        owner.recompile()


def _modernize_function(module: fx.GraphModule, node: Any) -> None:
    """Rewrite a custom function's graphs, which took a context, gave one result bare and no closure's gradient."""
    forward, backward = (getattr(module, attribute.target) for attribute in node.args[:2])
    for body in (forward, backward):
        context = body.graph.find_nodes(op="placeholder", sort=False)[0]
        if context.users:
            raise CaptureError("a custom autograd function passes its context on")
        body.graph.erase_node(context)

    output = forward.graph.output_node()
    results, saved = output.args[0]
    if isinstance(results, fx.Node):
        results = (results,)
        with module.graph.inserting_after(node):
            only = module.graph.call_function(operator.getitem, (node, 0))
        only.meta = dict(node.meta)
        node.meta["example_value"] = (node.meta["example_value"],)
        node.replace_all_uses_with(only, lambda user: user is not only)
    with forward.graph.inserting_before(output):
        views = [forward.graph.call_method("view_as", (r, r)) if _is_input(r) else r for r in results]
    output.args = ((tuple(views), saved),)

    output = backward.graph.output_node()
    grads = output.args[0] if isinstance(output.args[0], (tuple, list)) else (output.args[0],)
    output.args = ((*grads, *[None] * (len(node.args[2:]) - len(grads))),)
    forward.recompile()
    backward.recompile()


def _is_input(result: Any) -> bool:
    return isinstance(result, fx.Node) and result.op == "placeholder"
