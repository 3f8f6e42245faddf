"""`replicate` and `parallel_apply`, on the replica form's clones and threads."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from fxdp import tree
from fxdp.compat.devices import device_of, devices_of
from fxdp.devices.naming import CPU, DeviceLike, accelerators, as_current, require_on
from fxdp.devices.subclasses import has_own_class
from fxdp.errors import FxdpError
from fxdp.forms.replica.copies import ModelCopies
from fxdp.forms.replica.launch import scripted_weights
from fxdp.forms.replica.thread import wait_for
from fxdp.forms.replica.workers import Workers, results_of
from fxdp.runtime.blame import as_replica

Module = TypeVar("Module", bound=nn.Module)

_idle: dict[tuple[torch.device, ...], list[Workers]] = defaultdict(list)


def replicate(network: Module, devices: Sequence[DeviceLike], detach: bool = False) -> list[Module]:
    """One copy of ``network`` for each device. Gradients flow back to it, unless ``detach`` is set.

    The first copy shares its tensors and attributes. The others also get their own of whatever leads to a tensor or a
    layer: plain attributes, bound methods, closures.
    """
    if not devices:
        return []
    resolved = devices_of(devices, "devices")
    require_on(resolved[0], network)
    if scripted_weights(network):  # which only torch itself can copy
        return torch.nn.parallel.replicate(network, resolved, detach)
    # Quantized layers, which stock cannot run, fill blank attributes of plain objects with their weights.
    copies_blanks = any(map(has_own_class, network.parameters()))
    return ModelCopies(network, resolved, like_stock=True, copies_blanks=copies_blanks).clone_all(detach)


def parallel_apply(
    modules: Sequence[Callable],
    inputs: Sequence[Any],
    kwargs_tup: Sequence[dict[str, Any]] | None = None,
    devices: Sequence[DeviceLike | None] | None = None,
) -> list[Any]:
    """Call each module on its inputs, side by side, with its device as the current one.

    An entry of ``inputs`` is a tuple or list of arguments, or else the only argument. A device that is not named is
    that of the first tensor among the arguments, else of the module's weights, else the current one.
    """
    kwargs_tup = [{}] * len(modules) if kwargs_tup is None else kwargs_tup
    names = [None] * len(modules) if devices is None else devices
    for option, given in (("inputs", inputs), ("kwargs_tup", kwargs_tup), ("devices", names)):
        if len(given) != len(modules):
            raise _Mismatch(f"{option} has {len(given)} entries for {len(modules)} modules. Give one for each.")
    calls = [
        partial(module, *(args if isinstance(args, (list, tuple)) else (args,)), **kwargs)
        for module, args, kwargs in zip(modules, inputs, kwargs_tup, strict=True)
    ]
    resolved = tuple(map(_device_for, calls, names))
    if len(calls) == 1:
        with as_replica((0, resolved[0])), as_current(resolved[0]):
            return [calls[0]()]
    with _workers(resolved) as workers:
        jobs = [workers.submit(index, call) for index, call in enumerate(calls)]
        outcomes = list(map(wait_for, jobs))
    return results_of(outcomes, resolved)


class _Mismatch(FxdpError, AssertionError):
    """The arguments have different lengths. It is also of the class that stock raises."""


def _device_for(call: partial, name: DeviceLike | None) -> torch.device:
    if name is not None:
        return device_of(name, "devices")
    weights = call.func.parameters() if isinstance(call.func, nn.Module) else ()
    found = (tensor.device for tensor in chain(tree.tensors((call.args, call.keywords)), weights))
    current = accelerators()[torch.accelerator.current_device_index()] if accelerators() else CPU
    return next((device for device in found if device != CPU), current)


@contextmanager
def _workers(devices: tuple[torch.device, ...]) -> Iterator[Workers]:
    """Lend threads to one call alone, since replicas may wait for each other or call `parallel_apply` again."""
    try:
        workers = _idle[devices].pop()
    except IndexError:
        workers = Workers(devices)
    try:
        yield workers
    except BaseException:
        workers.interrupt()
        raise
    _idle[devices].append(workers)
