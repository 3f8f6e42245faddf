"""Giving a graph's results the class and the metadata that a tensor subclass would give them.

Before each run, the graph's calls are made once on tensors that have the whole batch's shape but no data. The
subclass's real ``__torch_function__`` sees those calls, and no kernel runs. It must compute its results by the same
operators as plain tensors do, and keep none of the tensors. Otherwise the graph is refused.
"""

import functools
import gc
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxdp import _torch
from fxdp.errors import CaptureError
from fxdp.runtime.lazy import tensor as lazy

_NO_DATA = "A __torch_function__ has read the values of a tensor that fxdp showed it only to find a result's metadata."
_ALIASES = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)
_MODE_SWITCHES = (_torch.SET_GRAD_ENABLED, _torch.ENTER_INFERENCE_MODE, _torch.EXIT_INFERENCE_MODE)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


class Metadata(NamedTuple):
    """What an instance of a subclass has beyond a plain tensor."""

    kind: Any
    attributes: dict[str, Any]


class _StandIns:
    """Plain tensors without data. Each has a storage of its own, which identifies it, and a fake tensor to compute on.

    Args:
        earlier: Stand-ins that these include, and leave as they are.
    """

    def __init__(self, earlier: "_StandIns | None" = None) -> None:
        self._fake_mode: Any = earlier._fake_mode if earlier else _torch.FakeTensorMode(allow_non_fake_inputs=True)
        self._pairs: dict[int, tuple[Tensor, Tensor]] = dict(earlier._pairs) if earlier else {}

    def __contains__(self, value: Any) -> bool:
        with _torch.without_torch_function():
            return isinstance(value, Tensor) and _torch.storage_id(value) in self._pairs

    def make(self, layout: _Layout) -> Tensor:
        with self._fake_mode:
            fake = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=layout.device)
        return self._add(fake)

    def compute(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of an operator, with new stand-ins for its tensors."""
        fakes = _torch.tree_map_only(Tensor, self._fake_of, (args, kwargs))
        with self._fake_mode:
            result = op(*fakes[0], **fakes[1])
        is_in_place = bool(args) and result is fakes[0][0]
        return args[0] if is_in_place else _torch.tree_map_only(Tensor, self._add, result)

    def describe(self, value: Any) -> Any:
        """``value`` in a form that can be compared."""

        def of_tensor(tensor: Tensor) -> Any:
            return _torch.storage_id(tensor) if tensor in self else (tensor.dtype, tensor.shape)

        with _torch.without_torch_function():
            return _torch.tree_map_only(Tensor, of_tensor, value)

    def count_aliases(self) -> int:
        """How many other tensors share a storage with these."""
        return sum(_torch.alias_count(tensor) for tensor, _ in self._pairs.values())

    def _add(self, fake: Tensor) -> Tensor:
        tensor = _torch.without_data(*_Layout.of(fake), _NO_DATA)
        self._pairs[_torch.storage_id(tensor)] = tensor, fake
        return tensor

    def _fake_of(self, tensor: Tensor) -> Tensor:
        return self._pairs[_torch.storage_id(tensor)][1] if tensor in self else tensor


class _Recording(_torch.TorchDispatchMode):
    """One run of the graph on stand-ins.

    Attributes:
        values: The result of each node.
        operators: What each node dispatched: the operator with its arguments, and its result.
    """

    def __init__(self, graph: fx.Graph, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.stand_ins = _StandIns()
        self.values: dict[fx.Node, Any] = {}
        self.operators: dict[fx.Node, list[tuple[Any, Any]]] = {}
        for node, value in zip(graph.find_nodes(op="placeholder", sort=False), inputs, strict=True):
            self.values[node] = self._input(value)
        with self, ExitStack() as autocasts:
            for node in graph.nodes:
                if node.op.startswith("call"):
                    self._current = self.operators[node] = []
                    self.values[node] = _call(node, self.values.__getitem__, autocasts)

    def _input(self, value: Any) -> Any:
        if isinstance(value, _Layout):
            return self.stand_ins.make(value)
        return torch.tensor(value[0], dtype=value[1], device="cpu") if isinstance(value, tuple) else value

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if op in _ALIASES or (op is _torch.ITEM and args[0] not in self.stand_ins):
            return op(*args)
        if torch.Tag.inplace_view in op.tags:
            raise CaptureError(f"{op} changes the shape of a tensor in place")
        result = self.stand_ins.compute(op, args, kwargs or {})
        self._current.append((self.stand_ins.describe((op, args, kwargs or {})), result))
        return result


class _Playback(_torch.TorchDispatchMode):
    """Answers a node's operators from the recording. Those that only touch metadata really run.

    The subclass may call further operators on stand-ins, as long as they have no effect and it drops their results.
    """

    def __init__(self, stand_ins: _StandIns) -> None:
        super().__init__()
        self._stand_ins = stand_ins
        self.expected: deque[tuple[Any, Any]] = deque()
        self.has_failed = False

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        stand_ins, kwargs = self._stand_ins, kwargs or {}
        with _torch.without_torch_function():
            if op in _ALIASES:
                return op(*args)
            if self.expected and self.expected[0][0] == stand_ins.describe((op, args, kwargs)):
                result = self.expected.popleft()[1]
            elif any(leaf in stand_ins for leaf in _torch.tree_flatten((args, kwargs))[0]):
                result = self._further(op, args, kwargs)
            else:
                return op(*args, **kwargs)
            return _torch.tree_map_only(Tensor, Tensor.detach, result)

    def _further(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not (_torch.schema(op).is_mutable or torch.Tag.nondeterministic_seeded in op.tags):
            with suppress(Exception):  # a fake tensor raises where the result depends on its values
                return self._stand_ins.compute(op, args, kwargs)
        self.has_failed = True  # in case the subclass catches the error
        raise CaptureError(f"it calls {op}")


class SubclassReplay:
    """Finds the class and the metadata of each result of one graph, for inputs of the given subclasses."""

    def __init__(self, module: fx.GraphModule, kinds: frozenset[type]) -> None:
        self._kinds, self._graph = tuple(kinds), fx.Graph()
        self._names = " or ".join(sorted(kind.__name__ for kind in kinds))
        if any(node.op in ("get_attr", "call_module") for node in module.graph.nodes):
            raise CaptureError(f"a {self._names} meets a checkpoint or a custom autograd function")
        self._graph.output(self._graph.graph_copy(module.graph, {}))  # the passes will edit the original
        for node in self._graph.nodes:
            node.meta.clear()
        self._record = functools.lru_cache(32)(functools.partial(_Recording, self._graph))
        self._refusal = ""

    def __call__(self, inputs: Sequence[Any]) -> list[Metadata | None]:
        """The metadata of each result of the graph; ``None`` for a plain one."""
        if self._refusal:  # the subclass must not be shown stand-ins again
            raise CaptureError(self._refusal)
        try:
            with _torch.without_function_modes(), torch.no_grad(), ExitStack() as autocasts:
                with _torch.without_torch_function():
                    recording = self._record(tuple(map(_signature, inputs)))
                stand_ins = _StandIns(recording.stand_ins)
                aliases = stand_ins.count_aliases()
                found = self._play(recording, stand_ins, inputs, autocasts)
                if stand_ins.count_aliases() > aliases:
                    gc.collect()
                if stand_ins.count_aliases() > aliases:
                    raise CaptureError("it keeps a tensor of the computation")
                return found
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            self._refusal = f"{self._names} does more than carry metadata along: {reason:.200}"
            raise CaptureError(self._refusal) from error

    def _play(
        self, recording: _Recording, stand_ins: _StandIns, inputs: Sequence[Any], autocasts: ExitStack
    ) -> list[Metadata | None]:
        values = dict(recording.values)
        for node, given in zip(self._graph.find_nodes(op="placeholder", sort=False), inputs, strict=True):
            if isinstance(given, self._kinds):
                values[node] = _with(Metadata(type(given), {}), values[node])
                values[node].__dict__ = vars(given)  # an operator in place also updates the metadata
        playback = _Playback(stand_ins)
        carriers = {node for node, value in values.items() if value is not recording.values[node]}
        for node, operators in recording.operators.items():
            if node.target in (_torch.ENTER_AUTOCAST, _torch.EXIT_AUTOCAST):
                values[node] = _call(node, values.__getitem__, autocasts)
            elif not carriers.isdisjoint(node.all_input_nodes):
                playback.expected = deque(operators)
                with playback:
                    values[node] = _call(node, values.__getitem__, autocasts)
                is_same = stand_ins.describe(values[node]) == stand_ins.describe(recording.values[node])
                if playback.expected or playback.has_failed or not is_same:
                    raise CaptureError(f"it changes the result of {getattr(node.target, '__name__', node.target)}")
                if any(_is_subclass(leaf) for leaf in _torch.tree_flatten(values[node])[0]):
                    carriers.add(node)
        results: Any = fx.map_arg(self._graph.output_node().args[0], values.__getitem__)
        return [Metadata(type(result), dict(vars(result))) if _is_subclass(result) else None for result in results]


def with_metadata(results: Sequence[Any], found: Sequence[Metadata | None], inputs: Sequence[Any]) -> list[Any]:
    """The graph's real results, each with the class and the attributes that `SubclassReplay` has found for it."""
    given, changed = set(map(id, inputs)), list(results)
    for position, (result, own) in enumerate(zip(results, found, strict=True)):
        if own is not None and id(result) not in given and type(result) in (Tensor, own.kind):
            # An alias would be off the way of the gradient that later work gives this result.
            result.__class__ = own.kind
            vars(result).update(own.attributes)
        elif own is not None:
            changed[position] = _with(own, result)
    return changed


def _with(metadata: Metadata, tensor: Tensor) -> Tensor:
    with _torch.without_torch_function():
        result = tensor.as_subclass(metadata.kind)
    vars(result).update(metadata.attributes)
    return result


def _is_subclass(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value) not in (Tensor, torch.nn.Parameter, lazy.LazyTensor)


def _signature(value: Any) -> Any:
    """What a recording depends on. Dynamo passes a Python float as a plain tensor of one entry on the CPU."""
    if type(value) is Tensor and value.is_cpu and value.dim() == 0 and value.dtype == torch.float64:
        return value.item(), value.dtype
    return _Layout.of(value) if isinstance(value, Tensor) else value


def _call(node: fx.Node, value_of: Callable[[fx.Node], Any], autocasts: ExitStack) -> Any:
    """Make the call of ``node``. A change to autocast is entered on ``autocasts``, so that an error undoes it."""
    if node.target in _MODE_SWITCHES:
        return None
    if node.target is _torch.EXIT_AUTOCAST:
        value_of(node.args[0]).close()  # type: ignore[arg-type]
        return None
    if node.target is _torch.ENTER_AUTOCAST:
        (block := autocasts.enter_context(ExitStack())).enter_context(torch.autocast(*node.args))  # type: ignore[arg-type]
        return block
    args: Any = fx.map_arg(node.args, value_of)
    kwargs: Any = fx.map_arg(node.kwargs, value_of)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)
