"""What the passes read and write."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

import fxdp
from fxdp.costs import CostModel, cost_model
from fxdp.model.references import References
from fxdp.passes.meta import Meta, inherit
from fxdp.reporting import Row
from fxdp.reporting.paths import short_path

if TYPE_CHECKING:
    from fxdp.passes.analysis import Analysis
    from fxdp.passes.codegen.stages import Schedule

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_OUR_CODE = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, fxdp.__file__, __file__, os.path.realpath(__file__))
)


@dataclass(frozen=True)
class Argument:
    """A tensor that the caller passed: its name, and its batch axis if it has one."""

    name: str
    axis: int | None


@dataclass
class Program:
    """A captured call on its way to a data-parallel ``GraphModule``. Passes edit it in place.

    Attributes:
        module: The graph of the whole batch on one device.
        examples: The real value of each placeholder in the call that was traced.
        arguments: Placeholders of the caller's tensors.
        batch: The sympy symbol of the batch size.
        inductor: Inductor compiles the chunks of its stages.
        per_shard: The graph is that of one shard, and each replica runs all of it, as under ``nn.DataParallel``.
        is_pipeline: Each node stays on the device of its weights, and the shards pass through all devices.
        is_placed: fxdp has placed the layers of this pipeline, so its code was written for one device.
        lazy_results: Large results stay in shards until they are read.
        has_side_effects: The traced code changes Python objects or emits messages, all after the graph has run.
        has_handlers: The traced code has a ``try`` or a ``with``, which a failing operator would not reach.
        state: Placeholders of the tensors that the model holds, with their paths.
        held_in_place: Those among them that a CUDA graph reads or writes where they lie.
        bodies: For each stage, one pinned module per device.
        emitted: The data-parallel program, by number of replicas and the regions that it has.
    """

    module: fx.GraphModule
    examples: dict[fx.Node, Any]
    arguments: dict[fx.Node, Argument]
    references: References
    devices: tuple[torch.device, ...]
    batch: Any = None
    sync_batchnorm: bool = False
    inductor: bool = False
    per_shard: bool = False
    is_pipeline: bool = False
    is_placed: bool = False
    lazy_results: bool = False
    has_side_effects: bool = False
    has_handlers: bool = False
    state: dict[fx.Node, str] = field(default_factory=dict)
    held_in_place: set[fx.Node] = field(default_factory=set)
    analysis: "Analysis" = field(init=False)
    schedule: "Schedule" = field(init=False)
    bodies: list[list[fx.GraphModule]] = field(default_factory=list)
    emitted: dict[tuple[int, Any], fx.GraphModule] = field(default_factory=dict)

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    @property
    def results(self) -> list[fx.Node]:
        """The nodes whose values the user gets."""
        return self.graph.output_node().all_input_nodes

    @property
    def costs(self) -> CostModel:
        return cost_model(self.devices[0])

    @property
    def weight_devices(self) -> tuple[torch.device, ...]:
        """Where the model's own weights lie."""
        return self.devices if self.is_pipeline else self.devices[:1]

    @property
    def unit(self) -> str:
        """The report's word for one run of the per-sample work, on one part of the batch."""
        return "shard" if self.is_pipeline else "replica"

    def has_batch_axis(self, node: Any) -> bool:
        """Whether an axis of ``node`` depends on the batch size, or on the data, as a selection's does."""
        value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
        sizes = value.shape if isinstance(value, torch.Tensor) else ()
        return any(
            isinstance(size, torch.SymInt) and (self.batch in size.node.expr.free_symbols or size.node.hint is None)
            for size in sizes
        )


Pass = Callable[[Program], list[Row]]


def add_call(like: fx.Node, target: Callable | str, /, *args: Any, **kwargs: Any) -> fx.Node:
    """Insert a call before ``like``, as if the same line of the user's code had made it."""
    with like.graph.inserting_before(like):
        node = like.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )
    inherit(node, like, same_graph=True)
    return node


def substitute(node: fx.Node, value: Any) -> None:
    """Erase ``node`` and give its users ``value``, which may be a node or a constant."""
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda arg: value if arg is node else arg)
    node.graph.erase_node(node)


def needs_grad(node: fx.Node) -> bool:
    value = node.meta.get("example_value")
    return isinstance(value, torch.Tensor) and value.requires_grad


def example_size(size: Any) -> int:
    """The value of a size in the call that was traced, or one if that is zero or depends on the data."""
    return size if isinstance(size, int) else size.node.hint or 1


def is_users(path: str) -> bool:
    return not path.startswith(_OUR_CODE)


def user_line(stack_trace: str) -> str | None:
    """The innermost line of a formatted stack that lies outside torch and fxdp, as ``file:line``."""
    lines = [(path, line) for path, line, _ in _FRAME.findall(stack_trace) if is_users(path)]
    return f"{short_path(lines[-1][0])}:{lines[-1][1]}" if lines else None


def location(node: fx.Node) -> str:
    return user_line(node.stack_trace or "") or ("criterion" if Meta(node).criterion else "model")


def operator_name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


def identifier(path: str) -> str:
    """A variable name for generated code. The user's text must not get into that code as it is."""
    return re.sub(r"[^0-9A-Za-z]+", "_", path).strip("_") or "value"
