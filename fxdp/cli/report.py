"""``report``: what fxdp does to a model, on virtual devices."""

import argparse
import dataclasses
from typing import Any

from fxdp.cli.streams import chatter_to_stderr
from fxdp.cli.target import add_target_options, load_target, without_gpus

DESCRIPTION = """Print what fxdp does to a model. No GPU is needed or used: the model runs once on virtual devices.
The file is executed, as by an import, so name only files that you trust."""


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser = subparsers.add_parser("report", help="print what fxdp does to a model", description=DESCRIPTION)
    add_target_options(parser)
    parser.add_argument("--code", action="store_true", help="also print the source of the parallel program")
    parser.set_defaults(run=run)
    return parser


def run(options: argparse.Namespace) -> int:
    with without_gpus(options.devices) as devices:
        import fxdp
        from fxdp.cli.trial import HOW_TO_GIVE_INPUTS

        target = load_target(options, devices, needs_inputs=False)
        with chatter_to_stderr():
            net = fxdp.parallelize(target.model, devices, target.criterion)
            if has_run := target.has_inputs:
                net(*target.args, **target.kwargs)

        note = target.inputs_note if has_run else f"{target.inputs_note} For the rest, {HOW_TO_GIVE_INPUTS}."
        print(f"Model: {target.label}\nDevices: {len(devices)}, virtual\nInputs: {note}\n")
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
