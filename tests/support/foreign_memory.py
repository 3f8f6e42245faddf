"""A pytest plugin that fails the test in which a kernel used another device's memory, on a split card's contexts.

The kernel itself fails, as on two cards without peer access. Its error may come late or be caught, so each test ends
with a look at every device. CUDA is then unusable, so the process ends too, and xdist starts another.
"""

import os
import tempfile
from contextlib import contextmanager

import pytest
import torch

IS_CHECKED = os.environ.get("SPLIT_CARD_MODE") == "contexts"

_HAS_FAULTED = pytest.StashKey[bool]()


class ForeignMemoryError(AssertionError):
    """A kernel made an illegal memory access."""


@contextmanager
def refusing_foreign_memory():
    """Raise at the end if a kernel has failed, and name the last ones that had a pointer to another device."""
    with tempfile.NamedTemporaryFile("r") as log, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPLIT_CARD_LOG", log.name)
        try:
            yield
        finally:
            if (error := _error_on_a_device()) is not None:
                suspects = "".join(list(dict.fromkeys(reversed(log.readlines())))[:8]) or "none"
                raise ForeignMemoryError(f"{error}. The last kernels with another device's pointer:\n{suspects}")


def _error_on_a_device():
    try:
        for device in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not IS_CHECKED:
        return (yield)
    try:
        with refusing_foreign_memory():
            return (yield)
    except ForeignMemoryError:
        item.stash[_HAS_FAULTED] = True
        raise


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    if item.stash.get(_HAS_FAULTED, False):
        if hasattr(item.config, "workerinput"):
            os._exit(1)
        pytest.exit("CUDA is unusable after this test", returncode=1)
