"""Pin devices: one copy of each stage per device, in which every device that the code names is that one."""

from typing import Any

import torch
from torch import fx, nn

from fxdp.passes.codegen.casts import cast_before_chunks
from fxdp.passes.codegen.chunks import mark_chunks
from fxdp.passes.codegen.outline_chunks import outline_chunks
from fxdp.passes.codegen.stage_body import StageBody
from fxdp.passes.meta import Meta
from fxdp.passes.normalize.open_blocks import close_blocks
from fxdp.passes.normalize.record_modes import apply_modes
from fxdp.passes.program import Program, location, operator_name
from fxdp.reporting import Row

NAME = "pin devices"


def pin_devices(program: Program) -> list[Row]:
    home = program.devices[0]
    bodies = {plan: StageBody(program, plan) for plan in program.schedule.stages}
    rows = mark_chunks(program, [(plan, body, home) for plan, body in bodies.items()])
    for plan, body in bodies.items():
        graph = body.graph
        if plan.compiled:
            cast_before_chunks(program, plan, body)
        variants = [(device, index == 0) for index, device in enumerate(program.devices)]
        pinned = {variant: pin(program.module, graph, home, *variant) for variant in set(variants)}
        program.bodies.append([pinned[variant] for variant in variants])
        for node in graph.nodes:
            if names_device(node, home):
                rows.append(Row(NAME, location(node), f"{operator_name(node)} on {home}", "on each replica's device"))
    has_criterion = any(Meta(node).criterion for plan in program.schedule.stages for node in plan.nodes)
    copies = f"a copy each on {', '.join(map(str, program.devices))}"
    return [*rows, Row(NAME, "model and criterion" if has_criterion else "model", "per-sample work", copies)]


def pin(root: nn.Module, graph: fx.Graph, home: torch.device, device: torch.device, is_first: bool) -> fx.GraphModule:
    """A stage's graph as a module that does on ``device`` the work which was traced on ``home``."""
    pinned = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    pinned.output(pinned.graph_copy(graph, copies))
    for node, copy in copies.items():
        Meta(copy).writes = [origin and copies.get(origin) for origin in Meta(node).writes]
        if Meta(node).first_only and not is_first:
            pinned.erase_node(copy)
        elif device != home:
            retarget(copy, home, device)
    apply_modes(pinned, {home.type: device.type})
    parts = nn.Module()  # a GraphModule would write its code before the graph is finished
    for node in pinned.find_nodes(op="get_attr"):
        inner = getattr(root, str(node.target))
        setattr(parts, str(node.target), pin(inner, inner.graph, home, device, is_first))
    outline_chunks(parts, pinned, home, device)
    close_blocks(parts, pinned)
    return fx.GraphModule(parts, pinned)


def _is_like(value: Any, home: torch.device, may_be_text: bool) -> bool:
    if may_be_text and isinstance(value, str):
        return value.partition(":")[0] == home.type
    if may_be_text and type(value) is int:
        return home.type != "cpu"
    return isinstance(value, torch.device) and value.type == home.type


def names_device(node: fx.Node, home: torch.device) -> bool:
    if node.op == "call_method" and node.target == home.type:
        return True
    in_args = any(_is_like(arg, home, node.target == "to") for arg in node.args)
    return in_args or _is_like(node.kwargs.get("device"), home, True)


def retarget(node: fx.Node, home: torch.device, device: torch.device | fx.Node) -> fx.Node:
    """Make ``node`` use ``device`` in place of any of the type of ``home``. Returns the node that now has its value."""
    if node.op == "call_method" and node.target == home.type:
        node.target, node.args, node.kwargs = "to", (node.args[0], device), {}
    elif names_device(node, home):
        node.args = tuple(device if _is_like(arg, home, node.target == "to") else arg for arg in node.args)
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    elif Meta(node).makes_tensor and home.type == "cpu":
        with node.graph.inserting_after(node):  # made on the default device
            moved = node.graph.call_method("to", (node, device))
        Meta(moved).block, Meta(moved).site = Meta(node).block, Meta(node).site
        node.replace_all_uses_with(moved, lambda user: user is not moved)
        return moved
    return node
