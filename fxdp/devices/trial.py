"""A test of the machine that runs in a second process, since it may hang or leave CUDA unusable."""

import json
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any

import torch

from fxdp.devices.saved_trials import SavedTrial

_SECONDS_TO_DIE = 2


class Trial:
    """One test, which starts at once unless this machine has passed it before.

    Its process gets the devices as arguments, and ends with this object at the latest.

    Args:
        prefix: What the process writes before its answer, which is JSON.
        seconds: How long `result` waits.
        passes: Whether an answer is a pass, and so is saved for later runs.

    Attributes:
        output: The lines that it wrote, once `result` has been called.
    """

    def __init__(
        self,
        command: Sequence[str],
        devices: Sequence[torch.device],
        prefix: str,
        seconds: float,
        passes: Callable[[Any], bool],
    ) -> None:
        self._prefix, self._seconds, self._passes = prefix, seconds, passes
        self._saved = SavedTrial(command, devices)
        self._child: subprocess.Popen | None = None
        self.output: list[str] = []
        try:
            self._answer = self._saved.load(passes)
        except LookupError:
            self._start([*command, *map(str, devices)])

    def _start(self, command: Sequence[str]) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise RuntimeError("this program has no Python interpreter to test it in")
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path for path in sys.path if path)}
        log = self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # In a session of its own it gets no Ctrl-C, which a notebook survives and which would look like a failure.
        self._child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        self._end = weakref.finalize(self, _end, self._child, log)

    @property
    def is_over(self) -> bool:
        """Whether `result` would not have to wait."""
        return self._child is None or self._child.poll() is not None

    def result(self) -> Any:
        """Wait for the answer, and return it. Raises if there is none. If Ctrl-C ends the wait, the test goes on."""
        if self._child is None:
            return self._answer
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(self._seconds)
        status = self._child.returncode
        if self._end.alive:
            self._log.seek(0)
            self.output = self._log.read().decode(errors="replace").strip().splitlines()
            self._end()
        if status is None:
            raise RuntimeError(f"the test did not end within {self._seconds} s")
        for line in self.output:
            if line.startswith(self._prefix):
                if self._passes(answer := json.loads(line.removeprefix(self._prefix))):
                    self._saved.save(answer)
                return answer
        errors = [line for line in self.output if "Error" in line]
        raise RuntimeError(errors[-1] if errors else f"the test ended with status {status}")


def _end(child: subprocess.Popen, log: IO) -> None:
    child.kill()
    with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver is left behind
        child.wait(_SECONDS_TO_DIE)
    log.close()
