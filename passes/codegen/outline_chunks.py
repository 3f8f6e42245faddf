"""Turning the marked nodes of each chunk into one call, and telling which chunks are alike."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx, nn

from fxdp.passes.meta import Meta, marked
from fxdp.passes.outlining import outline
from fxdp.runtime.launch.chunk import Chunk, ChunkSite
from fxdp.runtime.modes import InMode

_CONSTANTS = (int, float, complex, str, type(None), type(...), torch.dtype, torch.layout, torch.memory_format)


def outline_chunks(root: nn.Module, graph: fx.Graph, home: torch.device, pinned: torch.device) -> None:
    """Replace each chunk in the body of a stage, whose work on the device ``home`` has been moved to ``pinned``."""
    chunks = marked(graph, lambda meta: meta.site)
    compiled = {Meta(nodes[0]).block for nodes in chunks.values()}
    for node in graph.nodes:
        if Meta(node).block in compiled:  # the chunk is the checkpoint now
            Meta(node).block = None
    for number, (site, nodes) in enumerate(chunks.items()):
        device = pinned if site.traced_on == home else site.traced_on
        outline(root, f"compiled_{number}", nodes, (), functools.partial(_chunk, site, device, nodes))


def _chunk(
    site: ChunkSite, device: torch.device, nodes: list[fx.Node], body: fx.GraphModule, outputs: list[fx.Node]
) -> Chunk:
    inside = set(nodes)
    inputs = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
    buffers = [position for position, source in enumerate(inputs) if Meta(source).buffer]
    differentiable, draws = [Meta(node).has_gradient for node in outputs], any(Meta(node).draws for node in nodes)
    return Chunk(site, body, device, _structure(body), buffers, differentiable, draws)


def _structure(body: fx.GraphModule) -> Hashable:
    """All that decides what ``body`` computes, apart from its arguments and from the device that it runs on."""
    numbers = {node: number for number, node in enumerate(body.graph.nodes)}

    def describe(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return "node", numbers[value]
        if isinstance(value, fx.GraphModule):
            return _structure(value)
        if isinstance(value, InMode):
            return describe(value.function), value.mode
        if isinstance(value, torch.device):
            return "device", value.type
        return (type(value), value) if isinstance(value, _CONSTANTS) else ("object", id(value))

    def target(node: fx.Node) -> Any:
        if node.op == "placeholder":
            return None
        return getattr(body, str(node.target)) if node.op in ("get_attr", "call_module") else node.target

    return repr([(n.op, describe(target(n)), fx.node.map_aggregate((n.args, n.kwargs), describe)) for n in numbers])
