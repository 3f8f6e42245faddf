"""A test of the machine that runs in a second process, since it may hang or leave CUDA unusable."""

import json
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

import torch

_SECONDS_TO_DIE = 2


class Trial:
    """The test's process, which gets the devices as arguments. It ends with this object at the latest.

    Attributes:
        output: The lines that it wrote, once `result` has been called.
    """

    def __init__(self, command: Sequence[str], devices: Sequence[torch.device]) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise RuntimeError("this program has no Python interpreter to test it in")
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path for path in sys.path if path)}
        log = self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [*command, *map(str, devices)], stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
        self._end = weakref.finalize(self, _end, self._child, log)
        self.output: list[str] = []

    def result(self, prefix: str, seconds: float) -> Any:
        """Wait for the process, and return the JSON that it wrote after ``prefix``. Raises if there is none."""
        try:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(seconds)
            status = self._child.returncode
            self._log.seek(0)
            self.output = self._log.read().decode(errors="replace").strip().splitlines()
        finally:
            self._end()
        if status is None:
            raise RuntimeError(f"the test did not end within {seconds} s")
        for line in self.output:
            if line.startswith(prefix):
                return json.loads(line.removeprefix(prefix))
        errors = [line for line in self.output if "Error" in line]
        raise RuntimeError(errors[-1] if errors else f"the test ended with status {status}")


def _end(child: subprocess.Popen, log: IO) -> None:
    child.kill()
    with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver is left behind
        child.wait(_SECONDS_TO_DIE)
    log.close()
