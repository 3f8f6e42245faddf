"""Emit the graph of `fxdp.lower`: the model's own signature and output, and its tensors as attributes."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxdp import _torch, tree
from fxdp.arguments.call import Call
from fxdp.errors import CaptureError
from fxdp.passes.codegen.pin_devices import names_device, retarget
from fxdp.passes.codegen.rebuild import add_placeholder, copy_node
from fxdp.passes.meta import Meta
from fxdp.passes.normalize.open_blocks import close_blocks
from fxdp.passes.normalize.record_modes import apply_modes
from fxdp.passes.program import Program, identifier
from fxdp.runtime import lowered

BLANK_ROWS = 1_987_654_321  # stands for the batch size in an output; no model returns it by chance


def blanks_for(graph: fx.Graph) -> list[Any]:
    """A stand-in for each result. That of a size is a number, as ``torch.Size`` holds nothing else."""
    results: Any = graph.output_node().args[0]
    return [
        BLANK_ROWS + number if isinstance(node.meta.get("example_value"), torch.SymInt) else torch.empty(0)
        for number, node in enumerate(results, 1)
    ]


def emit_plain(program: Program, blanks: list[Any], call: Call, output: Any, root: nn.Module) -> fx.Graph:
    """The lowered graph, whose attributes are added to ``root``. ``output`` holds ``blanks`` for its results."""
    return _PlainEmitter(program, call, root).emit(blanks, output)


class _PlainEmitter:
    def __init__(self, program: Program, call: Call, root: nn.Module) -> None:
        self._program, self._call, self._root = program, call, root
        self._graph, self._home = fx.Graph(), program.devices[0]
        self._arguments = {name: add_placeholder(self._graph, identifier(name)) for name in call.values}
        self._paths = {id(leaf): path for path, leaf in tree.leaves(call.values) if isinstance(leaf, Tensor)}
        self._values: dict[fx.Node, Any] = {}

    def emit(self, blanks: list[Any], output: Any) -> fx.Graph:
        self._check_arguments()
        given = tree.tensors(self._call.values) or [*self._program.references.tensors()]
        device = self._graph.call_function(getattr, (self._tensor(given[0]), "device")) if given else self._home
        for node in self._program.graph.nodes:
            if node.op == "placeholder":
                value = self._values[node] = self._input(node)
                if node in self._program.state:
                    Meta(value).buffer = not self._program.examples[node].requires_grad
            elif node.op == "get_attr":
                self._values[node] = self._constant(getattr(self._program.module, node.target), node.name)
            elif node.op == "output":
                results = dict(zip(blanks, fx.map_arg(node.args[0], self._values.get), strict=True))
                self._graph.output(self._output(output, results))
            else:
                self._values[node] = self._operation(node, device)
        self._check_state()
        apply_modes(self._graph, {})
        close_blocks(self._root, self._graph)
        return self._graph

    def _operation(self, node: fx.Node, device: fx.Node | torch.device) -> fx.Node:
        copy = copy_node(self._graph, node, self._values.__getitem__)
        has_tensor = [
            isinstance(n.meta.get("example_value"), (Tensor, tuple, list)) for n in (node, *node.all_input_nodes)
        ]
        is_tensor = isinstance(node.meta.get("example_value"), Tensor)
        Meta(copy).block, Meta(copy).makes_tensor = Meta(node).block, is_tensor and not any(has_tensor[1:])
        return retarget(copy, self._home, device)

    def _check_arguments(self) -> None:
        """Add checks of whatever the trace assumed of the arguments, since Dynamo's guards are not kept."""
        batch_axes = {id(tensor): axis for tensor, axis in self._call.axes if self._program.batch is not None}
        for name, value in self._call.values.items():
            expected = tuple(lowered.outline(leaf, batch_axes.get(id(leaf))) for _, leaf in tree.leaves(value))
            self._graph.call_function(lowered.check_argument, (name, self._arguments[name], self._literal(expected)))
        assumed = _torch.conditions_with(_torch.fake_mode_of(self._program.graph), self._program.batch)
        conditions = [condition for condition in assumed if len(condition.free_symbols) == 1]
        rows = self._graph.call_function(max, (self._rows(), 2)) if conditions else None
        for condition in conditions:
            holds = _torch.emit_expression(self._graph, condition, {self._program.batch: rows})  # type: ignore[dict-item]
            text = str(condition).replace(str(self._program.batch), "rows")
            self._graph.call_function(lowered.check_rows, (holds, text))

    def _check_state(self) -> None:
        """Add a check of the state's dtypes: one that the model reads from a weight is a constant in the graph."""
        state = [(node, name) for node, name in self._program.state.items() if node in self._values]
        if state:
            tensors = tuple(self._values[node] for node, _ in state)
            expected = tuple((name, self._program.examples[node].dtype) for node, name in state)
            with self._graph.inserting_after(max(tensors)):
                self._graph.call_function(lowered.check_dtypes, (tensors, expected))

    def _rows(self) -> fx.Node:
        tensor, axis = self._call.axes[0]
        return self._graph.call_method("size", (self._tensor(tensor), axis))

    def _input(self, node: fx.Node) -> Any:
        value = self._program.examples[node]
        if isinstance(value, torch.SymInt):
            expression = node.meta["example_value"].node.expr
            return self._rows() if expression == self._program.batch else value.node.hint
        if "random_value" in node.name:
            raise CaptureError("fxdp cannot lower a model that draws from Python's random module. Use torch.rand.")
        return self._tensor(value, self._program.state.get(node, node.name))

    def _tensor(self, tensor: Tensor, name: str = "tensor") -> fx.Node:
        if id(tensor) in self._paths:
            argument, *keys = self._paths[id(tensor)]
            node = self._arguments[argument]
            return self._graph.call_function(lowered.part, (node, tuple(keys))) if keys else node
        for path, known in (*self._root.named_parameters(), *self._root.named_buffers()):
            if known is tensor and all(part.replace("_", "a").isalnum() for part in path.split(".")):
                return self._graph.get_attr(path)
        return self._constant(tensor, name)

    def _constant(self, value: Any, name: str) -> fx.Node:
        name = f"_{identifier(name)}"
        while hasattr(self._root, name):
            name += "_"
        if isinstance(value, fx.GraphModule) and any(names_device(node, self._home) for node in value.graph.nodes):
            raise CaptureError(
                "fxdp cannot lower a custom autograd function that names a device. Use fxdp.parallelize."
            )
        if isinstance(value, Tensor):
            self._root.register_buffer(name, value, persistent=False)
        else:
            setattr(self._root, name, value)
        return self._graph.get_attr(name)

    def _literal(self, value: Any) -> Any:
        """``value`` for generated code. Whatever that cannot spell is kept as an attribute."""
        if type(value) in (tuple, list):
            return type(value)(map(self._literal, value))
        is_plain = value is None or type(value) in (bool, int, float, str, torch.dtype)
        return value if is_plain else self._constant(value, "constant")

    def _output(self, value: Any, results: dict[Any, Any]) -> Any:
        def varies(leaf: Any) -> bool:
            if isinstance(leaf, torch.Size):
                return any(map(varies, leaf))
            return isinstance(leaf, Tensor) or (type(leaf) is int and (leaf == BLANK_ROWS or leaf in results))

        if not any(varies(leaf) for _, leaf in tree.leaves(value)):
            return self._literal(value)
        if isinstance(value, Tensor):
            return results.get(value) or self._tensor(value)
        if isinstance(value, int):
            return results.get(value) or self._rows()
        if isinstance(value, torch.Size):
            return self._graph.call_function(lowered.size, tuple(self._output(size, results) for size in value))
        parts = {key: self._output(part, results) for key, part in (tree.children(value) or {}).items()}
        if type(value) is tuple:
            return tuple(parts.values())
        like = self._constant(lowered.Like(value), type(value).__name__)
        return self._graph.call_function(operator.call, (like, parts))
