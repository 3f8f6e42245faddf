"""Operators, fake tensors and symbolic sizes: what the passes use."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxdp._torch.names import declare, find

OpOverload: Any = find("torch._ops.OpOverload")
HigherOrderOperator: Any = find("torch._ops.HigherOrderOperator")
TorchDispatchMode: Any = find("torch.utils._python_dispatch.TorchDispatchMode")
core_aten_decompositions = find("torch._decomp.core_aten_decompositions")
enable_python_dispatcher = find("torch._dispatch.python.enable_python_dispatcher")
statically_known_true = find("torch.fx.experimental.symbolic_shapes.statically_known_true")
is_fake = find("torch._subclasses.fake_tensor.is_fake")
FakeTensorMode: Any = find("torch._subclasses.fake_tensor.FakeTensorMode")
check = find("torch._check")
_interpret = find("torch.utils._sympy.interp.sympy_interp")
_OnSymbols: Any = find("torch.utils._sympy.reference.PythonReferenceAnalysis")

# The targets of nodes in Dynamo's graphs.
SET_GRAD_ENABLED = find("torch._C._set_grad_enabled")
ENTER_AUTOCAST = find("torch.amp.autocast_mode._enter_autocast")
EXIT_AUTOCAST = find("torch.amp.autocast_mode._exit_autocast")
ENTER_INFERENCE_MODE = find("torch.autograd.grad_mode._enter_inference_mode")
EXIT_INFERENCE_MODE = find("torch.autograd.grad_mode._exit_inference_mode")
RUNTIME_ASSERTION = find("torch.ops.aten._assert_scalar.default")
ASSERTIONS = (check, find("torch._assert"), RUNTIME_ASSERTION)
DEVICE_ASSERTION = find("torch._assert_async")
IS_ALL_TRUE = find("torch._is_all_true")  # how torch.distributions checks its arguments
DATA_ATTRIBUTE = find("torch._C._autograd._get_data_attr")
USAGE_LOG = find("torch._C._log_api_usage_once")
declare("torch._higher_order_ops.wrap.tag_activation_checkpoint")
declare("torch._functorch.autograd_function.autograd_function_apply")

# It is false on ROCm, where `torch.backends.cudnn` stands for MIOpen, which packs the weights itself.
has_cudnn_packing = find("torch._use_cudnn_rnn_flatten_weight")
declare("torch._cudnn_rnn_flatten_weight")
if torch.distributed.is_available():
    declare("torch.distributed.distributed_c10d._resolve_process_group")
declare("torch.ops.aten.add.Tensor._schema")


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


class Signature(NamedTuple):
    """An operator's name and those of its arguments: all, those that it writes to, and those that must be tensors."""

    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    tensors: frozenset[str]


@functools.cache
def signature(op: OpOverload) -> Signature:
    arguments = op._schema.arguments
    return Signature(
        name=op._schema.name,
        arguments=tuple(a.name for a in arguments),
        written=tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        tensors=frozenset(a.name for a in arguments if str(a.type) == "Tensor"),
    )


def arguments_by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All the arguments of one call of ``op``, with the defaults of those that were left out."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def packed_for_cudnn(kind: str, weights: Sequence[Tensor], has_bias: bool, bidirectional: bool) -> list[Tensor]:
    """Differentiable copies of one recurrent layer's weights, in the one buffer that cuDNN warns without."""
    from torch.backends.cudnn.rnn import get_cudnn_mode

    copies, each = [weight.clone() for weight in weights], len(weights) // (1 + bidirectional)
    projected, hidden = copies[each - 1].shape if each > 2 + 2 * has_bias else (0, copies[1].shape[1])
    sizes = copies[0].shape[1], get_cudnn_mode(kind.upper()), hidden, projected
    with torch.no_grad(), torch.cuda.device_of(copies[0]):
        torch._cudnn_rnn_flatten_weight(copies, each, *sizes, 1, False, bidirectional)
    return copies


def _as_node(function: Callable, arity: int) -> Any:
    def emit(*args: Any) -> Any:
        args = args[:arity]  # the rest is a dtype
        proxy = next((arg for arg in args if isinstance(arg, fx.Proxy)), None)
        return function(*args) if proxy is None else proxy.tracer.create_proxy("call_function", function, args, {})

    return staticmethod(emit)


class _OnPlainNumbers(_OnSymbols):
    """Emits sympy's functions for ints and floats, where torch's own version expects symbolic ones."""

    to_dtype, trunc_to_int, round_to_int = _as_node(float, 1), _as_node(math.trunc, 1), _as_node(round, 1)
    floor_to_int, ceil_to_int = _as_node(math.floor, 1), _as_node(math.ceil, 1)
    sqrt, log2, int_truediv = _as_node(math.sqrt, 1), _as_node(math.log2, 1), _as_node(operator.truediv, 2)
    minimum, maximum = _as_node(min, 2), _as_node(max, 2)


def emit_expression(graph: fx.Graph, expression: Any, symbols: Mapping[Any, fx.Node]) -> Any:
    """Append nodes that compute a sympy ``expression``; return the last one, or a constant."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(node, tracer) for symbol, node in symbols.items()}
    result = _interpret(_OnPlainNumbers, proxies, expression)
    return result.node if isinstance(result, fx.Proxy) else result


def process_group(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
