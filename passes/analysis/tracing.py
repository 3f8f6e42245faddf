"""Running the graph on fake tensors, node by node, and tidying it into a form that may be split.

Afterwards each tensor object has one node, every number that follows from the input shapes is a `size` node, and no
node depends on a shard having the whole batch's strides or more than one row.
"""

import operator
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn

from fxdp import _torch
from fxdp.declared.call import recording
from fxdp.devices.naming import without_cached_casts
from fxdp.errors import CaptureError
from fxdp.passes.analysis.facts import Trace, Value, symbols_in, values_in
from fxdp.passes.analysis.recorder import Recorder
from fxdp.passes.analysis.repeats import Repeats
from fxdp.passes.meta import Meta
from fxdp.passes.program import Program, add_call, location, operator_name, substitute
from fxdp.runtime.modes import InMode, Mode, apply_function

_TAKES_TYPE_FROM = {"type_as": 1, "to": 1} | dict.fromkeys(
    ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"), 0
)


def size(expression: str) -> int:
    """Stands for a number that follows from the input shapes, until a pass says whose: a shard's or the batch's."""
    raise AssertionError(f"the size {expression} was not resolved")


def is_projection(node: fx.Node, traces: dict[fx.Node, Trace]) -> bool:
    """Whether ``node`` picks one result of a node that returns several."""
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, fx.Node) and isinstance(traces[source].result, list)


class FakeRun:
    """Runs a program's graph on fake tensors, and tidies it on the way.

    Attributes:
        traces: What each node of the tidied graph did.
        symbols: The placeholder that gives each symbol its value.
    """

    def __init__(self, program: Program) -> None:
        self.traces: dict[fx.Node, Trace] = {}
        self.symbols: dict[Any, fx.Node] = {}
        self._program, self._graph, self._recorder = program, program.graph, Recorder()
        self._repeats = Repeats(self._recorder)
        self._fakes: dict[fx.Node, Any] = {}
        self._numbers: dict[fx.Node, Any] = {}
        self._sizes: dict[Any, fx.Node] = {}

    def run(self) -> None:
        placeholders = self._graph.find_nodes(op="placeholder")
        fake_mode = _torch.fake_mode_of(self._graph)
        shapes = fake_mode.shape_env
        grad = torch.is_grad_enabled()
        with (
            fake_mode,
            _torch.enable_python_dispatcher(),
            shapes.suppress_guards(),
            shapes.ignore_fresh_unbacked_symbols(),
            torch.inference_mode(False),  # in which composite operators would not be taken apart
            torch.set_grad_enabled(grad),
            without_cached_casts(),  # or a weight's copy would seem to come from nowhere
            recording(self._recorder.record_declared),
        ):
            for node in placeholders:
                self._visit_placeholder(node)
            for node in list(self._graph.nodes):
                if node.op != "placeholder":
                    self._visit(node)
        for node in reversed(self._numbers):
            if node.op != "placeholder":
                self._graph.erase_node(node)
        self._make_strides_irrelevant()

    def _visit_placeholder(self, node: fx.Node) -> None:
        fake = self._fakes[node] = node.meta["example_value"]
        result = self._recorder.describe(fake)
        self.traces[node] = Trace(result)
        if isinstance(fake, torch.SymInt):
            self._numbers[node] = result
            if isinstance(result, sympy.Symbol):
                self.symbols.setdefault(result, node)

    def _visit(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(self._program.module)
            fake = self._fakes[node] = value if isinstance(value, nn.Module) else node.meta["example_value"]
            self.traces[node] = Trace(None if isinstance(value, nn.Module) else self._recorder.describe(fake))
            return
        if node.op == "call_module":
            raise CaptureError(f"a module could not be traced into ({location(node)})")
        if operator_name(node).endswith(("vmap_increment_nesting", "lazy_load_decompositions")):
            raise CaptureError(f"vmap, which create_block_mask also uses, cannot be split ({location(node)})")
        self._simplify(node)
        before = {source: self._described(source) for source in node.all_input_nodes}
        inputs = {source: value for source, value in before.items() if isinstance(value, Value)}
        is_assertion = node.target in _torch.ASSERTIONS
        trace = Trace(None, inputs) if node.op == "output" or is_assertion else self._execute(node, inputs)
        if node.op != "output" and not is_assertion and self._is_known_number(trace):
            self._numbers[node] = trace.result
            return
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: self._resolve(arg, node))
        self.traces[node] = trace
        if is_assertion and node.args[0] is True:
            self._erase(node)
        elif node.op != "output" and not is_assertion:
            self._check_supported(node, trace)
            self._merge_with_input(node, trace)

    def _described(self, node: fx.Node) -> Any:
        return self._recorder.describe(self._fakes[node])

    def _simplify(self, node: Any) -> None:
        name = operator_name(node)
        position = _TAKES_TYPE_FROM.get(name) if node.op == "call_method" else None
        donor = node.args[position] if position is not None and position < len(node.args) else None
        if isinstance(donor, fx.Node) and isinstance(value := self._described(donor), Value):
            # Only the type and the device are read, and the tensor itself may be on other devices.
            stand_in = add_call(node, torch.empty, (), dtype=value.dtype, device=value.device)
            self._visit(stand_in)
            node.update_arg(position, stand_in)
        elif node.target in ("cross", torch.cross) and len(node.args) < 3 and node.kwargs.get("dim") is None:
            # The default is the first axis of length 3, which in a shard may be the batch's.
            shape = self._described(node.args[0] if node.args else node.kwargs["input"]).shape
            node.update_kwarg("dim", shape.index(3))
        elif name == "squeeze" and node.args and (node.op == "call_method" or node.target is torch.squeeze):
            shape = self._described(node.args[0]).shape
            asked = node.args[1:] or (node.kwargs.get("dim", node.kwargs.get("axis", range(len(shape)))),)
            dims = asked if isinstance(asked[0], int) else asked[0]
            if shape and not isinstance(dims, fx.Node):
                ones = tuple(dim for dim in dims if shape[dim] == 1)
                node.args, node.kwargs = (node.args[0], ones), {}

    def _execute(self, node: fx.Node, inputs: dict[fx.Node, Value]) -> Trace:
        function = InMode(node.target, (Meta(node).mode or Mode())._replace(inference=None))
        call = self._repeats.call(function, *self._arguments(node))
        if repeated := self._repeats.recall(call):
            self._fakes[node], ops = repeated
            return Trace(self._described(node), inputs, ops)
        self._fakes |= {source: self._repeats.made(self._fakes[source]) for source in node.all_input_nodes}
        trace = self._run(node, function, inputs)
        self._repeats.remember(call, self._fakes[node], trace)
        return trace

    def _arguments(self, node: fx.Node) -> Any:
        return fx.map_arg((node.args, node.kwargs), self._fakes.__getitem__)

    def _run(self, node: fx.Node, call: InMode, inputs: dict[fx.Node, Value]) -> Trace:
        args, kwargs = self._arguments(node)
        describe = self._recorder.describe
        if node.target is apply_function:
            self._fakes[node] = call(*args, **kwargs)
            self._recorder.take()  # any declared calls in it are about to be recorded again
            return self._look_inside_function(args, Trace(describe(self._fakes[node]), inputs), call.mode)
        with self._recorder:
            fake = call(*args, **kwargs)
        # Sizes and numbers that depend on data keep Dynamo's symbols, which later nodes were traced with.
        if not symbols_in(describe(fake)) <= symbols_in(describe([args, list(kwargs.values())])) | set(self.symbols):
            fake = node.meta.get("example_value", fake)
            if isinstance(fake, Tensor) and self._recorder.ops:
                self._recorder.ops[-1].results = [describe(fake)]
        self._fakes[node] = fake
        after = [(old, describe(self._fakes[source]), self._fakes[source] is fake) for source, old in inputs.items()]
        ops = self._recorder.take()
        is_view_in_place = any(torch.Tag.inplace_view in op.op.tags for op in ops)
        reshaped = [
            value
            for old, new, is_result in after
            if (old.shape, old.storage) != (new.shape, new.storage)
            or (is_result and (is_view_in_place or (not ops and old.requires_grad != new.requires_grad)))
            for value in (old, new)
        ]
        return Trace(describe(fake), inputs, ops, reshaped=reshaped)

    def _look_inside_function(self, args: Any, trace: Trace, mode: Mode) -> Trace:
        forward, backward, _, *operands = args
        with self._recorder, torch.no_grad():
            results, saved = InMode(forward.forward, mode)(*operands)
            grads = backward.forward(*map(torch.empty_like, results), *saved)
        describe = self._recorder.describe
        trace.ops, trace.computed = self._recorder.take(), list(values_in(describe(results)))
        pairs = zip(describe(operands), describe(grads), strict=True)
        trace.gradients = [(x, grad) for x, grad in pairs if isinstance(x, Value) and x.requires_grad and grad]
        return trace

    def _is_known_number(self, trace: Trace) -> bool:
        parts = trace.result if isinstance(trace.result, list) else [trace.result]
        is_number = all(isinstance(part, (int, float, sympy.Basic)) for part in parts)
        return is_number and not trace.ops and symbols_in(parts) <= set(self.symbols)

    def _resolve(self, arg: fx.Node, user: fx.Node) -> Any:
        def resolve(number: Any) -> Any:
            if isinstance(number, list):
                return tuple(map(resolve, number))
            if isinstance(number, sympy.Basic) and number not in self._sizes:
                with self._graph.inserting_before(user):
                    self._sizes[number] = self._graph.call_function(size, (str(number),))
                self.traces[self._sizes[number]] = Trace(number)
            return self._sizes[number] if isinstance(number, sympy.Basic) else number

        return resolve(self._numbers[arg]) if arg in self._numbers else arg

    def _check_supported(self, node: fx.Node, trace: Trace) -> None:
        is_switch = trace.result is None and not trace.ops and node.target is not operator.setitem
        is_object = not isinstance(trace.result, (Value, list, int, float, sympy.Basic, type(None)))
        if (is_switch and not isinstance(node.target, _torch.OpOverload)) or is_object:
            raise CaptureError(f"{operator_name(node)} changes torch's state, which cannot be split ({location(node)})")
        for source in node.all_input_nodes:
            if self.traces[source].results and source not in trace.inputs and not is_projection(node, self.traces):
                raise CaptureError(f"{operator_name(node)} takes the results of another call as one ({location(node)})")

    def _merge_with_input(self, node: fx.Node, trace: Trace) -> None:
        """Give the users of an in-place operator, or of a cast with nothing to do, the tensor that it was given."""
        same = [source for source in trace.inputs if self._fakes[source] is self._fakes[node]]
        if same:
            node.replace_all_uses_with(same[0])
            if not trace.ops and not trace.reshaped:
                self._erase(node)

    def _erase(self, node: fx.Node) -> None:
        del self.traces[node]
        substitute(node, None)

    def _make_strides_irrelevant(self) -> None:
        """Turn ``view`` into ``reshape`` and mark the copies that must stay, since a shard's strides differ."""
        written = set().union(*(trace.written for trace in self.traces.values()))
        for node, trace in self.traces.items():
            if not isinstance(trace.result, Value) or not trace.inputs:
                continue
            is_written = trace.result.storage in written or not written.isdisjoint(trace.read)
            # Under no_grad a copy needs no gradient, but a view says that it does.
            drops_grad = not trace.result.requires_grad and any(value.requires_grad for value in trace.inputs.values())
            names = {op.name for op in trace.ops}
            if node.op == "call_method" and node.target in ("view", "view_as") and not is_written:
                if trace.result.dtype == trace.inputs[node.args[0]].dtype and not node.kwargs:  # type: ignore[index]
                    node.target = "reshape" if node.target == "view" else "reshape_as"
            elif (is_written or drops_grad) and "clone" in names and names <= {"clone", "view", "_unsafe_view"}:
                Meta(node).must_copy = trace.result.storage not in trace.read and operator_name(node) != "clone"
