"""Lets the user's own code take virtual devices for GPUs, so that it goes the way that it would on a GPU machine."""

import contextlib
import functools
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

import fxdp
from fxdp.virtual.backend import current_index

_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(fxdp.__file__) + os.sep, "<")


@dataclass
class Pretence:
    was_asked: bool = False


@contextlib.contextmanager
def as_if_on_gpus(count: int) -> Iterator[Pretence]:
    """Libraries still get the truth: they would go on to load CUDA."""
    pretence = Pretence()
    answers: dict[str, Callable[[], Any]] = {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "current_device": current_index,
        "get_device_name": lambda: "virtual device",
        "set_device": lambda: None,
        "synchronize": lambda: None,
    }

    def answering(real: Callable, answer: Callable[[], Any]) -> Callable:
        @functools.wraps(real)
        def call(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1).f_code.co_filename
            if caller.startswith(_LIBRARIES) or "site-packages" in caller or "dist-packages" in caller:
                return real(*args, **kwargs)
            pretence.was_asked = True
            return answer()

        return call

    functions: Any = {name: answering(getattr(torch.cuda, name), answer) for name, answer in answers.items()}
    with mock.patch.multiple(torch.cuda, **functions):
        yield pretence
