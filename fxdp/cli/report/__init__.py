"""``report``: what fxdp does to a model, on virtual devices."""

import argparse
from dataclasses import replace
from typing import Any

from fxdp.cli.errors import UsageError, describe
from fxdp.cli.report.graph_file import check_graph_file, write_graph_file
from fxdp.cli.running import add_parallel_options
from fxdp.cli.target import add_target_options, load_target, without_gpus
from fxdp.errors import FxdpError

DESCRIPTION = """Print what stock nn.DataParallel makes of a model, and what fxdp does to it. No GPU is needed or used:
one step is run on virtual devices. The file is executed, as by an import, so name only files that you trust."""


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser = subparsers.add_parser("report", help="print what fxdp does to a model", description=DESCRIPTION)
    add_target_options(parser)
    add_parallel_options(parser, on_gpus=False)
    group = parser.add_argument_group("output")
    group.add_argument("--format", choices=["table", "markdown", "json"], default="table", help="(default: table)")
    group.add_argument("--code", action="store_true", help="also print the source of the parallel program")
    group.add_argument(
        "--graph",
        metavar="FILE",
        help="draw the program, grouped by device: .mmd or .md (Mermaid), .dot, or with Graphviz .svg, .png or .pdf",
    )
    parser.set_defaults(run=run)
    return parser


def run(options: argparse.Namespace) -> int:
    graph_file = None if options.graph is None else check_graph_file(options.graph)
    with without_gpus(options.devices) as devices:
        target = load_target(options, devices, needs_inputs=graph_file is not None)

    from fxdp.cli.report.picture import draw
    from fxdp.cli.report.survey import hidden_tensors, source, survey

    with without_gpus(options.devices, redirect_cuda=False) as devices, target.running(len(devices)):
        report, net, error = survey(target, devices, options)
    if options.code:
        report = replace(report, code=source(net) if report.form else "# There is no code to show yet.")
    if graph_file and report.form not in (None, "single"):
        write_graph_file(graph_file, draw(net, report.devices, hidden_tensors(report, net.module)))
    elif graph_file and not error:
        raise UsageError("--graph: there is no parallel program to draw.\nPass --input with two or more rows.")
    print({"table": report.__str__, "markdown": report.to_markdown, "json": report.to_json}[options.format]())
    if error:
        lines = [f"the model runs on one device, but not under fxdp: {describe(error, target.path)}"]
        raise FxdpError("\n".join(lines + getattr(error, "__notes__", []))) from error
    return 0
