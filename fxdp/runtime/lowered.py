"""The module that `fxdp.lower` returns, and what its code calls.

Pickles refer to the names in this module, so they must not move or change.
"""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from fxdp import tree
from fxdp._torch import MODULE_TABLES, child_table, mark_as_replica
from fxdp.errors import FxdpError
from fxdp.runtime.modes import Checkpointed
from fxdp.runtime.stored_callables import StoredAs, storable

_LOWER_AGAIN = "Lower the model again with such arguments, or use fxdp.parallelize, which traces as needed."
_Modes = dict[bool, dict[str, bool]]  # for each graph, the ``training`` flag of each part when it was traced


def outline(leaf: Any, batch_axis: int | None = None) -> Any:
    """A tensor's dtype and shape, with ``None`` for the batch axis; any other value as it is."""
    if not isinstance(leaf, Tensor):
        return leaf
    return (leaf.dtype, *(None if axis == batch_axis else size for axis, size in enumerate(leaf.shape)))


def check_argument(name: str, value: Any, expected: tuple) -> None:
    leaves = list(tree.leaves(value, (name,)))
    if len(leaves) != len(expected):
        raise FxdpError(
            f"This module was lowered for {name} with {len(expected)} parts, not {len(leaves)}. {_LOWER_AGAIN}"
        )
    for (path, leaf), traced in zip(leaves, expected, strict=True):
        batch_axis = traced.index(None) - 1 if isinstance(traced, tuple) and None in traced else None
        if (found := outline(leaf, batch_axis)) != traced:
            raise FxdpError(
                f"This module was lowered for {tree.describe(path)}={traced!r}, not {found!r}. {_LOWER_AGAIN}"
            )


def check_rows(holds: bool, condition: str) -> None:
    if not holds:
        raise FxdpError(f"This module was lowered for batches with {condition}. {_LOWER_AGAIN}")


def check_dtypes(tensors: tuple[Tensor, ...], expected: tuple[tuple[str, torch.dtype], ...]) -> None:
    for tensor, (name, dtype) in zip(tensors, expected, strict=True):
        if tensor.dtype != dtype:
            raise FxdpError(
                f"This module was lowered with {name} as {dtype}, not {tensor.dtype}, and its graph may name that "
                "dtype. Convert the model first, then lower it."
            )


def _check_modes(module: "LoweredModule", args: tuple) -> None:
    for path, each in module.named_modules():
        if module._traced_modes.get(path, each.training) != each.training:
            found, traced = ("training", "eval") if each.training else ("eval", "training")
            raise FxdpError(
                f"{f'The part {path!r}' if path else 'This module'} is in {found} mode, but the lowered graph runs it "
                f"in {traced} mode. Call train() or eval() on the whole module, or set the part's mode on the model "
                "and lower it again."
            )


def size(*sizes: int) -> torch.Size:
    return torch.Size(sizes)


def part(value: Any, path: tuple) -> Any:
    for key in path:
        value = (tree.children(value) or {})[key]
    return value


class Like:
    """Makes a container of the type of an example."""

    def __init__(self, example: Any) -> None:
        self._example = example

    def __call__(self, parts: dict[Any, Any]) -> Any:
        return tree.rebuild(self._example, parts)


class LoweredModule(fx.GraphModule):
    """A ``GraphModule`` with one graph for training and one for eval mode.

    Its base class loses that in every kind of copy, so each is redefined.
    """

    def __init__(self, root: nn.Module, graphs: dict[bool, fx.Graph], modes: _Modes, training: bool) -> None:
        empty = fx.Graph()
        empty.output(None)
        super().__init__(nn.Module(), empty, "LoweredModule")
        self._constants = {name: value for name, value in vars(root).items() if name not in vars(nn.Module())}
        vars(self).update(self._constants, **{table: copy.copy(vars(root)[table]) for table in MODULE_TABLES})
        self._graphs, self._modes = graphs, modes
        self.graph, self._traced_modes, self.training = graphs[training], modes[training], training
        self.register_forward_pre_hook(_check_modes)

    def train(self, mode: bool = True) -> Self:
        if self.graph is not self._graphs[bool(mode)]:
            self.graph = self._graphs[bool(mode)]
        self._traced_modes = self._modes[bool(mode)]
        super().train(mode)
        for path, each in self.named_modules():
            each.training = self._traced_modes.get(path, each.training)
        return self

    def _replicate_for_data_parallel(self) -> Self:
        replica = object.__new__(type(self))
        vars(replica).update(vars(self), **{table: copy.copy(vars(self)[table]) for table in MODULE_TABLES})
        mark_as_replica(replica)
        return replica

    def _root(self) -> nn.Module:
        """A plain module with the same tensors, parts and constants."""
        root = nn.Module()
        vars(root).update(self._constants, **{table: vars(self)[table] for table in MODULE_TABLES})
        return root

    def _rebuilt_on(self, root: nn.Module) -> "LoweredModule":
        listings = {mode: _listing(graph) for mode, graph in self._graphs.items()}
        return _restore(root, listings, self._modes, self.training)

    def __reduce__(self) -> tuple:
        listings = {mode: _listing(graph, storable) for mode, graph in self._graphs.items()}
        return _restore, (_with_storable_parts(self._root()), listings, self._modes, self.training)

    def __copy__(self) -> "LoweredModule":
        return self._rebuilt_on(self._root())

    def __deepcopy__(self, memo: dict) -> "LoweredModule":
        return self._rebuilt_on(copy.deepcopy(self._root(), memo))


def _with_storable_parts(module: nn.Module) -> nn.Module:
    """A shallow copy in which the graphs of checkpoints and custom functions are pickled as listings.

    A ``GraphModule`` is stored as its code and traced again when it is loaded, which fails for the calls into fxdp.
    """
    result = nn.Module.__new__(nn.Module if isinstance(module, fx.GraphModule) else type(module))
    state = vars(nn.Module()) if isinstance(module, fx.GraphModule) else vars(module)
    vars(result).update(state, **{table: copy.copy(vars(module)[table]) for table in MODULE_TABLES})
    children: dict[str, Any] = child_table(result)
    for name, child in children.items():
        if isinstance(child, fx.GraphModule):
            children[name] = StoredAs(_restore_part, _with_storable_parts(child), _listing(child.graph, storable))
        elif isinstance(child, Checkpointed):
            children[name] = _with_storable_parts(child)
    return result


def _listing(graph: fx.Graph, convert: Callable[[Any], Any] = lambda value: value) -> list[tuple]:
    """The nodes as plain data. ``convert`` is applied to each target and each constant."""

    def flat(operands: Any) -> Any:
        return fx.node.map_aggregate(
            operands, lambda arg: _Name(arg.name) if isinstance(arg, fx.Node) else convert(arg)
        )

    return [(node.name, node.op, convert(node.target), flat(node.args), flat(node.kwargs)) for node in graph.nodes]


class _Name(str):
    """Stands for a node in a listing."""


def _graph_from(listing: list[tuple]) -> fx.Graph:
    graph, nodes = fx.Graph(), dict[str, fx.Node]()
    for name, op, target, *operands in listing:
        args, kwargs = fx.node.map_aggregate(operands, lambda arg: nodes[arg] if isinstance(arg, _Name) else arg)
        nodes[name] = graph.create_node(op, target, args, kwargs, name)
    return graph


def _restore_part(root: nn.Module, listing: list[tuple]) -> fx.GraphModule:
    return fx.GraphModule(root, _graph_from(listing))


def _restore(root: nn.Module, listings: dict[bool, list[tuple]], modes: _Modes, training: bool) -> LoweredModule:
    return LoweredModule(root, {mode: _graph_from(listing) for mode, listing in listings.items()}, modes, training)
