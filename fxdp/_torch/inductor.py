"""Inductor, for ``compile=True``. It is slow to import, and so is loaded on first use."""

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import CheckpointPolicy

from fxdp._torch.eager import saved_tensor_hooks
from fxdp._torch.generators import protecting_cpu_generator
from fxdp._torch.graph import is_fake
from fxdp._torch.names import check_inductor, declare_for_inductor, find
from fxdp._torch.retargeting import on_any_gpu

declare_for_inductor(
    """
    torch._inductor.compile_fx.compile_fx
    torch._inductor.compile_fx.compile_fx_inner
    torch._inductor.config.fallback_random
    torch._inductor.config.joint_custom_post_pass
    torch._inductor.custom_graph_pass.CustomGraphPass
    torch._functorch.config.backward_pass_autocast
    torch._functorch.config.donated_buffer
    torch._functorch.config.enable_autograd_cache
    torch._functorch.config.force_non_lazy_backward_lowering
    torch._dynamo.source.LocalSource
    torch._subclasses.FakeTensorMode
    torch._C._autograd._pop_saved_tensors_default_hooks
    torch._C._autograd._push_saved_tensors_default_hooks
    """
)

_FunctionalTensor = find("torch._subclasses.functional_tensor.FunctionalTensor")

aten = torch.ops.aten


def is_being_compiled(tensor: Tensor) -> bool:
    """Whether ``tensor`` is the stand-in on which code is traced for Inductor."""
    return isinstance(tensor, _FunctionalTensor)


def needs_stand_in(tensor: Tensor) -> bool:
    """Whether an operator may compute something else of the same shape, because ``tensor`` is only being analysed."""
    if is_being_compiled(tensor):
        raise NotImplementedError("it has an operator that fxdp runs only on real tensors")
    return is_fake(tensor)


def numbers_in(args: Sequence[Any]) -> tuple:
    """The sizes and strides of the tensors among ``args``, and the integers among them, in one row."""
    numbers: list[Any] = []
    for arg in args:
        if isinstance(arg, Tensor):
            numbers += (*arg.shape, *arg.stride())
        elif type(arg) in (int, torch.SymInt):
            numbers.append(arg)
    return tuple(numbers)


class InductorCode:
    """A module compiled for arguments like ``examples``. It runs on any GPU of the same model as theirs.

    Args:
        module: Takes tensors and constants, and returns a tuple of tensors.
        varying: The positions in `numbers_in` of the sizes and integers that other calls may change.
        detached: The positions of the outputs that backward does not start from.
        is_checkpointed: Backward computes the activations again, instead of having them saved.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        varying: Collection[int],
        detached: Collection[int],
        is_checkpointed: bool,
    ) -> None:
        check_inductor()
        with _unwatched(), protecting_cpu_generator():
            shapes, fakes = _fakes_for(examples, varying)
            numbers = numbers_in(fakes)
            symbolic = [(at, own.node.expr) for at, own in enumerate(numbers) if isinstance(own, torch.SymInt)]
            # Each symbol is also an argument, since the cache on disk keeps only the guards on such arguments.
            self._symbols = list({expr: at for at, expr in reversed(symbolic) if expr.is_Symbol}.values())
            self._passed = [at for at, fake in enumerate(fakes) if isinstance(fake, (Tensor, torch.SymInt))]
            flat = _flattened(module, len(self._symbols), fakes, detached)
            inputs = [*(numbers[at] for at in self._symbols), *(fakes[at] for at in self._passed)]
            self._code = _compile(flat, inputs, is_checkpointed)
        guards = compile(shapes.produce_guards_expression(numbers, ignore_static=False) or "True", "<guards>", "eval")
        self.accepts = functools.lru_cache(1024)(functools.partial(shapes.evaluate_guards_expression, guards))

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        """Run it on the current device. The arguments' `numbers_in` must be ones that it ``accepts``."""
        numbers = numbers_in(args) if self._symbols else ()
        return self._code(*(numbers[at] for at in self._symbols), *(args[at] for at in self._passed))


def _fakes_for(examples: Sequence[Any], varying: Collection[int]) -> tuple[Any, list[Any]]:
    """A new shape environment, and stand-ins for ``examples``. Varying numbers that are now equal share a symbol."""
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    shapes, fakes, first = ShapeEnv(), [], 0
    mode = torch._subclasses.FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    for position, value in enumerate(examples):
        source, fake = LocalSource(f"input_{position}"), value
        if isinstance(value, Tensor):
            kinds = [DimDynamic.DUCK if first + dim in varying else DimDynamic.STATIC for dim in range(value.dim())]
            # A stride can vary although no size does, as that of the last token of each sequence.
            implied = set(map(operator.mul, value.shape, value.stride()))
            strides = [
                DimDynamic.DUCK if at in varying and stride > 1 and stride not in implied else DimDynamic.INFER_STRIDE
                for at, stride in enumerate(value.stride(), first + value.dim())
            ]
            # Shards differ in where they begin, which the code must not depend on.
            like = value.detach().as_strided(value.shape, value.stride(), 0).detach()
            context: Any = StatelessSymbolicContext(dynamic_sizes=kinds, dynamic_strides=strides)
            fake = mode.from_tensor(like.requires_grad_(value.requires_grad), source=source, symbolic_context=context)
        elif type(value) is int and first in varying and value > 1:
            symbol = shapes.create_symbol(value, source, DimDynamic.DUCK)
            fake = shapes.create_symintnode(symbol, hint=value, source=source)
        fakes.append(fake)
        first += len(numbers_in([value]))
    return shapes, fakes


def _flattened(module: fx.GraphModule, symbols: int, fakes: Sequence[Any], detached: Collection[int]) -> fx.GraphModule:
    """``module`` as a function of some symbols and of its arguments that are not constant."""
    graph, root = fx.Graph(), nn.Module()
    root.body = module
    for number in range(symbols):
        graph.placeholder(f"size_{number}")
    args = [
        graph.placeholder(f"input_{i}") if isinstance(v, (Tensor, torch.SymInt)) else v for i, v in enumerate(fakes)
    ]
    results, outputs = graph.call_module("body", tuple(args)), []
    for position in range(len(module.graph.output_node().args[0])):  # type: ignore[arg-type]
        output = graph.call_function(operator.getitem, (results, position))
        outputs.append(graph.call_method("detach", (output,)) if position in detached else output)
    graph.output(tuple(outputs))
    return fx.GraphModule(root, graph)


def _compile(module: fx.GraphModule, inputs: Sequence[Any], is_checkpointed: bool) -> Callable:
    from torch._functorch import config
    from torch._inductor import compile_fx

    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        return on_any_gpu(compile_fx.compile_fx_inner(*args, **kwargs))

    settings = {
        "donated_buffer": False,  # which would rule out retain_graph
        "force_non_lazy_backward_lowering": True,  # a backward compiled on first use could meet a CUDA graph's capture
        "backward_pass_autocast": "off",  # as in the uncompiled code
        "enable_autograd_cache": False,  # a hit would skip `compile_graph`, which has a cache on disk of its own
    }
    # With torch's own random kernels, the uncompiled code can repeat a compiled call's dropout masks.
    options: dict[str, Any] = {"fallback_random": True}
    if is_checkpointed:
        options["joint_custom_post_pass"] = _recomputing()
    with config.patch(settings):
        return compile_fx.compile_fx(module, inputs, compile_graph, options)  # type: ignore[return-value]


@functools.cache
def _recomputing() -> Any:
    """A pass over the joint graph of forward and backward, after which forward saves only its inputs and its draws."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Recompute(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            for dropout in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
                _apply_mask_anew(dropout)
            backward = {node for node in graph.find_nodes(op="placeholder") if "tangents" in str(node.target)}
            kept: set[fx.Node] = set()
            for node in (node for node in graph.nodes if node.op == "call_function"):
                if not backward.isdisjoint(node.all_input_nodes):
                    backward.add(node)
                    continue
                draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
                kept.update([node] if draws or (node.target is operator.getitem and node.args[0] in kept) else [])
                policy = CheckpointPolicy.MUST_SAVE if node in kept else CheckpointPolicy.PREFER_RECOMPUTE
                node.meta |= {"recompute": policy, "ac_graph_id": 0}

        def uuid(self) -> str:
            return "fxdp"  # the cache on disk is keyed by the graphs that result from this pass

    return Recompute()


def _apply_mask_anew(dropout: Any) -> None:
    """Compute a dropout's result from its mask, so that only the mask has to be saved."""
    graph, (x, rate, _), parts = dropout.graph, dropout.args, {user.args[1]: user for user in dropout.users}
    if len(parts) == 2 and isinstance(rate, float) and rate < 1:
        with graph.inserting_before(max(parts.values()).next):
            masked = graph.call_function(aten.mul.Tensor, (x, parts[1]))
            scaled = graph.call_function(aten.mul.Tensor, (masked, 1 / (1 - rate)))
        masked.meta, scaled.meta = dict(parts[0].meta), dict(parts[0].meta)
        parts[0].replace_all_uses_with(scaled)
        graph.erase_node(parts[0])


def without_donated_buffers() -> AbstractContextManager:
    """The setting under which a backward of `InductorCode` may retain its graph."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)


@contextmanager
def _unwatched() -> Iterator[None]:
    hooks = saved_tensor_hooks()
    if hooks:
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        if hooks:
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)
