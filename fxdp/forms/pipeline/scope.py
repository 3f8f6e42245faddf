"""Running a pipeline's uncaptured code as plain Python, in which each submodule that spans devices is pipelined."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from fxdp import _torch, tree
from fxdp.devices.randomness import generator_of
from fxdp.devices.redirect import ALWAYS_REDIRECTED, EagerRedirect, spans_accelerators
from fxdp.forms.graph import recomputation
from fxdp.forms.islands.interception import SCRIPT_CALLS, Intercepting, OutsideScope
from fxdp.forms.pipeline.aliases import Aliases
from fxdp.forms.pipeline.meeting import MeetAtWeights
from fxdp.options import Options
from fxdp.runtime.modes import beside_inputs, devices_of

_MAY_NAME_A_DEVICE = ALWAYS_REDIRECTED | {Tensor.to}


class KnownBlocks(Protocol):
    """Knows the modules that need no operand moved but their arguments."""

    def is_block(self, module: nn.Module) -> bool: ...

    def operands(self, block: nn.Module, arguments: Iterable[Any], device: torch.device) -> list[Tensor] | None: ...


class _Move(NamedTuple):
    original: Tensor
    copy: Tensor


class PlainPipeline(Intercepting, EagerRedirect, MeetAtWeights):
    """Within ``with``, the model runs as it would without fxdp, one device at a time.

    Args:
        moves_operands: Bring together the operands that lie on different devices. A model that was placed by hand or
            by a ``device_map`` does that itself.
        islands: Gives what to call in place of a module, if it is to be pipelined.
        blocks: The modules in which it need not look at each operation.
    """

    def __init__(
        self,
        options: Options,
        moves_operands: bool,
        islands: Callable[[nn.Module], Callable | None] | None = None,
        blocks: KnownBlocks | None = None,
    ) -> None:
        MeetAtWeights.__init__(self, options.devices, options.layout == "placed", options.moved_from_cpu)
        self._aliases, self._blocks = Aliases(), None if options.moved_from_cpu else blocks
        self._options, self._moves_operands, self._islands = options, moves_operands, islands
        # The copies that the latest block got, such as a mask. The next may have them if nothing runs in between.
        self._latest: dict[int, _Move] = {}
        self._functions = weakref.WeakSet[Any]()  # the custom functions, such as reentrant checkpoints, to be resumed

    def __enter__(self) -> Self:
        self._outer_hooks = len(_torch.saving_hooks())
        if self._moves_operands:
            EagerRedirect.__enter__(self)
            SCRIPT_CALLS.add(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        _torch.remove_mode(self)
        if self._moves_operands:
            SCRIPT_CALLS.discard(self)
        self._aliases.clear()
        self._latest = {}

    def handler_of(self, module: nn.Module) -> Callable | None:
        if self._islands and (handler := self._islands(module)):
            self._latest = {}  # an island may write to their originals unseen
            return handler
        if self._moves_operands:
            with _torch.without_torch_function():
                if self._blocks and self._blocks.is_block(module):
                    return functools.partial(self._call_known_block, module)
            if isinstance(module, torch.jit.ScriptModule) or not _torch.child_table(module):
                weight = _torch.first_tensor_of(module)
                return None if weight is None else functools.partial(self._call_layer, module, weight)
        may_be_checkpointed = module.training and (_torch.saved_tensor_hooks() or not torch.is_grad_enabled())
        return functools.partial(self._call_in_block, module) if may_be_checkpointed else None

    def _call_in_block(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._resume_in_backward(args)
        return _torch.call_without_dispatch(module, *args, **kwargs)

    def _call_known_block(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Bring a block its arguments, as a ``device_map`` does, and leave it alone."""

        def run(brought: Callable) -> Any:
            named = dict(zip(kwargs, _map_tuples(brought, kwargs.values()), strict=True))
            return _torch.call_without_dispatch(block, *_map_tuples(brought, args), **named)

        with OutsideScope():
            weight = _torch.first_tensor_of(block)
            assert self._blocks and weight is not None
            if (given := self._blocks.operands(block, [*args, *kwargs.values()], device := weight.device)) is not None:
                self._latest = {key: own for key, own in self._latest.items() if own.copy.device == device}
                linked = self._aliases.linked([own for own in given if own.device == device])
                if not any(map(Tensor.is_inference, linked)):  # whose writes no version would show
                    self._resume_in_backward(args)
                    with self._aliases.watching(linked):
                        return self._run_beside(weight, given, run, is_block=True)
        return self._call_in_block(block, *args, **kwargs)

    def _call_layer(self, layer: nn.Module, weight: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Bring a layer its inputs beforehand, since a compiled kernel within it would not ask for them."""
        with _torch.without_torch_function():
            is_together = not spans_accelerators([weight, *args, *kwargs.values()])
        if is_together:
            return _torch.call_without_dispatch(layer, *args, **kwargs)

        def run(brought: Callable) -> Any:
            named = {name: brought(value) for name, value in kwargs.items()}
            return _torch.call_without_dispatch(layer, *map(brought, args), **named)

        return self._run_beside(weight, [*args, *kwargs.values()], run)

    def call_script(self, script: Any, plain: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run TorchScript on one device, since no mode sees its operators."""
        self._latest = {}
        with _torch.without_torch_function():
            given = tree.tensors([args, kwargs]) if self._moves_operands else []
            weight = _torch.first_weight_of_script(script.owner) if given and hasattr(script, "owner") else None
            if weight is None and spans_accelerators(given):
                weight = next((own for own in given if own.device == self.meeting_device(plain, given)), None)

        def run(brought: Callable) -> Any:
            return plain(*tree.map_leaves(brought, args), **tree.map_leaves(brought, kwargs))

        return plain(*args, **kwargs) if weight is None else self._run_beside(weight, given, run)

    def _run_beside(
        self, weight: Tensor, given: Sequence[Any], run: Callable[[Callable], Any], is_block: bool = False
    ) -> Any:
        """Call ``run`` with a function that gives each of the ``given`` tensors on the device of ``weight``."""
        earlier, self._latest = self._latest if is_block else {}, {}
        with _torch.without_torch_function():
            device, tensors = weight.device, {id(own): own for own in given if isinstance(own, Tensor)}
            moves = {
                key: earlier.get(key) or self._bring(own, device, given)
                for key, own in tensors.items()
                if own.device != device and (is_block or spans_accelerators([own, weight]))
            }
        del earlier
        seen = self._aliases.writes
        result = run(lambda value: moves[id(value)].copy if id(value) in moves else value)
        with _torch.without_torch_function():
            versions = _torch.versions([own.copy for own in moves.values()])
            for (key, own), version in zip(moves.items(), versions, strict=True):
                if version and self._aliases.writes == seen:  # a kernel has written to it
                    own.original.copy_(own.copy)
                    self._aliases.pass_beyond(own.original, own.copy)
                elif is_block and not (version or own.original.requires_grad):
                    self._latest[key] = own
        return result

    def _bring(self, tensor: Tensor, device: torch.device, inputs: Sequence[Any]) -> _Move:
        has_grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_grad):  # or the copy would have no version
            copy = self.move(tensor, device)
        self._resume_in_backward(inputs)
        self._aliases.add(tensor, copy)
        return _Move(tensor, copy)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the user's own torch.compile is tracing
            return super().__torch_function__(func, types, args, kwargs)
        kwargs, self._latest = kwargs or {}, {}
        is_usual = func not in _MAY_NAME_A_DEVICE and "device" not in kwargs and _are_together(args, kwargs)
        result = func(*args, **kwargs) if is_usual else super().__torch_function__(func, types, args, kwargs)
        if not is_usual and self.is_placed and _only_moves(func, args, kwargs, result):
            self._resume_in_backward(args)
            self._aliases.add(args[0], result)
        else:
            self._aliases.follow(func, args, kwargs)
        return result

    def move(self, tensor: Tensor, device: Any) -> Tensor:
        is_exact = isinstance(device, torch.device)  # and not a name, as from ``tensor.cuda()``
        return super().move(tensor, device) if is_exact else tensor.to(device)

    def call(self, func: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.autograd.grad and isinstance(seeds := kwargs.get("grad_outputs"), (Tensor, list, tuple)):
            kwargs["grad_outputs"] = self.move_like([seeds] if isinstance(seeds, Tensor) else seeds, args[0])
        # Not every kernel refuses an operand on another GPU, so this does not wait for an error.
        if spans_accelerators([*args, *kwargs.values()]) and not self.crosses_devices(func):
            if getattr(func, "__name__", None) == "__set__":  # as in ``weight.data = value``
                return func(args[0], self.move(args[1], args[0].device) if self.is_placed else args[1])
            args, kwargs = self.bring_together(func, args, kwargs)
        return super().call(func, args, kwargs)

    def bring_together(self, func: Callable, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._resume_in_backward(args)
        return super().bring_together(func, args, kwargs)

    def _resume_in_backward(self, inputs: Sequence[Any]) -> None:
        """Have a checkpointed block around this call run again as it runs now.

        A checkpoint rewinds only the generators of its inputs' devices, so those of the other devices are noted here.
        """
        if not ((nodes := _torch.enclosing_functions()) or _torch.saved_tensor_hooks()):
            return
        own = {value.device for value in inputs if isinstance(value, Tensor) and not isinstance(value, nn.Parameter)}
        generators = {generator_of(device) for device in self.devices if device not in own} - {torch.default_generator}
        states = [(generator, generator.get_state()) for generator in generators]
        scope = functools.partial(PlainPipeline, self._options, self._moves_operands, blocks=self._blocks)
        resumed = functools.partial(_resumed, scope, states)
        if _torch.saved_tensor_hooks():
            recomputation.resume_in_backward(resumed, self._outer_hooks, replaces=False)
        if nodes and nodes[0] is not None and nodes[0] not in self._functions:
            self._functions.add(nodes[0])
            devices = devices_of(_torch.function_arguments(nodes[0]))
            _torch.intercept_backward(nodes[0], functools.partial(_run_backward, resumed, devices))
            recomputation.resume_in_functions(resumed)


def _map_tuples(function: Callable, values: Iterable[Any]) -> tuple:
    return tuple([_map_tuples(function, own) if type(own) is tuple else function(own) for own in values])


def _are_together(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether all operands lie on one device. It runs for each operation, and so calls no further function."""
    device, values = None, [*args, *kwargs.values()]
    for value in values:
        if isinstance(value, Tensor):
            if device is not None and value.device != device:
                return False
            device = value.device
        elif type(value) in (list, tuple):
            values += value
    return True


def _only_moves(func: Callable, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    """Whether this call has copied a tensor between accelerators, and would have returned it as it is on one."""
    if not (func is Tensor.to or func is Tensor.type_as or func is Tensor.cuda) or kwargs.get("copy"):
        return False
    return result.dtype == args[0].dtype and spans_accelerators([args[0], result])


def _run_backward(resumed: Callable, devices: Sequence[torch.device | None], backward: Callable, *grads: Any) -> tuple:
    with resumed():
        found = backward(*grads)
    return beside_inputs(found if isinstance(found, tuple) else [found], devices)


@contextmanager
def _resumed(scope: Callable[[], PlainPipeline], states: list[tuple[torch.Generator, Tensor]]) -> Iterator[None]:
    with ExitStack() as stack:
        for generator, state in states:
            stack.callback(generator.set_state, generator.get_state())
            generator.set_state(state)
        with scope():
            yield
