"""The command line.

A subcommand is a module with ``add_parser``, which sets ``run`` as a default. It imports torch only inside ``run``,
so that ``--help`` is instant and the GPUs can be hidden first.
"""

import argparse
import sys
import traceback
from collections.abc import Sequence

from fxdp import __version__
from fxdp.cli import report
from fxdp.cli.errors import UsageError
from fxdp.errors import FxdpError

SUBCOMMANDS = [report]

EXIT_FAILED = 1
EXIT_BAD_USAGE = 2


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return options.run(options)
    except FxdpError as error:
        if options.verbose:
            traceback.print_exc()
        print(f"fxdp {options.command}: error: {error}", file=sys.stderr)
        return EXIT_BAD_USAGE if isinstance(error, UsageError) else EXIT_FAILED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m fxdp",
        description="A compile-time replacement for torch.nn.DataParallel. A model file that you name is executed.",
    )
    parser.add_argument("--version", action="version", version=f"fxdp {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for subcommand in SUBCOMMANDS:
        subparser = subcommand.add_parser(subparsers)
        subparser.add_argument("--verbose", action="store_true", help="show the traceback of an error")
    return parser
