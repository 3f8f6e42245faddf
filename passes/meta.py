"""What the passes tell each other through ``node.meta``."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from fxdp.runtime.launch.chunk import ChunkSite
from fxdp.runtime.modes import Mode


class Block(NamedTuple):
    """One call of ``checkpoint``."""

    number: int
    is_reentrant: bool


class Meta:
    """A typed view of ``node.meta``: read or assign ``Meta(node).block``. Only ``example_value`` is read directly."""

    # In the captured graph.
    nn_module_stack: Mapping[str, tuple[str, type]] = {}  # from Dynamo: each module call around it, with path and class
    replaced: bool = False  # a number in whose place capture has put its tensor
    mode: Mode | None = None  # the no_grad, inference_mode and autocast around it
    block: Block | None = None  # the checkpointed block that it is in, which each replica recomputes alone
    joint_block: Block | None = None  # in place of `block`, if all devices recompute it together
    assertion: bool = False  # the user's assert on a tensor; nothing is moved past it
    criterion: bool = False  # part of the criterion, not of the model
    loss_terms: bool = False  # a loss whose reduction has been taken out
    collective: bool = False  # a BatchNorm that takes all shards and returns all shards
    across_processes: bool = False  # a collective in which other processes take part
    must_copy: bool = False  # it copies for the whole batch, but might return a view for a shard
    takes_channels_last: bool = False  # a convolution whose input and weight are brought into that layout
    restores_layout: bool = False  # its result is made contiguous, as it would be but for that layout of its input
    contiguous_gradients: Sequence[fx.Node] = ()  # the inputs that must not get their gradient in that layout
    copied_inputs: Sequence[fx.Node] = ()  # the user's tensors that it copies for the whole batch before it uses them

    # In the graphs that are generated from it, which also have `mode`, `block` and `joint_block`.
    draws: bool = True  # false if it is known to draw no random numbers
    writes: Sequence[fx.Node | None] = ()  # the nodes whose memory it changes, other than buffers; None for an input
    buffer: bool = False  # a tensor of the model that may be updated in place
    first_only: bool = False  # an update of a buffer, which the other replicas leave out
    makes_tensor: bool = False  # it takes no tensor, so its result lies on the default device unless it names one
    before_block: bool = False  # it fetches a weight, and is moved in front of its checkpointed block
    site: ChunkSite | None = None  # the chunk that it belongs to, which Inductor compiles
    has_gradient: bool = False  # known only for the nodes of a chunk
    region: int | None = None  # the number of the CUDA graph across all devices that holds it

    def __init__(self, node: fx.Node) -> None:
        self.__dict__ = node.meta


def marked(graph: fx.Graph, mark: Callable[[Meta], Any]) -> dict[Any, list[fx.Node]]:
    """The nodes that have a mark, apart from the output, by that mark."""
    found = defaultdict(list)
    for node in graph.nodes:
        if (group := mark(Meta(node))) is not None and node.op != "output":
            found[group].append(node)
    return found


def inherit(node: fx.Node, source: fx.Node, same_graph: bool = False) -> None:
    """Give ``node`` the mode and the user's line of ``source``; within one graph, also its block and criterion."""
    keys = ("mode", "stack_trace", *(("block", "joint_block", "criterion") if same_graph else ()))
    node.meta = {key: source.meta[key] for key in keys if key in source.meta}
