"""Lets the user's own code take virtual devices for GPUs, so that it goes the way that it would on a GPU machine."""

import contextlib
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import mock

import torch

import fxdp
from fxdp.cli.errors import UsageError
from fxdp.virtual.backend import NAME, current_index

T = TypeVar("T")

_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(fxdp.__file__) + os.sep, "<")


@dataclass
class FakeGpus:
    was_asked: bool = False


@contextlib.contextmanager
def as_if_on_gpus(count: int) -> Iterator[FakeGpus]:
    """Have ``torch.cuda`` tell the user's code of ``count`` GPUs. Libraries get the truth, or would load CUDA."""
    fake_gpus = FakeGpus()
    answers: dict[str, Callable[[], Any]] = {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "current_device": current_index,
        "get_device_name": lambda: "virtual device",
        "set_device": lambda: None,
        "synchronize": lambda: None,
    }

    def answering(real: Callable, answer: Callable[[], Any]) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # which cannot look at frames
                return answer()
            caller = sys._getframe(1).f_code.co_filename
            if caller.startswith(_LIBRARIES) or "site-packages" in caller or "dist-packages" in caller:
                return real(*args, **kwargs)
            fake_gpus.was_asked = True
            return answer()

        return call

    functions: Any = {name: answering(getattr(torch.cuda, name), answer) for name, answer in answers.items()}
    with mock.patch.multiple(torch.cuda, **functions):
        yield fake_gpus


def with_fake_gpus(devices: Sequence[torch.device], work: Callable[[], T]) -> tuple[T, bool]:
    """The result of ``work``, and whether the user's code took virtual devices for GPUs to get it."""
    if devices[0].type == NAME:
        with as_if_on_gpus(len(devices)) as fake_gpus:
            try:
                return work(), fake_gpus.was_asked
            except UsageError as error:
                # The code may have gone on to need more of CUDA than there is, and have a way without it.
                if not fake_gpus.was_asked or error.__cause__ is None:
                    raise
    return work(), False
