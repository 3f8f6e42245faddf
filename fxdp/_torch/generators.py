"""Keeping torch's compilers from rewinding the random generators that all threads share.

Dynamo and Inductor save the generators' states before they compile, and restore them afterwards. Another thread, such
as a loader that augments images, would then get once more every number that it drew in the meantime.
"""

import functools
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fxdp._torch.dynamo import current_output
from fxdp._torch.patches import ThreadPatch

# One call of a function of Python's ``random``, as Dynamo records it: the function, its arguments and its keywords.
Draw = tuple[Callable, Any, dict[str, Any]]

_SHARED: Any = random.random.__self__  # type: ignore[attr-defined]
_tracing = threading.local()


def undo_draws(state: Any, draws: Iterable[Draw]) -> None:
    """Rewind Python's generator to ``state``, if ``draws`` are all that it has given since.

    Otherwise another thread has drawn too. The numbers then depend on timing on one device as well, and are skipped.
    """
    twin = random.Random(0)
    twin.setstate(state)
    for function, args, kwargs in draws:
        if getattr(function, "__self__", None) is _SHARED:
            getattr(twin, function.__name__)(*args, **kwargs)
    if state != twin.getstate() == _SHARED.getstate():
        _SHARED.setstate(state)


def _undo_examples(original: Callable, state: Any) -> None:
    """Dynamo really makes each of the model's draws while it traces, to have an example of the number."""
    undo_draws(state, (draw for attempt in _tracing.attempts for draw in attempt))


@functools.cache
def _patches() -> dict[str, ThreadPatch]:
    """A trace runs on fake tensors, and so leaves nothing to undo in torch's generators."""
    hide = torch.compiler.disable  # a model that calls one of these functions must not be traced into the patch
    return {
        "python": ThreadPatch(random, "setstate", _undo_examples, hide),
        "cpu": ThreadPatch(torch.random, "set_rng_state", lambda *args, **kwargs: None, hide),
        "cuda": ThreadPatch(torch.cuda, "set_rng_state", lambda *args, **kwargs: None, hide),
    }


def start_protecting_generators() -> list[Draw]:
    """Call this each time that Dynamo starts over on a trace. Returns the list in which it will record its draws."""
    draws = current_output().random_calls
    vars(_tracing).setdefault("attempts", []).append(draws)
    for patch in _patches().values():
        patch.start()
    return draws


def stop_protecting_generators() -> None:
    """Call this once Dynamo has finished, and before any of the user's code runs."""
    if vars(_tracing).pop("attempts", None):
        for patch in _patches().values():
            patch.stop()


@contextmanager
def protecting_cpu_generator() -> Iterator[None]:
    """For Inductor. It draws the inputs for its benchmarks from a GPU's generator, and so must still restore that."""
    _patches()["cpu"].start()
    try:
        yield
    finally:
        _patches()["cpu"].stop()
