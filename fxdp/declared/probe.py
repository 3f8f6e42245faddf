"""Learning what declared code returns, by running it once on a few rows.

A trace needs the shapes of the results, and a kernel cannot run on the fake tensors that would give them.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxdp import _torch, tree
from fxdp.declared.arguments import Copies, Operand, fill
from fxdp.declared.call import Behaviour, Result, SizeOf, take_apart
from fxdp.declared.registry import Declaration
from fxdp.devices.naming import Autocast, as_current
from fxdp.devices.randomness import generator_of
from fxdp.errors import CaptureError, FxdpError
from fxdp.model.objects import ATOMS

PROBED_ROWS = 3


class Sample(NamedTuple):
    """A tensor to probe with. Its values are the leading ones of ``real``, if the trace knows the real tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    real: Tensor | None

    def make(self, generator: torch.Generator) -> Tensor:
        if self.real is not None:
            values = self.real.detach()[tuple(slice(size) for size in self.shape)].clone()
        elif self.dtype.is_floating_point or self.dtype.is_complex:
            values = torch.rand(self.shape, generator=generator, device="cpu").add(0.5).to(self.device, self.dtype)
        else:  # zero is a valid index and a valid length
            values = torch.full(self.shape, self.dtype == torch.bool, dtype=self.dtype, device=self.device)
        return values.requires_grad_(self.requires_grad)


@dataclass
class Probe:
    """One run of declared code, which a trace has asked for and which takes place outside any trace.

    Attributes:
        kind: The key under which the finding is kept: a `Behaviour`, or the reason why the code cannot be spread.
        operands: A `Sample` for each tensor, and each other operand as it is.
        names: The argument that each operand is, or is a part of.
        varying: The sizes and numbers among the operands that may be different in a later call.
    """

    declaration: Declaration
    kind: Hashable
    template: Any
    operands: list[Any]
    names: list[str]
    axes: list[int | None]
    varying: list[SizeOf]
    grad: bool
    autocast: Autocast

    def run(self) -> None:
        """Record the finding, or raise an `FxdpError` if the results do not fit the declaration."""
        home = next(own.device for own, axis in zip(self.operands, self.axes, strict=True) if axis is not None)
        generators = [torch.default_generator, generator_of(home)]
        states = [generator.get_state() for generator in generators]
        hidden = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)  # from a checkpoint
        finding: Behaviour | str
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(self.grad), hidden, as_current(home):
                finding = self._observe(home, list(zip(generators, states, strict=True)))
        except CaptureError as obstacle:
            finding = str(obstacle)
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
        self.declaration.probes[self.kind] = finding

    def _observe(self, home: torch.device, states: list[tuple[torch.Generator, Tensor]]) -> Behaviour:
        seeded = torch.Generator().manual_seed(0)
        before = [own.make(seeded) if isinstance(own, Sample) else own for own in self.operands]
        operands, copies = [own.clone() if isinstance(own, Tensor) else own for own in before], Copies()
        versions = _versions(operands)
        args, kwargs = fill(self.template, operands, copies)
        try:
            with self.autocast.on(home):
                returned = self.declaration.function(*args, **kwargs)
        except Exception as error:
            raise CaptureError(f"it raised {type(error).__name__} when fxdp tried it on a few rows") from error
        if key := copies.changed_key():
            raise CaptureError(f"it sets {key}, which all shards would share")
        # A kernel that writes through a pointer does not count as a version.
        written = [
            position
            for position, version in _versions(operands).items()
            if version != versions[position] or not _has_same_bits(operands[position], before[position])
        ]
        for position in written:
            if self.axes[position] is None:
                raise CaptureError(f"it changes {self.names[position]}, which all shards would share")
            if operands[position].requires_grad and not any(
                operands[position] is own for own in tree.tensors(returned)
            ):
                raise CaptureError(f"it changes {self.names[position]}, which needs a gradient, and does not return it")
        draws = any(not torch.equal(generator.get_state(), state) for generator, state in states)
        return describe(self.declaration, returned, operands, self.axes, self.varying, written, draws)


def describe(
    declaration: Declaration,
    returned: Any,
    operands: Sequence[Any],
    axes: Sequence[int | None],
    varying: Sequence[SizeOf] = (),
    written: Sequence[int] = (),
    draws: bool = False,
) -> Behaviour:
    """The `Behaviour` of a call that has ``returned`` this, with its sizes in terms of the operands'.

    Raises:
        CaptureError: If the call cannot be spread.
        FxdpError: If the declaration is wrong.
    """
    template, tensors = take_apart(returned)
    leaves = list(tree.leaves(template, children=lambda part: None if isinstance(part, Operand) else _parts(part)))
    for _, leaf in leaves:
        if not isinstance(leaf, (Operand, *ATOMS)):
            raise CaptureError(f"it returns a {type(leaf).__name__}")
    if not tensors and not written:
        raise CaptureError("it returns no tensor")
    _check_count(declaration, returned)
    first = next(position for position, axis in enumerate(axes) if axis is not None)
    sources = {_torch.storage_id(own): position for position, own in enumerate(operands) if isinstance(own, Tensor)}
    results: list[Result] = []
    for path, tensor in ((path, tensors[leaf.position]) for path, leaf in leaves if isinstance(leaf, Operand)):
        batch = SizeOf(first, axes[first])
        axis = _batch_axis(declaration, path, tensor, _value(batch, operands))
        source = sources.setdefault(_torch.storage_id(tensor), -1 - len(results))
        is_written = source in written and operands[source] is tensor
        if source != -1 - len(results) and not is_written:
            raise CaptureError("it returns a view of an argument or of another result")
        if tensor.device != operands[first].device or tensor.layout != torch.strided:
            raise CaptureError("it returns a sparse tensor, or one on another device")
        shape: list[Any] = []
        if not _torch.is_fake(tensor):
            shape = [next((own for own in varying if _value(own, operands) == n), n) for n in tensor.shape]
            shape[axis] = batch._replace(times=tensor.shape[axis] // _value(batch, operands))
        results.append(Result(tuple(shape), tensor.dtype, tensor.requires_grad, axis, source if is_written else None))
    return Behaviour(template, tuple(results), tuple(written), draws)


def _parts(value: Any) -> dict[Any, Any] | None:
    """The parts of those containers that a trace can build."""
    is_known = type(value) in (list, dict, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields"))
    return tree.children(value) if is_known else None


def _check_count(declaration: Declaration, returned: Any) -> None:
    given = declaration.out_dims
    if isinstance(given, int):
        return
    expected, found = list(tree.children(given) or ()), list(_parts(returned) or [0])
    if set(expected) != set(found):
        raise FxdpError(
            f"{declaration.name} returns {len(found)} value(s){f' under {found}' * isinstance(returned, dict)}, "
            f"but fxdp.per_sample was given out_dims={given!r}. Give one axis for each, or one integer for all."
        )


def _batch_axis(declaration: Declaration, path: tree.Path, tensor: Tensor, rows: Any) -> int:
    axis = tree.subtree_at(declaration.out_dims, path or (0,), None)
    exists = axis is not None and -tensor.dim() <= axis < tensor.dim()
    is_true = _torch.statically_known_true
    if exists and is_true(tensor.shape[axis] % rows == 0) and not is_true(tensor.shape[axis] == 0):
        return axis % tensor.dim()
    raise FxdpError(
        f"For {rows} rows, {declaration.name} gives a {tree.describe(('result', *path))} of shape "
        f"{list(tensor.shape)}, but fxdp.per_sample was given out_dims={declaration.out_dims!r}. Every tensor that "
        "it returns must have the batch on the declared axis. Correct out_dims, or move a reduction over the batch "
        "out of the declared code."
    )


def _value(size: SizeOf, operands: Sequence[Any]) -> Any:
    return operands[size.position] if size.axis is None else operands[size.position].shape[size.axis]


def _versions(operands: Sequence[Any]) -> dict[int, int]:
    return {position: _torch.versions([own])[0] for position, own in enumerate(operands) if isinstance(own, Tensor)}


def _has_same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(own.detach().contiguous().view(-1).view(torch.uint8) for own in (first, second)))
