"""Working out which arguments hold the batch."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fxdp import tree
from fxdp.arguments.call import ITEMS, PACKED, UNCLEAR, Call, Role, Slot, two_readings
from fxdp.errors import FxdpError
from fxdp.runtime.shards import has_axis, has_rows
from fxdp.tree import is_a

_AUTO: Any = object()
_ENTER: Any = object()  # the role of a container whose parts have roles of their own
_DEEPEST = 16  # arguments may refer to themselves
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def forward_parameters(model: nn.Module) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # compiled code
        return [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]


def accepts(function: Callable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether these arguments fit the signature of ``function``."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # it has no signature to read; calling it will tell
        return True
    return True


class Roles:
    """Gives each call's arguments their roles.

    A role is learnt at the first call with more than one row that succeeds, and then kept, so that a short last batch
    that happens to be as long as a table cannot change it.

    Args:
        is_strict: A wrong role would change the result, as in the replica form, so a list that is unclear raises.
    """

    def __init__(
        self, model: nn.Module, dim: int, in_dims: Mapping[str, Any], target_key: str | None, is_strict: bool = False
    ) -> None:
        self._is_strict = is_strict
        self._names = [parameter.name for parameter in forward_parameters(model) if parameter.kind in _POSITIONAL]
        self._dim, self._in_dims, self._target_key = dim, in_dims, target_key
        self._learnt: dict[tree.Path, Role] = {}

    @property
    def known(self) -> int:
        return len(self._learnt)

    def forget_since(self, known: int) -> None:
        """Forget the roles that a failed call has taught: its shapes may be the very fault."""
        while len(self._learnt) > known:
            self._learnt.popitem()

    def read(self, args: tuple, kwargs: dict[str, Any]) -> Call:
        names = self._names[: len(args)] + [f"args[{index}]" for index in range(len(self._names), len(args))]
        # The criterion's target may share its name with an argument that is passed by position.
        names = [f"args[{index}]" if name in kwargs else name for index, name in enumerate(names)]
        values = dict(zip(names, args, strict=True)) | kwargs
        target_key = self._target_key if self._target_key in kwargs else None
        specs = {name: self._in_dims.get(name, _AUTO) for name in values}
        in_order = dict.fromkeys([*names, *(name for name in self._names if name in values), *values])
        inputs = {name: values[name] for name in in_order if name != target_key}
        sizes = (rows for name, value in inputs.items() for rows in self._sizes(value, (name,), specs[name], inputs))
        rows = next(sizes, 0)
        slots = [slot for name in in_order for slot in self._slots(values[name], (name,), specs[name], rows, ())]
        return Call(values, len(args), slots, rows, target_key)

    def _sizes(self, value: Any, path: tree.Path, spec: Any, inputs: dict[str, Any], depth: int = 0) -> Iterator[int]:
        """Batch sizes that ``value`` suggests; the first one counts."""
        if spec is _AUTO and is_a(value, list) and path not in self._learnt:
            self._read_first_list(list(tree.builtin_parts(value).values()), path, inputs)
        role = self._learnt.get(path, _ENTER) if spec is _AUTO else spec
        if (role is None and (spec is None or is_a(value, Tensor))) or depth > _DEEPEST:
            return
        if is_a(value, Tensor):
            axis = role if is_a(role, int) else self._dim
            if has_axis(value, axis):
                yield value.shape[axis]
        elif is_a(value, PackedSequence):
            yield int(value.batch_sizes[0])
        elif (role == ITEMS or callable(role)) and tree.length(value) is not None and not is_a(value, Mapping):
            yield len(value)
        else:
            for key, part in (tree.children(value) or {}).items():
                yield from self._sizes(part, (*path, key), tree.subtree(spec, key, _AUTO), inputs, depth + 1)

    def _read_first_list(self, value: list, path: tree.Path, inputs: dict[str, Any]) -> None:
        """Decide, before any batch size is known, whether a list of tensors is the samples or several batches."""
        if len(value) < 2 or not all(is_a(item, Tensor) and item.dim() > max(self._dim, 0) for item in value):
            return
        shapes = {item.shape for item in value}
        lengths = {shape[self._dim] for shape in shapes}
        are_images = all(item.dim() == 3 and item.shape[0] == 3 and item.is_floating_point() for item in value)
        lists = (tree.builtin_parts(other) for other in inputs.values() if is_a(other, (list, tuple)))
        has_records = any(len(other) == len(value) and is_a(other[0], (Mapping, str)) for other in lists)
        if has_records or (are_images and len(shapes) > 1):
            self._learnt[path] = ITEMS
        elif are_images or lengths == {len(value)} or (len(lengths) > 1 and len({len(s) for s in shapes}) == 1):
            if self._is_strict:
                raise two_readings(path, len(value), self._dim)
            self._learnt[path] = ITEMS if len(lengths) > 1 else None

    def _slots(self, value: Any, path: tree.Path, spec: Any, rows: int, within: tuple[int, ...]) -> Iterator[Slot]:
        if tree.hides_its_class(value):
            return
        parts = None if id(value) in within else tree.children(value)
        if spec is _AUTO:
            role = self._infer(value, path, rows, parts is not None)
        else:
            role = self._check(value, path, spec, rows, parts is not None)
        if role is not _ENTER or parts is None:
            yield Slot(path, value, role)
            return
        for key, part in parts.items():
            yield from self._slots(part, (*path, key), tree.subtree(spec, key, _AUTO), rows, (*within, id(value)))

    def _infer(self, value: Any, path: tree.Path, rows: int, has_parts: bool) -> Any:
        whole = _ENTER if has_parts else None
        role = self._learnt.get(path, _AUTO)
        if role is _AUTO:
            role = self._guess(value, path, rows) if rows > 1 else None
            is_telling = is_a(value, (Tensor, list, tuple)) and rows > 1
            # One row may be broadcast now and a batch later.
            if is_telling and (role is not None or not is_a(value, Tensor) or 1 not in value.shape[: self._dim + 1]):
                self._learnt[path] = role
        return role if _fits(value, role, rows) else whole

    def _guess(self, value: Any, path: tree.Path, rows: int) -> Role:
        if is_a(value, Tensor):
            if _fits(value, self._dim, rows):
                return self._dim % value.dim()
            # Beside sequence-first inputs, labels, lengths and padding masks have the batch first.
            return 0 if _fits(value, 0, rows) else None
        if is_a(value, PackedSequence):
            return PACKED
        if hasattr(type(value), "__array_interface__") and value.shape[:1] == (rows,):
            return ITEMS
        if not is_a(value, (list, tuple)) or tree.length(value) != rows:
            return None
        if all(is_a(item, str) for item in tree.builtin_parts(value).values()):
            return ITEMS
        if is_a(value, tuple):
            return None
        tensors = [tensor for tensor in tree.tensors(value) if tensor.dim() > max(self._dim, 0)]
        if not tree.tensors(value):
            return UNCLEAR
        if tensors and all(_fits(tensor, self._dim, rows) for tensor in tensors):
            if self._is_strict:
                raise two_readings(path, rows, self._dim)
            return None
        return ITEMS

    def _check(self, value: Any, path: tree.Path, spec: Any, rows: int, has_parts: bool) -> Any:
        if spec is None or value is None:
            return None
        if callable(spec) or _fits(value, spec, rows):
            return spec % value.dim() if is_a(spec, int) else spec
        if spec != ITEMS and not is_a(value, Tensor):
            return _ENTER if has_parts else PACKED if is_a(value, PackedSequence) else None
        found = f"shape {list(value.shape)}" if is_a(value, Tensor) else f"type {type(value).__name__}"
        found += f" and length {tree.length(value)}" if is_a(value, (list, tuple)) else ""
        raise FxdpError(
            f"in_dims gives {spec!r} for {tree.describe(path)}, but it has {found}, and the batch has {rows} rows. "
            "Name the axis that holds the batch, or None to pass the argument whole."
        )


def _fits(value: Any, role: Any, rows: int) -> bool:
    if is_a(role, int):
        return has_rows(value, role, rows)
    if role in (ITEMS, UNCLEAR):
        return not is_a(value, (str, Mapping)) and tree.length(value) == rows
    return role == PACKED and is_a(value, PackedSequence)
