"""Tracing a call of declared code as one node, without looking into it."""

import enum
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fxdp import _torch, tree
from fxdp._torch import TracedCall, Variable
from fxdp.capture.backward_code import state_read_by
from fxdp.capture.mixed_devices import brought_to
from fxdp.declared import registry
from fxdp.declared.arguments import Copies, Held, Operand, fill, parts_of, tensors_within
from fxdp.declared.call import Behaviour, DeclaredCall, SizeOf
from fxdp.declared.interception import original_of
from fxdp.declared.probe import PROBED_ROWS, Probe, Sample, describe
from fxdp.declared.registry import Declaration
from fxdp.devices.naming import Autocast
from fxdp.devices.redirect import spans_accelerators
from fxdp.errors import CaptureError, FxdpError
from fxdp.model import objects
from fxdp.model.references import References
from fxdp.runtime.lazy.tensor import LazyTensor

_CONSTANTS = (*objects.ATOMS, enum.Enum, type, torch.memory_format)
_PLAIN_TENSORS = (Tensor, nn.Parameter, nn.Buffer, LazyTensor)

tracing_a_pipeline: ContextVar[bool] = ContextVar("tracing_a_pipeline", default=False)


class Interrupted(CaptureError):
    """Ends a trace so that ``action`` can run outside it. Unless that raises, the trace is then begun again."""

    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__("declared code has to be probed")
        self.action = action


def trace_declared(call: TracedCall, batch: Any, checks_devices: bool) -> Variable | None:
    """The result of ``call``, if it is one of declared code.

    Args:
        batch: The symbol of the batch size.
        checks_devices: Refuse operands on different devices, so that the caller's arguments get moved.

    Raises:
        CaptureError: If the code cannot be spread as it is called here, or the trace has to be `Interrupted`.
    """
    callee, receiver, args = call.function, call.receiver, list(call.args)
    if isinstance(callee, nn.Module) and receiver is None and type(callee).__call__ is nn.Module.__call__:
        if not registry.declaration_of(type(callee).forward, type(callee)):
            return None
        return call.trace_instead(_torch.call_without_dispatch, call.callee, *args, **call.kwargs)  # up to forward
    if call.name == "apply":
        owner = getattr(callee, "__self__", None) if receiver is None else _torch.python_object(receiver)
        declaration = registry.declaration_of_class(owner) or registry.declaration_of(callee)
    else:
        args = args if receiver is None else [receiver, *args]
        is_forward = bool(args) and registry.is_declared_forward(callee)  # else the argument is left unguarded
        first = _torch.python_object(args[0]) if is_forward else None
        declaration = registry.declaration_of(callee, type(first))
    if declaration is None or declaration.is_traced or (declaration.is_for_pipelines and not tracing_a_pipeline.get()):
        return None
    if declaration.applies_to and (call.kwargs or not declaration.applies_to(*map(_torch.node_of, args))):
        return None
    if declaration.replacement:
        result = call.trace_instead(declaration.replacement, *args, **call.kwargs)
        return None if _torch.constant_value(result) is NotImplemented else result
    if receiver is None:
        _torch.guard_function(callee, call.callee)
    try:
        return _Site(call, declaration, batch).trace(args, call.kwargs, checks_devices)
    except Interrupted:
        raise
    except CaptureError as obstacle:
        if declaration.is_for_pipelines:
            return None
        raise CaptureError(f"{declaration.name} is declared per sample, but {obstacle}") from None
    except FxdpError as error:
        raise Interrupted(lambda error=error: _raise(error)) from None  # type: ignore[misc]


def _raise(error: Exception) -> None:
    raise FxdpError(*error.args) from None


class _Site:
    """Takes the arguments of one call apart into the operands of a node, and adds that node."""

    def __init__(self, call: TracedCall, declaration: Declaration, batch: Any) -> None:
        self._call, self._declaration, self._batch = call, declaration, batch
        self._operands: list[Variable] = []
        self._examples: list[Any] = []
        self._names: list[str] = []
        self._axes: list[int | None] = []
        self._facts: list[Any] = []  # what a probe's finding may depend on

    def trace(self, args: list[Variable], kwargs: dict[str, Variable], checks_devices: bool) -> Variable | None:
        declaration, given = self._declaration, dict(enumerate(args)) | kwargs
        parts = {key: self._take(given[key], *place) for key, place in declaration.axes(args, kwargs).items()}
        template = tuple(parts[index] for index in range(len(args))), {name: parts[name] for name in kwargs}
        if all(axis is None for axis in self._axes):
            return None  # it is traced like any other code
        if checks_devices and len({own.device for own in self._examples if isinstance(own, Tensor) and own.dim()}) > 1:
            raise CaptureError("it gets tensors on different devices")
        self._meet_at_weights()
        self._find_broadcasts()
        faked = self._faked_behaviour(template)
        if not faked and not self._has_batch():
            return None
        behaviour, kind = (faked, None) if faked else self._probed_behaviour(template)
        dense = [n for n, own in enumerate(self._examples) if self._axes[n] is not None and _is_dense(own)]
        target = DeclaredCall(declaration, template, self._axes, dense, behaviour, kind)
        new = iter(_torch.items_of(self._call.add_node(target, *self._operands)) or ())
        results = [next(new) if own.operand is None else self._operands[own.operand] for own in behaviour.results]
        return self._build(behaviour.returned, results)

    # --- The arguments ---

    def _take(self, variable: Variable, name: str, axis: int | None) -> Any:
        """The template of one argument."""
        call = self._call
        if (example := _torch.example_of(variable)) is not None and _torch.items_of(variable) is None:
            return self._add(variable, example, name, axis)
        kind = variable.python_type()
        if kind is dict:
            keys = _torch.constant_value(call.trace_instead(list, variable))
            items = (call.trace_instead(operator.getitem, variable, call.constant(key)) for key in keys)
            self._facts.append(tuple(keys))
            return {key: self._take(item, name, axis) for key, item in zip(keys, items, strict=True)}
        if kind in (list, tuple, torch.Size) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            entries = _torch.items_of(call.trace_instead(tuple, variable)) or ()
            self._facts.append((kind, len(entries)))
            parts = [self._take(entry, name, axis) for entry in entries]
            is_symbolic = kind is torch.Size and any(isinstance(part, Operand) for part in parts)
            return tuple(parts) if is_symbolic else getattr(kind, "_make", kind)(parts)
        value = _torch.constant_value(variable)
        if isinstance(value, torch.device):
            return self._add(variable, value, name, None)
        if isinstance(value, _CONSTANTS):
            self._facts.append(repr(value))
            return value
        return self._hold(variable, name)

    def _meet_at_weights(self) -> None:
        """In a pipeline, an operand may still lie on the device of an earlier layer."""
        tensors = [(own, axis) for own, axis in zip(self._examples, self._axes, strict=True) if isinstance(own, Tensor)]
        if spans_accelerators([own for own, _ in tensors]):
            weight, _ = max(tensors, key=lambda pair: (not pair[0].is_cpu, pair[1] is None, pair[0].dim()))
            for number, operand in enumerate(self._operands):
                if (moved := brought_to(self._call, operand, weight.device)) is not operand:
                    self._operands[number], self._examples[number] = moved, _torch.example_of(moved)

    def _add(self, variable: Variable, example: Any, name: str, axis: int | None) -> Operand:
        if not isinstance(example, Tensor) or (axis is not None and example.dim() == 0):
            axis = None
        elif axis is not None and not -example.dim() <= axis < example.dim():
            raise FxdpError(
                f"fxdp.per_sample was told that {name} of {self._declaration.name} has the batch on axis {axis}, but "
                f"that tensor has only {example.dim()} axes. Correct in_dims."
            )
        elif axis is not None:
            axis %= example.dim()
        if isinstance(example, Tensor):
            kind = variable.python_type()
            is_special = kind not in _PLAIN_TENSORS or example.layout != torch.strided
            if is_special and not (self._declaration.fake or self._declaration.is_operator):
                raise CaptureError(f"{name} is sparse or a subclass of Tensor")
            self._facts.append((name, example.dim(), example.dtype, example.device, example.requires_grad))
        self._operands.append(variable)
        self._examples.append(example)
        self._names.append(name)
        self._axes.append(axis)
        return Operand(len(self._operands) - 1)

    def _hold(self, variable: Variable, name: str) -> Held:
        """The template of an existing object, whose tensors become operands."""
        value = _torch.python_object(variable)
        is_method = issubclass(variable.python_type(), MethodType)
        if value is _torch.UNKNOWN or is_method or not _torch.is_preexisting(variable):
            raise CaptureError(f"{name} is a {variable.python_type().__name__} that is made during the call")
        _torch.guard_identity(variable)
        self._facts.append(value.__code__ if isinstance(value, FunctionType) else type(value))
        found = dict(tensors_within(value))
        references = References(value)
        if _torch.is_changed(*references.objects.values()):
            raise CaptureError(f"the code before it changes {name}")
        if hidden := {id(tensor) for tensor in references.tensors()} - set(map(id, found.values())):
            place = references.path(references.objects[hidden.pop()])
            raise CaptureError(f"{name} reaches a tensor through a function ({place})")
        operands = {}
        for path in found:
            tensor = self._follow(variable, value, path)
            label = ".".join([name, *(str(key) for key in path if key not in _torch.MODULE_TABLES)])
            operands[path] = self._add(tensor, _torch.example_of(tensor), label, None).position
        self._guard_settings(variable, value, is_root=True)
        return Held(value, operands)

    def _follow(self, variable: Variable, value: Any, path: tree.Path) -> Variable:
        for key in path:
            step = operator.getitem if isinstance(value, (list, tuple, Mapping)) else getattr
            variable = self._call.trace_instead(step, variable, self._call.constant(key))
            value = (parts_of(value) or {})[key]
        return variable

    def _guard_settings(self, variable: Variable, value: Any, is_root: bool) -> None:
        """Have a change of a module's plain attributes, such as ``training``, lead to a new trace and probe."""
        if not isinstance(value, nn.Module):
            return
        if _torch.call_hooks(value) and not is_root:
            raise CaptureError(f"a {type(value).__name__} within it has hooks, which expect the whole batch")
        for key, part in vars(value).items():
            if isinstance(part, objects.ATOMS) and not key.startswith("_"):
                _torch.constant_value(self._follow(variable, value, (key,)).realize())
                # Like layers differ in their number, and should still share a probe.
                if type(part) is not int or self._declaration.is_irregular:
                    self._facts.append((key, part))
            elif key.endswith("_hooks") and "ward_" in key and not is_root:
                self._call.trace_instead(len, self._follow(variable, value, (key,)))
        for key, child in _torch.child_table(value).items():
            if child is not None:
                self._guard_settings(
                    self._call.trace_instead(getattr, variable, self._call.constant(key)), child, False
                )

    def _find_broadcasts(self) -> None:
        """Give an operand whole if its declared axis has length one, and that of another has not."""
        places = zip(self._examples, self._axes, strict=True)
        axes = [None if n is None or _torch.statically_known_true(own.shape[n] == 1) else n for own, n in places]
        if any(axis is not None for axis in axes):
            self._axes = axes

    def _has_batch(self) -> bool:
        """Whether the declared axes are of one length, and nothing else varies with the batch size."""
        lengths = [own.shape[axis] for own, axis in zip(self._examples, self._axes, strict=True) if axis is not None]
        if not self._varies_with_batch(lengths[0]):
            return False
        for position, (example, axis) in enumerate(zip(self._examples, self._axes, strict=True)):
            name, sizes = self._names[position], example.shape if isinstance(example, Tensor) else (example,)
            if any(self._varies_with_batch(size) for dim, size in enumerate(sizes) if dim != axis):
                raise CaptureError(f"{name} depends on the batch size in a way that in_dims does not declare")
            if axis is not None and not _is_equal(sizes[axis], lengths[0]):
                raise CaptureError(f"the declared axis of {name} is not as long as that of the first argument")
        return True

    def _varies_with_batch(self, size: Any) -> bool:
        is_symbolic = isinstance(size, (torch.SymInt, torch.SymFloat)) and bool(size.node.expr.free_symbols)
        is_selection = isinstance(size, torch.SymInt) and size.node.hint is None
        return is_symbolic and (self._batch in size.node.expr.free_symbols or is_selection)

    def _check_state(self) -> None:
        """Refuse code that reads a global tensor, or an object that the graph changes only after it has run."""
        declaration = self._declaration
        if declaration.is_operator:
            return
        changed = _torch.traced_side_effects()
        function = getattr(declaration.target, "forward", declaration.function)
        for path, value in state_read_by(original_of(inspect.unwrap(function)), set()):
            is_weight = isinstance(value, Tensor) and (value.requires_grad or not value.is_cpu)
            if is_weight or isinstance(value, nn.Module):
                raise CaptureError(f"it reads {path}, which is not among its arguments")
            if _torch.is_changed(value) or any(
                path.partition(".")[0] in source for source in changed if "G[" in source
            ):
                raise CaptureError(f"the code before it changes {path}")

    @property
    def _home(self) -> torch.device:
        return next(own.device for own, axis in zip(self._examples, self._axes, strict=True) if axis is not None)

    # --- The results ---

    def _faked_behaviour(self, template: Any) -> Behaviour | None:
        """What the call does, if fake tensors show it. An operator need not have a kernel for them."""
        declaration = self._declaration
        overloads = _torch.operator_overloads(declaration.target) or ()
        is_pure = bool(overloads) and not any(_torch.schema(overload).is_mutable for overload in overloads)
        if not (fake := declaration.fake or (declaration.function if is_pure else None)):
            return None
        args, kwargs = fill(template, self._examples, Copies())
        try:
            with next(own.fake_mode for own in self._examples if isinstance(own, Tensor)):  # type: ignore[attr-defined]
                returned = fake(*args, **kwargs)
        except Exception:
            if declaration.fake:
                raise
            return None
        draws = any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)
        return replace(describe(declaration, returned, self._examples, self._axes), draws=draws, fake=fake)

    def _probed_behaviour(self, template: Any) -> tuple[Behaviour, Hashable]:
        """What the call does, and the key of the probe that has shown it."""
        self._check_state()
        declaration, examples = self._declaration, self._examples
        places = [
            SizeOf(position, dim if isinstance(own, Tensor) else None)
            for position, own in enumerate(examples)
            for dim in range(own.dim() if isinstance(own, Tensor) else isinstance(own, torch.SymInt))
            if dim != self._axes[position]
        ]
        sizes = {
            own: examples[own.position] if own.axis is None else examples[own.position].shape[own.axis]
            for own in places
        }
        if declaration.is_irregular:
            sizes = {own: int(size) for own, size in sizes.items()}  # which ties the trace to them
        varying = [
            own for own, size in sizes.items() if isinstance(size, torch.SymInt) and not size.node.expr.is_number
        ]
        autocast, grad = Autocast.current(self._home), torch.is_grad_enabled()
        reals = [self._real(position) for position in range(len(examples))]
        fixed = tuple(None if own in varying else int(size) for own, size in sizes.items())
        kind = tuple(self._facts), tuple(self._axes), fixed, autocast, grad, tuple(own is None for own in reals)
        finding = declaration.probes.get(kind)
        if finding is None:
            operands = [self._sample(example, real) for example, real in zip(examples, reals, strict=True)]
            probe = Probe(declaration, kind, template, operands, self._names, self._axes, varying, grad, autocast)
            raise Interrupted(probe.run)
        if isinstance(finding, str):
            raise CaptureError(finding)
        return finding, kind

    def _real(self, position: int) -> Tensor | None:
        variable = self._operands[position]
        node = _torch.node_of(variable)
        found = self._call.finder_of(variable) if node is not None and node.op == "placeholder" else None
        value = found[1](*self._call.root_scope) if found else None
        return value if isinstance(value, Tensor) else None

    def _sample(self, example: Any, real: Tensor | None) -> Any:
        if isinstance(example, Tensor):
            shape = tuple(map(self._probed, example.shape))
            return Sample(shape, example.dtype, example.device, example.requires_grad, real)
        return self._probed(example)

    def _probed(self, number: Any) -> Any:
        """The value that ``number`` has in a probe."""
        if not isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            return number
        values = {}
        for symbol in number.node.expr.free_symbols:  # one that depends on the data has no known value
            find = self._call.finder_of_symbol(number, symbol)  # type: ignore[arg-type]
            values[symbol] = PROBED_ROWS if find is None else find(*self._call.root_scope)
        if self._batch in values:
            values[self._batch] = min(values[self._batch], PROBED_ROWS)
        return number.node.pytype(number.node.expr.xreplace(values))

    def _build(self, returned: Any, results: list[Variable]) -> Variable:
        call = self._call
        if isinstance(returned, Operand):
            return results[returned.position]
        if (parts := tree.children(returned)) is None:
            return call.constant(returned)
        items = [self._build(part, results) for part in parts.values()]
        if isinstance(returned, dict):
            items = [_torch.tuple_of([call.constant(key), item]) for key, item in zip(parts, items, strict=True)]
        arguments = items if hasattr(returned, "_fields") else [_torch.tuple_of(items)]
        return call.trace_instead(type(returned), *arguments)


def _is_dense(tensor: Tensor) -> bool:
    step = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not (_torch.statically_known_true(size == 1) or _torch.statically_known_true(stride == step)):
            return False
        step = step * size
    return True


def _is_equal(first: Any, second: Any) -> bool:
    """Whether two lengths are equal. Two selections are known to be so only if one mask made both."""
    if any(isinstance(size, torch.SymInt) and size.node.hint is None for size in (first, second)):
        return _torch.statically_known_true(first == second)
    return bool(first == second)
