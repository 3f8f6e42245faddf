"""Runs checks in a child process, and outlives its crashes and hangs.

The child gets the names of the checks as arguments. It writes a line when it is ready and then a `Finding` for each
check, in order. It may stop after a failure, and another child then takes over.
"""

import json
import os
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

OK, FAILED, SKIPPED = "ok", "FAILED", "not tested"
READY = "ready"

_PREFIX = "fxdp doctor: "  # NCCL and others write to standard output too
_SHARE_OF_ONE_CHECK = 1 / 3  # of the time limit, so that one hang leaves time for the other checks
_LOG_BYTES = 4000
_SECONDS_TO_DIE = 2


class Finding(NamedTuple):
    """The result of one check."""

    name: str
    status: str
    detail: str
    log: str = ""


def announce(finding: Finding) -> None:
    """Send a finding from the child to its supervisor."""
    print(f"\n{_PREFIX}{json.dumps(finding)}", flush=True)


def supervise(command: Sequence[str], names: Sequence[str], seconds: float) -> Iterator[Finding]:
    """A finding for each of ``names``, all within ``seconds``."""
    deadline, pending = time.monotonic() + seconds, list(names)
    while pending:
        with tempfile.TemporaryFile() as log:
            child = _Child([*command, *pending], log)
            try:
                start = child.next_finding(READY, deadline - time.monotonic())
                while pending and start.status == OK:
                    patience = min(deadline - time.monotonic(), seconds * _SHARE_OF_ONE_CHECK)
                    yield (finding := child.next_finding(pending.pop(0), patience))
                    if finding.status == FAILED:  # after an error, CUDA may fail whatever follows
                        break
            finally:
                child.kill()
        is_late = time.monotonic() >= deadline
        if pending and start.status != OK:
            yield start._replace(name=pending.pop(0), detail=f"while torch was loading, {start.detail}")
        if is_late or start.status != OK:
            reason = f"the time limit of {seconds:g} s is up; see --time-limit" if is_late else "torch does not load"
            yield from (Finding(name, SKIPPED, reason) for name in pending)
            return


class _Child:
    def __init__(self, command: list[str], log: IO[bytes]) -> None:
        # It must find this very fxdp, and not a torch.py in the current folder.
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]))
        environment = {**os.environ, "PYTHONPATH": path, "PYTHONSAFEPATH": "1", "PYTHONFAULTHANDLER": "1"}
        self._log, self._findings = log, queue.SimpleQueue[Finding | None]()
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=environment
        )
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                _, prefix, record = line.decode(errors="replace").partition(_PREFIX)
                if prefix:
                    with suppress(ValueError):  # cut short by a crash
                        self._findings.put(Finding(*json.JSONDecoder().raw_decode(record)[0]))
        self._findings.put(None)

    def next_finding(self, name: str, seconds: float) -> Finding:
        try:
            if finding := self._findings.get(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX)):
                return finding
        except queue.Empty:
            self.kill()
            return Finding(name, FAILED, f"there was no answer within {max(seconds, 0):.0f} s", self._log_tail())
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_DIE)
        status, log = self._process.returncode, self._log_tail()
        if status is not None and status < 0:
            return Finding(name, FAILED, f"the process crashed: {signal.strsignal(-status)}", log)
        last_words = "".join(f": {line}" for line in log.strip().splitlines()[-1:])
        return Finding(name, FAILED, f"the process ended with status {status}{last_words}", log)

    def _log_tail(self) -> str:
        self._log.seek(max(os.fstat(self._log.fileno()).st_size - _LOG_BYTES, 0))
        return self._log.read().decode(errors="replace")

    def kill(self) -> None:
        """End the process. One that is stuck in a driver may not die, and is then left behind."""
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_DIE)
