"""The command line.

A subcommand is a module with ``add_parser``, which sets ``run`` as a default. It imports torch only inside ``run``,
so that ``--help`` is instant and the GPUs can be hidden first.
"""

import argparse
import io
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from fxdp import __version__
from fxdp.cli import bench, check, doctor, report
from fxdp.cli.errors import UsageError, describe
from fxdp.cli.streams import discard_stdout
from fxdp.errors import FxdpError
from fxdp.reporting.escaping import printable

SUBCOMMANDS = [report, check, doctor, bench]

EXIT_FAILED = 1
EXIT_BAD_USAGE = 2
EXIT_INTERRUPTED = 130  # as a shell reports SIGINT
EXIT_BROKEN_PIPE = 141  # and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may hold what the terminal cannot show
    try:
        status = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        discard_stdout()
        return EXIT_BROKEN_PIPE
    except KeyboardInterrupt:
        return _fail(options, "interrupted", EXIT_INTERRUPTED)
    except FxdpError as error:
        return _fail(options, f"error: {error}", EXIT_BAD_USAGE if isinstance(error, UsageError) else EXIT_FAILED)
    except Exception as error:
        hint = "" if options.verbose else "\nRun it again with --verbose for the traceback."
        return _fail(options, f"error: {describe(error)}{hint}", EXIT_FAILED)
    return status


def _fail(options: argparse.Namespace, message: str, status: int) -> int:
    if options.verbose:
        traceback.print_exc()
    print(*map(printable, f"fxdp {options.command}: {message}".split("\n")), sep="\n", file=sys.stderr)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fxdp" if Path(sys.argv[0]).stem == "fxdp" else "python -m fxdp",
        description="A compile-time replacement for torch.nn.DataParallel. A model file that you name is executed.",
        epilog="Exit codes: 0 fine, 1 a check or a run failed, 2 bad usage.",
    )
    parser.add_argument("--version", action="version", version=f"fxdp {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for subcommand in SUBCOMMANDS:
        subparser = subcommand.add_parser(subparsers)
        subparser.add_argument("--verbose", action="store_true", help="show the traceback of an error")
    return parser
