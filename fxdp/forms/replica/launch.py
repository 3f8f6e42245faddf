"""One call in the replica form."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fxdp import _torch, tree
from fxdp.arguments.call import Call
from fxdp.devices.randomness import generator_of, separate_generators
from fxdp.devices.redirect import EagerRedirect
from fxdp.errors import FxdpError
from fxdp.forms.replica.copies import ModelCopies
from fxdp.forms.replica.joining import StoredJoiner
from fxdp.forms.replica.lost_writes import ArgumentWatch
from fxdp.forms.replica.sync_batchnorm import SyncBatchNorm, diverged
from fxdp.forms.replica.thread import PendingResult, wait_for
from fxdp.forms.replica.turns import Abandoned, Turns
from fxdp.forms.replica.workers import Workers, results_of
from fxdp.model.method import follow
from fxdp.options import Options
from fxdp.runtime.blame import BackwardBlame, add_note
from fxdp.runtime.modes import ProgramPart
from fxdp.runtime.shards import Split

Calls = Sequence[Call]


class Replicas:
    """The model's copies and their threads, made when the replica form first needs them.

    Attributes:
        writes: For each kind of call to a drop-in, whether it was seen to write to objects that the replicas share.
    """

    def __init__(self, model: nn.Module, devices: Sequence[torch.device], like_stock: bool) -> None:
        self.model, self._devices, self.like_stock = model, devices, like_stock
        self.workers, self.backward_blame = Workers(devices), BackwardBlame()
        self.writes: dict[tuple, bool] = {}

    @functools.cached_property
    def copies(self) -> ModelCopies:
        return ModelCopies(self.model, self._devices, self.like_stock)


class ThreadedLaunch:
    """Starts each replica on its thread, and waits for all of them. Whoever starts them must `close` it."""

    def __init__(
        self, replicas: Replicas, options: Options, warn: Callable, method: str, split: Split, call: Call, shards: Calls
    ) -> None:
        copies = self._copies = replicas.copies
        self._replicas, self._options, self._split = replicas, options, split
        self._warn_once, self._method = warn, method
        self._is_running = self._is_settled = False
        self._arguments = [ArgumentWatch(call, shard) for shard in shards[1:][-1:]]
        on_host = any(tensor.is_cpu for tensor in tree.tensors((call.args, call.kwargs)))
        self._may_meet_host = on_host or copies.has_host_tensors or options.moved_from_cpu
        if len(set(split.devices)) > 1 or options.syncs_replica_form:
            _refuse_scripts(copies.references.model)
        if len(split.devices) > 1 and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            _refuse_collectives(copies.references.model)
        separate_generators(split.devices)
        try:
            self._models = copies.replicate(split)
            self._opaque_state = copies.prepare_opaque_state(split, warn)
            self._shared = copies.shared_writes(split)
        except BaseException:
            self.close()
            raise
        self._kind = _kind_of(replicas.model, shards[0]) if self._shared else ()
        self._takes_turns = bool(self._shared) and (copies.has_new_settings or replicas.writes.get(self._kind, True))
        generators = [None if self._takes_turns else generator_of(device) for device in split.devices]
        self._turns = Turns(generators, may_wait=replicas.like_stock)

    def start(self, index: int, shard: Call) -> PendingResult:
        self._is_running = True
        return self._replicas.workers.submit(index, lambda: self._run(index, shard))

    def close(self) -> None:
        """Undo what an unfinished call wrote. After Ctrl-C, stop the replicas first: one works on the user's model."""
        if self._is_running:
            self._turns.abandon()
            self._replicas.workers.interrupt()
        if not self._is_settled:
            self._copies.undo()

    def _run(self, index: int, shard: Call) -> Any:
        device, home = self._split.devices[index], self._split.devices[0]
        try:
            self._turns.begin(index)
            self._opaque_state.enter(index)
            with ExitStack() as stack:
                self._share_writes(index, stack)
                if device != home or (self._may_meet_host and home.type != "cpu"):
                    stack.enter_context(EagerRedirect(device, self._options.moved_from_cpu or home.type == "cpu"))
                if self._options.syncs_replica_form and len(self._models) > 1:
                    stack.enter_context(SyncBatchNorm(index, self._turns, self._copies.master))
                function = _torch.uncompiled(follow(self._models[index], self._method))
                replica = functools.partial(function, *shard.args, **shard.kwargs)
                given = shard.values, self._copies.last_sent
                return self._replicas.backward_blame.call(replica, given, index, self._split.devices)
        finally:
            self._turns.end(index)

    def _share_writes(self, index: int, stack: ExitStack) -> None:
        shared = self._shared
        if shared and self._takes_turns and not self._turns.are_given_up:
            shared.begin_turn(index)
            stack.callback(lambda: None if self._turns.are_given_up else shared.end_turn(index))
            if index == 0 and self._kind not in self._replicas.writes:
                stack.enter_context(shared.probe())

    def join(self, *jobs: PendingResult) -> Sequence[Any]:
        outcomes = list(map(wait_for, jobs))
        self._is_running = False
        try:
            results = results_of(outcomes, self._split.devices)
        except BaseException as error:
            self._settle_after(error)
            if isinstance(error, Abandoned):
                raise diverged() from None
            raise
        self._return_writes()
        return results

    def _settle_after(self, error: BaseException) -> None:
        """Keep the writes that came before the error in every replica, as on one device, or else undo them."""
        with suppress(RuntimeError):  # joining them may run out of memory too
            if self._copies.have_all_written(self._split):
                self._copies.write_back(self._split, self._options.dim, self._shared)
                self._is_settled = True
        if not self._is_settled and (names := list(dict.fromkeys(self._copies.undo()))):
            add_note(error, f"Not all replicas got as far, so fxdp undid this call's writes to {', '.join(names[:3])}.")

    def _return_writes(self) -> None:
        warn = self._warn_once
        averaged, made, unsplit = self._copies.write_back(self._split, self._options.dim, self._shared)
        self._is_settled = True
        if self._shared:
            self._replicas.writes[self._kind] = self._replicas.writes.get(self._kind) or self._shared.has_written
        if unsplit:
            warn(
                "unsplit state",
                f"{', '.join(unsplit[:3])} held the whole batch, but fxdp did not know that it is per sample, so each "
                "replica got all of it. If forward reads it, this call's result differs from one device's; later calls "
                "get shards. To avoid that, reset it before the first call of the net.",
            )
        if made:
            warn(
                "new weights",
                f"Each replica made its own weights for {', '.join(made[:3])}, so this call's result differs from one "
                "device's. Later calls use the first replica's. To avoid that, call the model itself once first.",
            )
        if averaged:
            fix = "return it" if self._replicas.like_stock else "return it and name its reduction in out_dims"
            warn(
                "stored scalars",
                f"The model stores the scalar {', '.join(averaged)}, which fxdp takes for a mean over the rows of each "
                f"shard. If it is not one, {fix}.",
            )
        if self._replicas.like_stock:  # the rest is what its users expect
            return
        state, dim = self._copies.references, self._options.dim
        self._opaque_state.return_locals(lambda parts: StoredJoiner(self._split, dim, state, {}).join(parts))
        if len(self._models) > 1 and (names := self._opaque_state.resized_containers()):
            warn(
                "shared container",
                f"{', '.join(names[:3])} is too large to be copied, so every replica writes to the same one, and it "
                "has changed more often than on one device. Make that change outside forward.",
            )
        if names := self._copies.diverged_tensors() + self._opaque_state.diverged_arrays():
            warn(
                "diverged",
                f"Each replica changed {', '.join(names[:3])} from its own shard, and only the first replica's change "
                "is kept. To use the whole batch, make the update outside forward.",
            )
        if names := [name for watch in self._arguments for name in watch.changed()]:
            warn(
                "arguments",
                f"The model changes its argument {', '.join(names)}, but each replica has a copy, so the caller does "
                "not see that. Have the model return the new value.",
            )


def _kind_of(model: nn.Module, shard: Call) -> tuple:
    """A key that is the same for calls that are expected to write alike."""
    flags = tuple((path, value if type(value) is bool else type(value)) for path, value, _ in shard.slots)
    return model.training, torch.is_grad_enabled(), flags


def scripted_weights(model: nn.Module) -> list[str]:
    """The paths of the TorchScript modules that have weights."""
    scripts = ((path, module) for path, module in model.named_modules() if isinstance(module, torch.jit.ScriptModule))
    return [path for path, module in scripts if module.state_dict()]


def _refuse_scripts(model: nn.Module) -> None:
    if paths := scripted_weights(model):
        raise FxdpError(
            f"{paths[0] or 'The model'} is a TorchScript module with weights, which fxdp can neither trace nor copy "
            "to another device. Pass the module as it was before torch.jit.script or torch.jit.trace."
        )


def _refuse_collectives(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm) and module.training:
            raise FxdpError(
                f"{path or 'The model'} is an nn.SyncBatchNorm, whose messages to other processes would mingle if "
                "several replicas sent them. Use fxdp.parallelize with capture='auto', where it covers the batches of "
                "all devices and processes."
            )


class ThreadedReplica(ProgramPart):
    """The model, pinned to one device and thread."""

    def __init__(self, index: int, device: torch.device) -> None:
        super().__init__()
        self.index, self.device = index, device

    def forward(self, launch: ThreadedLaunch, shard: Call) -> PendingResult:
        return launch.start(self.index, shard)

    def extra_repr(self) -> str:
        return str(self.device)
