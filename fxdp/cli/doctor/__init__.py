"""``doctor``: whether fxdp works on this machine. The checks run in a child process, as CUDA and NCCL can hang."""

import argparse
import getpass
import math
import os
import platform
import re
import shutil
import sys
import textwrap
from contextlib import suppress
from typing import Any

from fxdp import __version__
from fxdp.cli.doctor.supervisor import FAILED, OK, SKIPPED, Finding, supervise

# Documents and bug reports refer to these names, so they do not change.
CHECKS = (
    "versions",
    "devices",
    "peer-access",
    "peer-copy",
    "nccl-broadcast",
    "nccl-reduce",
    "graph-form",
    "replica-form",
    "cuda-graphs",
    "joint-graph",
    "pipeline",
    "dropout",
    "kept-data",
    "first-device",
    "side-stream",
)
WORKER = [sys.executable, "-m", "fxdp.cli.doctor.checks"]

DESCRIPTION = """Test this machine: versions, devices, copies between each pair of GPUs, NCCL, and short training runs
beside one device. The output is fit to paste into a bug report. It exits with 1 if a check fails, crashes or hangs."""

_PATH = re.compile(r"(?<![\w.:/])(?:[A-Za-z]:|~)?(?:[/\\][^\s/\\'\"]+)+[/\\]")


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser = subparsers.add_parser("doctor", help="test fxdp on this machine's GPUs", description=DESCRIPTION)
    parser.add_argument(
        "--time-limit", type=_seconds, default=180, metavar="SECONDS", help="for all checks together (default: 180)"
    )
    parser.add_argument(
        "--only", action="append", choices=CHECKS, metavar="CHECK", help=f"one of {', '.join(CHECKS)}; repeatable"
    )
    parser.set_defaults(run=run)
    return parser


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds. Give one such as 180")


def run(options: argparse.Namespace) -> int:
    print(f"fxdp {__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}\n")
    findings = []
    for finding in supervise(WORKER, [name for name in CHECKS if name in (options.only or CHECKS)], options.time_limit):
        findings.append(finding)
        print(_line(finding), flush=True)
        if options.verbose and finding.log:
            print(textwrap.indent(anonymous(finding.log.rstrip()), "    "), flush=True)
    failed, skipped = ([f.name for f in findings if f.status == status] for status in (FAILED, SKIPPED))
    passed = sum(finding.status == OK for finding in findings)
    print(f"\n{passed} ok, {len(failed)} failed, {len(skipped)} not tested.")
    if not options.verbose and any(finding.log for finding in findings):
        print("Run it again with --verbose for the tracebacks.")
    return int(bool(failed))


def _line(finding: Finding) -> str:
    start = f"{finding.name:<16}{finding.status:<12}"
    width = max(shutil.get_terminal_size((100, 24)).columns, 60)
    detail = " ".join(anonymous(finding.detail).split())
    return textwrap.fill(
        detail, width, initial_indent=start, subsequent_indent=" " * len(start), break_on_hyphens=False
    )


def anonymous(text: str) -> str:
    """Remove folders, the user's name, the machine's, and codes that act on a terminal."""
    if len(home := os.path.expanduser("~")) > 1:
        text = re.sub(rf"{re.escape(home)}(?!\w)", "~", text)
    text = _PATH.sub(".../", text)
    names = {"<host>": platform.node()}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names["<user>"] = getpass.getuser()
    for label, name in names.items():
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", label, text) if name else text
    return "".join(char for char in text if char.isprintable() or char == "\n")
