"""The lazy tensor: an ordinary tensor to autograd and to the user, whose data is gathered at its first read."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import reduce_tensor

from fxdp import _torch, tree
from fxdp.devices.naming import Autocast
from fxdp.devices.streams import are_default_streams
from fxdp.runtime.lazy.functions import may_call_operators
from fxdp.runtime.lazy.memory import Geometry, ShardedMemory, Spreader, memory_order
from fxdp.runtime.lazy.operators import LazyOperand, run_on_shards, runs_on_shards
from fxdp.runtime.lazy.sent import Placement

_NO_DATA = (
    "This tensor is a result of fxdp that still lies in shards on several devices, so compiled code cannot read its "
    "memory. Call x.data_ptr() on it first, which gathers it, or pass output_device= to fxdp.parallelize, which makes "
    "all results plain tensors."
)
_OTHER_FOR_SUBCLASSES = ("ctc_loss", "one_hot")  # torch then moves no lengths to the device, and checks no classes
_BACKWARD_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_FIRST_GRADIENTS = ("gradient", "grad_tensors", "grad_outputs")
_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_nested", "is_cuda")
# These are called often, and read nothing but a tensor's description.
_OUTLINE = {getattr(Tensor, name).__get__ for name in _PROPERTIES}
_OUTLINE |= {Tensor.size, Tensor.dim, Tensor.stride, Tensor.storage_offset, Tensor.numel, Tensor.is_floating_point}
_OWN_ATTRIBUTES = ("_fxdp_memory", "_fxdp_axis", "__torch_function__")


class LazyTensor(Tensor):
    """A tensor whose data may still lie in shards. Once gathered, it has the storage of an ordinary tensor.

    Its helpers are functions of this module, so that it has no public name that a plain tensor lacks.
    """

    _fxdp_memory: ShardedMemory
    _fxdp_axis: int | None  # along which it is split; ``None`` once its own storage has the data

    @property
    def _fxdp_has_data(self) -> bool:
        """Gather it. The user's own ``torch.compile`` has a guard on this, as its kernels take addresses."""
        return gathered(self) is self

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the user's own torch.compile must not trace fxdp
            return torch.compiler.disable(cls.__torch_function__)(func, types, args, kwargs)
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func in _OUTLINE:
            with _torch.without_subclass_functions():
                return func(*args, **kwargs)
        if name in _READERS and args and isinstance(args[0], LazyTensor):  # called as Tensor.numpy(x)
            return getattr(args[0], name)(*args[1:], **kwargs)
        if func in _BACKWARD_PASSES:  # autograd may take the address of a gradient that it starts from
            _torch.tree_map_only(LazyTensor, gathered, [kwargs.get(name) for name in _FIRST_GRADIENTS])
        elif name == _torch.ENCODER_CHECK:
            pass_for_plain(args[0])
        elif not _KNOWN.issuperset(types) or isinstance(func, _torch.HigherOrderOperator):
            # These know only plain tensors, and another subclass its own kind.
            args, kwargs = _torch.tree_map_only(LazyTensor, plain, (args, kwargs))
            return func(*args, **kwargs)
        if name != "__get__" and (first := next(sharded_among((*args, *kwargs.values())), None)) is not None:
            result = first._fxdp_memory.spreader(func, tuple(args), kwargs)
            if result is not NotImplemented:
                return result
        return call_on_lazy(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with _torch.without_subclass_functions():
            if op is torch.ops.aten.detach.default:  # torch requires that it keeps the class
                return _alias(args[0])
            result = _without_gathering(op, args, kwargs) if len(types) == 1 else None
            return _on_whole(op, args, kwargs) if result is None else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain_twin(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return copy.deepcopy(_plain_twin(self), memo)

    def as_subclass(self, cls: type) -> Any:
        return _torch.past_dispatch(Tensor.as_subclass, gathered(self, for_any_stream=True), cls)


def call_on_lazy(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a torch function, whose operators gather what they need.

    A few, such as ``x[i] = y``, take an address before they run any operator. Those are refused, and called again.
    """
    if getattr(function, "__name__", "") in _OTHER_FOR_SUBCLASSES or _would_miss_autocast(function, args, kwargs):
        args, kwargs = _torch.tree_map_only(LazyTensor, plain, (args, kwargs))
    with _torch.without_subclass_functions():
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if _NO_DATA not in str(error):
                raise
        _torch.tree_map_only(LazyTensor, gathered, (args, kwargs))
        return function(*args, **kwargs)


def _would_miss_autocast(function: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Torch turns autocast off within ``__torch_dispatch__``, where a kernel's own calls of operators would need it."""
    if not may_call_operators(function, tuple(args), kwargs):
        return False
    lazy = (tensor for tensor in tree.tensors((args, kwargs)) if type(tensor) is LazyTensor)
    return any(Autocast.current(tensor._fxdp_memory.devices[0]).dtypes for tensor in lazy)


def _reader(name: str) -> Callable:
    """A method that reads or writes memory without an operator."""

    def method(self: LazyTensor, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(twin := _plain_twin(self), name)(*map(plain, args), **kwargs)
        return self if result is twin else result

    return method


def _become_parameter(tensor: LazyTensor, _: bool) -> None:
    torch.utils.swap_tensors(tensor, nn.Parameter(_plain_twin(tensor).detach(), tensor.requires_grad))


setattr(LazyTensor, _torch.PARAMETER_MARK, property(fset=_become_parameter))
_OF_MEMORY = "__array__ __dlpack__ __repr__ apply_ const_data_ptr data_ptr map2_ map_ numpy tolist untyped_storage"
for _name in filter(functools.partial(hasattr, Tensor), _OF_MEMORY.split()):
    setattr(LazyTensor, _name, _reader(_name))
_READERS = frozenset([*_OF_MEMORY.split(), "__reduce_ex__", "__deepcopy__", "as_subclass"])
_KNOWN = frozenset([Tensor, LazyTensor])
ForkingPickler.register(LazyTensor, lambda tensor: reduce_tensor(_plain_twin(tensor)))


def lazy_tensor(shards: Sequence[Tensor], dim: int, order: Sequence[int] | None, spreader: Spreader) -> LazyTensor:
    """The tensor that ``shards`` make up along ``dim``, without history. Nothing may write to them afterwards."""
    _torch.before_data_assignment(gathered)
    order = order or memory_order(max(shards, key=Tensor.numel))
    memory = ShardedMemory(shards, dim, order, spreader)
    empty = _torch.without_data((memory.length,), None, shards[0].dtype, spreader.home, _NO_DATA)
    return _wrap(empty.as_strided(*memory.geometry), memory, dim)


def _wrap(tensor: Tensor, memory: ShardedMemory, axis: int | None) -> LazyTensor:
    result = _torch.with_class(LazyTensor, tensor)
    result._fxdp_memory, result._fxdp_axis = memory, axis
    return result


def pass_for_plain(value: Any) -> None:
    """Gather a lazy tensor, and have torch take the paths that it keeps for plain ones."""
    if type(gathered(value)) is LazyTensor:
        vars(value)["__torch_function__"] = _torch.NO_TORCH_FUNCTION


def memory_of(tensor: LazyTensor) -> ShardedMemory:
    return tensor._fxdp_memory


def split_axis(value: Any) -> int | None:
    """The axis along which ``value`` still lies in shards, if it does."""
    return value._fxdp_axis if type(value) is LazyTensor and not value._fxdp_memory.is_gathered else None


def placement_of(tensor: LazyTensor, axis: int) -> Placement:
    """The device and the length of each shard of a tensor whose `split_axis` is ``axis``."""
    return tensor._fxdp_memory.placement(Geometry.of(tensor), axis)


def sharded_among(values: Sequence[Any]) -> Iterator[LazyTensor]:
    """The tensors that still lie in shards, among an operator's arguments."""
    for value in values:
        if type(value) in (list, tuple):
            yield from sharded_among(value)
        elif split_axis(value) is not None:
            yield value


def shards_of(tensor: LazyTensor) -> LazyOperand | None:
    """The shards without history; ``None`` if they are gone, or other streams are current than they were made on."""
    memory, axis = tensor._fxdp_memory, tensor._fxdp_axis
    if axis is None or not are_default_streams(memory.devices):
        return None
    shards = memory.shards(Geometry.of(tensor), axis)
    return None if shards is None else LazyOperand(shards, axis)


def gathered(value: Any, for_any_stream: bool = False) -> Any:
    """``value`` itself. If it is a lazy tensor, its storage now has the data."""
    if type(value) is LazyTensor:
        if value._fxdp_axis is not None:
            with _torch.without_torch_function(), _torch.without_dispatch_modes():
                whole = value._fxdp_memory.gather().as_strided(*Geometry.of(value))
                _torch.past_dispatch(Tensor.data.__set__, value, whole)  # type: ignore[attr-defined]
            value._fxdp_axis = None
        value._fxdp_memory.wait(for_any_stream)
    return value


def plain(value: Any) -> Any:
    """For a lazy tensor, a plain view through which gradients pass. Any other value is returned itself."""
    return _torch.past_dispatch(torch.ops.aten.alias.default, gathered(value)) if type(value) is LazyTensor else value


def _plain_twin(tensor: LazyTensor) -> Tensor:
    """A plain tensor with the same memory and attributes, which is a leaf if ``tensor`` is."""
    if gathered(tensor, for_any_stream=True).is_leaf:
        twin = _torch.plain_alias(tensor).requires_grad_(tensor.requires_grad)
        twin.grad = tensor.grad
    else:
        with torch.enable_grad():
            twin = plain(tensor)
    vars(twin).update({name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES})
    return twin


# --- Operators, below autograd ---


def _alias(tensor: LazyTensor) -> LazyTensor:
    return _wrap(_torch.plain_alias(tensor), tensor._fxdp_memory, tensor._fxdp_axis)


def _without_gathering(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of ``op`` if the shards can stay where they are, else ``None``."""
    first = next(sharded_among(args), None)
    # A checkpoint runs its block again, by when the shards may be gone, and must then see the same kind of tensors.
    if first is None or op.namespace != "aten" or _torch.saved_tensor_hooks() is not None:
        return None
    # Where a gradient crosses from one stream to another, autograd takes its address.
    if not are_default_streams(first._fxdp_memory.devices):
        return None
    name = op.overloadpacket.__name__
    if op.is_view or op is _torch.UNSAFE_VIEW:
        return _torch.call_composite(op, *args, **kwargs) if _torch.is_composite(op) else _view(op, args, kwargs)
    if first is args[0] and name.startswith("new_"):
        return op(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
    if first is args[0] and name.endswith("_like") and "out" not in kwargs:
        outline = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device="meta")
        return op(outline, *args[1:], **kwargs | {"device": kwargs.get("device") or first.device})
    if not runs_on_shards(op):
        return None
    spreader = first._fxdp_memory.spreader
    result = run_on_shards(op, _torch.tree_map_only(LazyTensor, _operand, args), kwargs, spreader)
    if result is None:
        return None
    whole = lazy_tensor(result.shards, result.axis, None, spreader)
    # A small gradient stays in shards, as it is on its way to a large tensor's.
    is_large = whole.nbytes > spreader.costs.plain_bytes
    return whole if is_large or _torch.is_in_backward() else _torch.plain_alias(gathered(whole))


def _operand(tensor: LazyTensor) -> Any:
    return shards_of(tensor) or _torch.plain_alias(gathered(tensor)).requires_grad_(tensor.requires_grad)


def _view(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Views that share the memory of ``args[0]``, if each still has an axis along which that is split."""
    base, memory = args[0], args[0]._fxdp_memory
    if any(isinstance(value, Tensor) for value in args[1:]):
        return None
    result = op(_torch.plain_alias(base), *args[1:], **kwargs)
    views = result if isinstance(result, list) else [result]
    if any(view.dtype != base.dtype or view.is_conj() or view.is_neg() for view in views):
        return None
    axes = [memory.split_axis(Geometry.of(view)) for view in views]
    if None in axes:
        return None
    wrapped = [_wrap(view, memory, axis) for view, axis in zip(views, axes, strict=True)]
    return wrapped if isinstance(result, list) else wrapped[0]


def _on_whole(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Gather each lazy argument, and run ``op`` on plain aliases."""
    aliases: dict[int, tuple[Tensor, LazyTensor]] = {}

    def unwrap(tensor: LazyTensor) -> Tensor:
        alias = _torch.plain_alias(gathered(tensor, for_any_stream=op.is_view))
        aliases[id(alias)] = alias, tensor
        return alias

    args, kwargs = _torch.tree_map_only(LazyTensor, unwrap, (args, kwargs))
    result = op(*args, **kwargs)
    for alias, tensor in aliases.values() if _torch.schema(op).is_mutable else ():
        _torch.past_dispatch(Tensor.data.__set__, tensor, alias)  # type: ignore[attr-defined]  # it may be resized
    return _torch.tree_map_only(Tensor, lambda value: aliases.get(id(value), (value, value))[1], result)
