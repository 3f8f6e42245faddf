"""Runs of a model's twins, on one device or in parallel.

A pipelined model may not fit one device. For it, "one device" means the plain model with its layers where they lie.
"""

import copy
import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxdp import _torch, tree
from fxdp.api import report
from fxdp.arguments.roles import Roles
from fxdp.checking.noise import FixedNoise, RandomState, switch_dropout_off
from fxdp.checking.precision import HalfPrecisionWatch, coarsest
from fxdp.checking.steps import StepResult, Values, backpropagate, is_inexact, leaves, on_host
from fxdp.checking.twins import preserved, twin_of
from fxdp.devices.naming import CPU, Autocast, as_current
from fxdp.forms.islands.one_device import OneDevice
from fxdp.forms.islands.plain_calls import PlainCalls
from fxdp.forms.pipeline.scope import PlainPipeline
from fxdp.model.references import References
from fxdp.module import ParallelModule
from fxdp.options import Options
from fxdp.reporting import Report

_SHRINKAGE = 0.9  # of the weights between calls, or replicas with stale ones would pass
_LARGE_BYTES = 2**28  # of weights

# Given a twin, it returns what to call before each of its calls.
Preparation = Callable[[nn.Module], Callable[[], None] | None]
# Given twins of the model and of the criterion, it returns their parallel program.
Wrap = Callable[[nn.Module, Any], Callable]


@dataclass
class Run:
    """The calls of one twin, up to the first that raised.

    Attributes:
        noise: What stood in for its random numbers.
        draws: Whether it drew random numbers nevertheless.
        paths: For each output, by name, its keys.
        replays: The CUDA graphs launched up to the end of each call.
    """

    noise: FixedNoise
    steps: list[StepResult] = field(default_factory=list)
    error: Exception | None = None
    draws: bool = False
    report: Report | None = None
    paths: dict[str, tree.Path] = field(default_factory=dict)
    replays: list[int] = field(default_factory=list)


class Trial:
    """A parallel module and one call's arguments. Neither is ever run itself.

    Attributes:
        call: The arguments with their roles.
        calls: How many calls a run makes.
        has_backward: Whether a call is followed by backward.
        redirects: On one device, bring together operands that lie on different devices, as a net does.
        is_lazy: Whether the twins come from a copy whose lazy layers were set up by a call.
        keeps_dropout: Leave dropout to `FixedNoise`, so that a twin's program is the model's own.
        rates: Otherwise, how many dropout rates are set to zero in each twin.
        is_noisy: Whether the model needs `FixedNoise` as well.
    """

    def __init__(self, net: ParallelModule, args: tuple, kwargs: dict[str, Any]) -> None:
        self.options: Options = net._dispatcher.options
        self.home = self.options.devices[0]
        self._roles = self._copy_of(net._dispatcher._roles)  # with what earlier calls have taught it
        self._arguments, self.call = (args, kwargs), self._roles.read(args, kwargs)
        self._source = net.module, self.options.criterion
        self._originals = References(*self._source)
        # The second call meets what the first cached, or captures and compiles; the third replays.
        self.calls = 3 if self.home.type == "cuda" or self.options.compile else 2
        self.calls += self.options.is_pipeline and self.home.type == "cuda"  # it must see a backward before it captures
        self.rates, self.is_noisy, self.flat_noise, self.plain_attention = 0, True, False, False
        self.keeps_dropout, self.is_lazy = False, any(map(nn.parameter.is_lazy, self._originals.tensors()))
        self.redirects, self.has_backward = self.home != CPU, True
        self._plain_calls = PlainCalls(self.home, moves_all=self.options.capture == "eager")
        self._counters: set[str] = set()
        if self.is_lazy:
            self._source = model, criterion = twin_of(self._source)
            with preserved(self._originals):
                self._alone(model, criterion, twin_of(self._arguments))

    def _copy_of(self, roles: Roles) -> Roles:
        return copy.deepcopy(roles, {id(self.options.in_dims): self.options.in_dims})

    @property
    def model(self) -> nn.Module:
        return self._source[0]

    def evident_precision(self) -> torch.dtype:
        autocast = [dtype for kind, dtype in Autocast.current(self.home).dtypes if kind == self.home.type]
        tensors = list(self.model.parameters()) or tree.tensors(self._arguments)
        return coarsest([*autocast, *(tensor.dtype for tensor in tensors)])

    @property
    def syncs_batchnorm(self) -> bool:
        options = self.options
        return options.is_pipeline or (
            options.syncs_replica_form if options.capture == "eager" else options.sync_batchnorm
        )

    def observed_precision(self) -> torch.dtype:
        with HalfPrecisionWatch() as watch:
            self.run(calls=1)
        return coarsest([self.evident_precision(), *watch.dtypes])

    def reference(self) -> Run:
        """The run on one device. It also shows how much it takes to hold this model's noise still."""
        run = self.run()
        if run.error and not run.steps:
            how = "the plain model on its devices" if self.options.is_pipeline else "the model on one device"
            run.error.add_note(f"fxdp ran {how}, so this error is not due to fxdp.")
            raise run.error
        self.calls = len(run.steps)
        if run.draws and self.home.type == "cuda":  # fused attention draws inside its kernel
            self.plain_attention = True
            plain = self.run()
            self.plain_attention = not plain.draws and len(plain.steps) == self.calls
            run = plain if self.plain_attention else run
        self.is_noisy = run.noise.is_used
        return run

    def beside(self, expected: Run, wrap: Wrap, prepare: Preparation | None = None) -> tuple[Run, Run]:
        """A parallel run, and the reference that goes with it."""
        actual = self.run(wrap, prepare=prepare)
        if actual.noise.axes == expected.noise.axes or actual.error:
            return actual, expected
        self.flat_noise = True  # it varied along the batch
        return self.run(wrap, prepare=prepare), self.run()

    def run(
        self, wrap: Wrap | None = None, *, calls: int = 0, seed: int = 0, prepare: Preparation | None = None
    ) -> Run:
        """Without ``wrap``, on one device."""
        self.release()
        model, criterion = twin_of(self._source)
        if not self.keeps_dropout:
            self.rates = sum(switch_dropout_off(part) for part in (model, criterion) if isinstance(part, nn.Module))
        before_call = prepare(model) if prepare else None
        net = wrap(model, criterion) if wrap else None
        held = References(model, criterion)
        kept = {held.path(tensor) for tensor in held.tensors() if id(tensor) not in held.outside}
        run = Run(FixedNoise(self.flat_noise))
        RandomState(self.options.devices).seed(seed)
        start = RandomState(self.options.devices)
        with self._quiet(run.noise):
            for _ in range(calls or self.calls):
                if before_call:
                    before_call()
                try:
                    self._step(run, model, criterion, net, kept)
                except Exception as error:
                    run.error = error
                    break
                if isinstance(net, ParallelModule):
                    run.report = report(net)
                    run.replays.append(run.report.graph_replays)
        run.draws = start.has_advanced()
        torch.clear_autocast_cache()  # it would keep the twin alive
        return run

    def release(self) -> None:
        """Free the memory of earlier twins, which cycles keep alive."""
        if self.home.type == "cuda" or sum(weight.nbytes for weight in self.model.parameters()) > _LARGE_BYTES:
            gc.collect()

    @contextmanager
    def _quiet(self, noise: FixedNoise) -> Iterator[None]:
        with ExitStack() as stack:
            if self.is_noisy:
                stack.enter_context(noise.applied())
            if self.plain_attention:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            yield

    def parallel(self, model: nn.Module, criterion: Any) -> ParallelModule:
        # Inductor's kernels make their own random numbers.
        options = replace(self.options, criterion=criterion, compile=self.options.compile and not self.is_noisy)
        net = ParallelModule(model, options)
        net._dispatcher._roles = self._copy_of(self._roles)
        return net

    def _alone(self, model: nn.Module, criterion: Any, arguments: tuple[tuple, dict[str, Any]]) -> Any:
        run = functools.partial(self.options.run, _torch.uncompiled(model), criterion)
        if self.options.is_pipeline:
            with as_current(self.home), PlainPipeline(self.options, moves_operands=True):
                return run(self._roles.read(*arguments))
        mode = OneDevice(self.options, model) if self.redirects else None
        with as_current(self.home):
            return self._plain_calls.run(run, self._roles.read(*arguments), mode)

    def _step(self, run: Run, model: nn.Module, criterion: Any, net: Callable | None, kept: set[str]) -> None:
        torch.clear_autocast_cache()  # under the caller's autocast it would keep the weights of the last call
        args, kwargs = arguments = twin_of(self._arguments)
        given = self._roles.read(args, kwargs).values
        inputs = {f"input {path}": leaf for name, value in given.items() for path, leaf in leaves(value, name)}
        with preserved(self._originals):
            result = self._alone(model, criterion, arguments) if net is None else net(*args, **kwargs)
            outputs = dict(leaves(result, "loss" if self._returns_loss_alone else "output"))
            run.paths |= {tree.describe(path): path for path, _ in tree.leaves(result, ("output",))}
            if self.has_backward:
                backpropagate(outputs)
            held = References(model, criterion)
            state = {
                held.path(tensor): tensor
                for tensor in held.tensors()
                if held.is_registered(tensor) or held.path(tensor) in kept
            }
            # A twin that reaches the user's model through a global leaves its gradients there.
            stray = {f"{self._originals.path(t)} (through a global)": t for t in self._originals.tensors()}
            gradients = _gradients(state | inputs) | {k: v for k, v in _gradients(stray).items() if v is not None}
            buffers = {name: tensor for name, tensor in state.items() if not isinstance(tensor, nn.Parameter)}
            buffers |= self._counted(model)
            run.steps.append(
                StepResult(on_host(outputs), on_host(gradients if self.has_backward else {}), on_host(buffers))
            )
        _age(state)

    def _counted(self, model: nn.Module) -> Values:
        """The integer attributes that have changed in any run so far."""
        before, now = _integers(self.model), _integers(model)
        self._counters |= {name for name, value in before.items() if now.get(name) != value}
        return {name: now.get(name) for name in before if name in self._counters}

    @property
    def _returns_loss_alone(self) -> bool:
        return bool(self.call.target_key) and not self.options.return_outputs


def _integers(model: nn.Module) -> Values:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) is int and not name.startswith("_")
    }


def _gradients(values: Values) -> Values:
    is_trained = torch.is_grad_enabled()
    return {
        name: value.grad
        for name, value in values.items()
        if is_trained and isinstance(value, Tensor) and value.requires_grad and value.is_leaf
    }


def _age(state: Values) -> None:
    """What an optimizer would do between calls, but the same for both sides."""
    for tensor in state.values():
        if tensor.is_leaf and tensor.requires_grad:
            tensor.grad = None
            if isinstance(tensor, nn.Parameter) and is_inexact(tensor):
                tensor.data.mul_(_SHRINKAGE)
