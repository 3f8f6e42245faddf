"""Chunks: the runs of operators that Inductor compiles under ``compile=True``. A chunk is usually one layer.

Like layers share one compilation, as do all GPUs of one model and all lengths of a size that has been seen to vary. A
chunk runs its plain code, with the same result, until it has compiled code or if it is called outside `compiling`.
"""

import enum
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from fxdp import _torch
from fxdp.concurrency.variables import Assigned
from fxdp.costs import CostModel
from fxdp.devices.naming import as_current
from fxdp.devices.streams import is_capturing
from fxdp.errors import FxdpError, FxdpWarning
from fxdp.progress import Activity
from fxdp.runtime.history import Grads, is_differentiable
from fxdp.runtime.launch.compiled_call import CompiledCall
from fxdp.runtime.modes import Checkpointed, ProgramPart


class Use(enum.Enum):
    """How a call may use compiled code."""

    NEVER = enum.auto()
    IF_COMPILED = enum.auto()  # its shapes are new, and may never come again
    ALWAYS = enum.auto()


_use = ContextVar("use", default=Use.NEVER)


def compiling(use: Use) -> Assigned:
    """Say how the chunks that run in this block may use compiled code."""
    return Assigned(_use, use)


class CodeCache:
    """The compiled code of one program's chunks.

    Attributes:
        by_kind: For each kind of call, the code for the sizes that it has been compiled for.
        failed: The structures that Inductor could not compile.
    """

    def __init__(self, costs: CostModel) -> None:
        self.costs = costs
        self.by_kind: dict[Hashable, list[_torch.InductorCode]] = {}
        self.failed: set[Hashable] = set()

    def note_failure(self, structure: Hashable, name: str, error: Exception) -> None:
        if not self.failed:
            reason = str(error).strip().partition("\n")[0]
            message = (
                f"Inductor cannot compile {name} here ({type(error).__name__}: {reason}), so it runs as with "
                "compile=False: the same result, more slowly. Pass compile=False to skip the attempt."
            )
            warnings.warn(message, FxdpWarning, stacklevel=2)
        self.failed.add(structure)


class ChunkSite:
    """One chunk of a program, and what its calls have shown so far. All replicas and shards share it.

    Compiled code has one backward, which needs a gradient for each of its outputs and has no derivative itself. So a
    chunk is compiled for the outputs that its last backward reached.

    Args:
        name: What it is in the user's terms, such as the class of its layer.
        is_checkpointed: It is a checkpointed block, whose backward computes the activations again.

    Attributes:
        reached: The positions of the outputs that got a gradient in the latest backward, if there has been one.
        varying: The positions in ``numbers_in`` of its arguments that have differed between calls.
        is_off: Its backwards differ so much that it is no longer compiled.
    """

    def __init__(self, cache: CodeCache, name: str, traced_on: torch.device, is_checkpointed: bool) -> None:
        self.cache, self.name, self.traced_on, self.is_checkpointed = cache, name, traced_on, is_checkpointed
        self.reached: frozenset[int] | None = None
        self.varying: set[int] = set()
        self.is_off, self.compilations = False, 0
        self._shapes: list[tuple] = []
        self._reached_in: int | None = None
        self._reruns = self._misses = 0

    def note_shape(self, numbers: tuple) -> bool:
        """Note the sizes of a call that no code serves. Returns whether so many have come that more will follow."""
        costs = self.cache.costs
        self._misses += 1
        if numbers not in self._shapes and len(self._shapes) <= costs.varying_shapes:
            self._shapes.append(numbers)
        self.varying.update(
            at for at, pair in enumerate(zip(numbers, self._shapes[0], strict=False)) if pair[0] != pair[1]
        )
        return len(self._shapes) > costs.varying_shapes or self._misses > costs.uncompiled_calls

    def note_gradient(self, position: int, grad: Tensor | None) -> None:
        if self._reached_in != _torch.backward_id():
            self._reached_in, self.reached = _torch.backward_id(), frozenset()
        self.reached = (self.reached or frozenset()) | (set() if grad is None else {position})
        self.is_off |= torch.is_grad_enabled()  # which it is only under create_graph

    def note_rerun(self, grads: Grads) -> None:
        self._reruns += self._reached_in != _torch.backward_id()  # the replicas count as one
        for position, grad in enumerate(grads):
            self.note_gradient(position, grad)
        self.is_off |= self._reruns > self.cache.costs.tolerated_reruns


class Chunk(ProgramPart):
    """A chunk's operators on one device.

    Args:
        structure: Is equal for the bodies that compute the same function of their arguments.
        buffers: The positions of the arguments that it updates.
        differentiable: For each output, whether it has a gradient.
        draws: Whether it draws random numbers.
    """

    def __init__(
        self,
        site: ChunkSite,
        body: fx.GraphModule,
        device: torch.device,
        structure: Hashable,
        buffers: Sequence[int],
        differentiable: Sequence[bool],
        draws: bool,
    ) -> None:
        super().__init__()
        self._site, self.body, self._device, self._structure = site, body, device, (structure, site.is_checkpointed)
        self._updated, self._differentiable = buffers, differentiable
        self._plain: Callable = Checkpointed(body, 0, draws, True).forward if site.is_checkpointed else body.forward

    def forward(self, *args: Any) -> Sequence[Tensor]:
        if self._site.is_off or self._structure in self._site.cache.failed:
            return self._plain(*args)
        with as_current(self._device):
            if (code := self._code_for(args)) is None:
                return self._run_plain(args)
            if not (torch.is_grad_enabled() and any(map(is_differentiable, args))):
                return code(*args)
            call = CompiledCall(code, self._plain, self._device, self._site.note_rerun)
            return call(args, self._updated, self._differentiable)

    def _run_plain(self, args: Sequence[Any]) -> Sequence[Tensor]:
        """Run the body as it is, and learn from its backward which outputs to compile for."""
        outputs = list(self._plain(*args))
        for position, output in enumerate(outputs):
            if output.requires_grad:  # an alias, since the body itself may use the output further
                outputs[position] = _torch.UNSAFE_VIEW(output, output.shape)
                outputs[position].register_hook(functools.partial(self._site.note_gradient, position))
        return outputs

    def _code_for(self, args: Sequence[Any]) -> Callable | None:
        """The compiled code for these arguments. It is compiled now if they are likely to come again."""
        site, use, numbers = self._site, _use.get(), _torch.numbers_in(args)
        if use is Use.NEVER:
            return None
        has_grad = torch.is_grad_enabled()
        reached = site.reached if has_grad and site.reached is not None else range(len(self._differentiable))
        detached = tuple(at for at, flag in enumerate(self._differentiable) if flag and at not in reached)
        kind = self._structure, _model_of(self._device), has_grad, detached, *map(_kind_of, args)
        known = site.cache.by_kind.setdefault(kind, [])
        if code := next((code for code in known if code.accepts(numbers)), None):
            return code
        will_repeat = site.note_shape(numbers) or use is Use.ALWAYS
        if not will_repeat or site.compilations >= site.cache.costs.compilations_per_chunk:
            return None
        if is_capturing([self._device]):  # the error ends the capture, and the next one follows a warm-up
            raise FxdpError("a chunk has yet to be compiled")
        try:
            with Activity(f"compiling {site.name} with Inductor"):
                known.append(_torch.InductorCode(self.body, args, site.varying, detached, site.is_checkpointed))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # such as no C++ compiler, no Triton, or bf16 on a GPU that lacks it
            site.cache.note_failure(self._structure, site.name, error)
            return None
        site.compilations += 1
        return known[-1]

    def extra_repr(self) -> str:
        return self._site.name


def _kind_of(value: Any) -> Any:
    """All that compiled code depends on, besides sizes, strides and integers."""
    if isinstance(value, Tensor):
        return value.dtype, value.dim(), value.requires_grad
    return int if type(value) is int else (type(value), value)


@functools.cache
def _model_of(device: torch.device) -> Hashable:
    """Is equal for the devices that can run the same compiled code."""
    if device.type != "cuda":
        return device
    card = torch.cuda.get_device_properties(device)
    return card.name, card.major, card.minor, card.multi_processor_count
