"""Open the nodes that hold subgraphs: checkpointed blocks and custom autograd functions."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from fxdp import _torch
from fxdp.errors import CaptureError
from fxdp.passes.meta import Block, Meta
from fxdp.passes.outlining import outline
from fxdp.passes.program import Program, location, needs_grad, substitute
from fxdp.reporting import Row
from fxdp.runtime.modes import Checkpointed, apply_function

NAME = "open blocks"


def open_blocks(program: Program) -> list[Row]:
    """Inline checkpointed blocks, marking their nodes, so that the analysis sees one flat graph.

    Dynamo's own nodes cannot be kept: its checkpoint forgets the random state, and its autograd function has no
    second derivative.
    """
    rows: list[Row] = []
    _open(program.module, itertools.count(), rows)
    return rows


def _open(module: fx.GraphModule, numbers: Iterator[int], rows: list[Row]) -> None:
    for node in list(module.graph.nodes):
        if not isinstance(node.target, _torch.HigherOrderOperator):
            continue
        if node.target.name() == "tag_activation_checkpoint":
            rows.append(Row(NAME, location(node), "checkpointed block", "analysed inside, checkpointed per shard"))
            _inline(module, node, numbers, rows)
        elif node.target.name() == "autograd_function_apply" and not node.kwargs.get("dirty_idx"):
            rows.append(Row(NAME, location(node), "custom autograd function", "analysed in forward and backward"))
            _restore_function(module, node)
        else:
            raise CaptureError(f"torch's {node.target.name()} operator cannot be split ({location(node)})")


def _check_reentrant(node: fx.Node) -> None:
    """Refuse a reentrant checkpoint that may cut gradients off.

    It passes gradients only to the results that it returns, and only if an argument needs one.
    The graph tells neither arguments from what the block closes over, nor what it returns from what it stores.
    """
    results = [user for user in node.users if user.users and needs_grad(user)]
    sources = [source.meta["example_value"] for source in node.all_input_nodes if needs_grad(source)]
    if results and all(isinstance(source, nn.Parameter) for source in sources):
        doubt = "whose inputs need no gradient"
    elif len(results) > 1 and _torch.traced_side_effects():
        doubt = "that may store a tensor"
    else:
        return
    raise CaptureError(f"a checkpoint {doubt} cuts gradients off unless use_reentrant=False ({location(node)})")


def _inline(module: fx.GraphModule, node: Any, numbers: Iterator[int], rows: list[Row]) -> None:
    attribute, *operands = node.args
    body = getattr(module, attribute.target)
    _open(body, numbers, rows)
    block = Block(next(numbers), node.kwargs.get("use_reentrant") is not False)
    if block.is_reentrant:
        _check_reentrant(node)
    copies = dict(zip(body.graph.find_nodes(op="placeholder", sort=False), operands, strict=True))
    with module.graph.inserting_before(node):
        for inner in body.graph.nodes:
            if inner.op not in ("placeholder", "output"):
                copy = copies[inner] = module.graph.node_copy(inner, copies.__getitem__)
                Meta(copy).block = block
                if inner.op == "get_attr":
                    copy.target = f"block_{block.number}_{inner.target}"
                    setattr(module, copy.target, getattr(body, inner.target))
    results: Any = fx.map_arg(body.graph.output_node().args[0], copies.__getitem__)
    for user in list(node.users):
        substitute(user, results[user.args[1]])
    module.graph.erase_node(node)
    if not attribute.users:
        module.graph.erase_node(attribute)


def _restore_function(module: fx.GraphModule, node: Any) -> None:
    forward, backward = (getattr(module, attribute.target) for attribute in node.args[:2])
    for body in (forward, backward):
        if any(isinstance(inner.target, _torch.HigherOrderOperator) for inner in body.graph.nodes):
            raise CaptureError(f"a custom autograd function calls another ({location(node)})")
        switches = body.graph.find_nodes(op="call_function", target=_torch.SET_GRAD_ENABLED)
        if len(switches) > 2:
            raise CaptureError(f"a custom autograd function turns gradients on ({location(node)})")
        for switch in switches:
            body.graph.erase_node(switch)

    # Some releases also return every intermediate, which would give it a history that it does not have.
    output = forward.graph.output_node()
    results, saved = output.args[0]
    grads = backward.graph.find_nodes(op="placeholder")[: len(results)]
    picked = {user.args[1] for user in node.users if user.users}
    kept = [index for index, grad in enumerate(grads) if grad.users or index in picked]
    output.args = ((tuple(results[index] for index in kept), saved),)
    for index, grad in enumerate(grads):
        if index not in kept:
            backward.graph.erase_node(grad)
    for user in list(node.users):
        if user.users:
            user.update_arg(1, kept.index(user.args[1]))
        else:
            module.graph.erase_node(user)
    forward.recompile()
    backward.recompile()

    constant = tuple(kept.index(index) for index in node.kwargs["non_differentiable_idx"] if index in kept)
    node.target, node.args, node.kwargs = apply_function, (*node.args[:2], constant, *node.args[2:]), {}


def close_blocks(root: nn.Module, graph: fx.Graph) -> None:
    """Put each run of nodes from one checkpointed block back under ``checkpoint``."""
    nodes = list(graph.nodes)  # groupby would not end on fx's own iterator
    runs = [(block, list(run)) for block, run in itertools.groupby(nodes, lambda node: Meta(node).block)]
    for block, run in runs:
        inside = set(run)
        # Recomputing a run that changes its own inputs would start from the changed values.
        if block is not None and all(inside.issuperset(Meta(node).writes) for node in run):
            _outline(root, block, run)


def _outline(root: nn.Module, block: Block, run: list[fx.Node]) -> None:
    hoisted = [node for node in run if Meta(node).before_block]
    run = [node for node in run if node not in hoisted]
    if not run:
        return
    for node in hoisted:  # checkpoint tells the device whose random state to keep from its arguments
        run[0].prepend(node)
    inside = set(run)
    sources = (source for node in run for source in node.all_input_nodes if source not in inside)
    buffers = list(dict.fromkeys(source for source in sources if Meta(source).buffer))
    draws = any(Meta(node).draws for node in run)
    stops_early = not (buffers and block.is_reentrant)  # that variant repeats even the last update
    name = f"checkpointed_{len(list(root.children()))}"
    outline(root, name, run, buffers, lambda body, _: Checkpointed(body, len(buffers), draws, stops_early))
