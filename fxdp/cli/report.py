"""``report``: what fxdp does to a model, on virtual devices."""

import argparse
import contextlib
import dataclasses
import os
import sys
from typing import Any

from fxdp.cli.errors import UsageError

DESCRIPTION = """Print what fxdp does to a model. No GPU is needed or used: the model runs once on virtual devices.
The file is executed, as by an import, so name only files that you trust."""


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser = subparsers.add_parser("report", help="print what fxdp does to a model", description=DESCRIPTION)
    parser.add_argument(
        "target",
        metavar="FILE[:NAME]",
        help="a Python file, and the module, factory or class in it; NAME can be left out if there is only one",
    )
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        dest="inputs",
        metavar="SHAPE[:DTYPE]",
        help="a positional input, such as 8x3x224x224 or 8x128:int64; repeat it for several "
        "(default: the file's example_inputs, else a guess from the first layer)",
    )
    parser.add_argument("--devices", type=int, default=2, metavar="N", help="how many devices (default: 2)")
    parser.add_argument("--code", action="store_true", help="also print the source of the parallel program")
    parser.set_defaults(run=run)
    return parser


def run(options: argparse.Namespace) -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # virtual devices cannot share a process with a real one

    import fxdp
    from fxdp.cli.discovery import find_model
    from fxdp.cli.inputs import parse_inputs
    from fxdp.cli.loading import execute, parse_target
    from fxdp.cli.trial import parallelize_and_call
    from fxdp.virtual.errors import DeviceCountError

    path, name = parse_target(options.target)
    given = parse_inputs(options.inputs)
    with contextlib.ExitStack() as stack:
        try:
            devices = stack.enter_context(fxdp.virtual_devices(options.devices, redirect_cuda=True))
        except DeviceCountError as error:
            raise UsageError(f"--devices: {error}") from error
        with contextlib.redirect_stdout(sys.stderr):
            file = execute(path)
            name, model = find_model(file, name)
            net, inputs_note, has_run = parallelize_and_call(model, file, given, devices)

        print(f"Model: {path.name}:{name}\nDevices: {len(devices)}, virtual\nInputs: {inputs_note}\n")
        print(fxdp.report(net) if has_run else _without_verdict(fxdp.report(net)))
        if options.code:
            print(f"\n{net.code.strip()}" if has_run else "\nThere is no code to show yet.")
    return 0


def _without_verdict(report: Any) -> str:
    """Only what is found by looking at the model; the other rows depend on the form."""
    from fxdp.passes.lower_attributes import NAME as ATTRIBUTES
    from fxdp.passes.lower_bound_methods import NAME as BOUND_METHODS

    rows = tuple(row for row in report.rows if row.pass_name in (ATTRIBUTES, BOUND_METHODS))
    _, gap, table = str(dataclasses.replace(report, rows=rows)).partition("\n\n")
    return f"The form is not known yet: it is chosen when the model runs.{gap}{table}"
