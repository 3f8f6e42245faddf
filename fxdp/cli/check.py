"""``check``: one device beside the parallel program."""

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fxdp.cli import running
from fxdp.cli.errors import describe
from fxdp.cli.target import Target, add_target_options, load_target
from fxdp.errors import FxdpError

if TYPE_CHECKING:
    from fxdp.checking import CheckResult
    from fxdp.module import ParallelModule

DESCRIPTION = """Compare a model's outputs, gradients and buffers under fxdp with those on one device, and trace a
difference to its first layer. It uses the GPUs where there are some, else virtual devices, and exits with 1 on a
difference or if only one device was used. The file is executed, as by an import, so name only files that you trust."""


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser = subparsers.add_parser("check", help="compare a model under fxdp with one device", description=DESCRIPTION)
    add_target_options(parser, running.DEVICES_BY_DEFAULT)
    running.add_parallel_options(parser)
    parser.set_defaults(run=run)
    return parser


def run(options: argparse.Namespace) -> int:
    with running.best_devices(options.devices) as choice:
        autocast = running.autocast(options, choice)
        target = load_target(options, choice.devices)
        net = running.parallelize_target(target, choice, options)
        running.say(*running.heading(target, choice), "")
        with target.running(len(choice.devices)), autocast:
            result = _check(net, target)
    print(result)
    if choice.gpus == 1 < len(choice.devices):
        running.say("The replicas share a GPU, so copies between GPUs were not tested.")
    if flags := [running.flag_for(advice.option, advice.value) for advice in result.advice if advice.option]:
        running.say(f"As flags of this command: {', '.join(dict.fromkeys(flags))}")
    if result.error and options.verbose:
        raise result.error
    return int(not (result.ok and result.is_parallel))


def _check(net: "ParallelModule", target: Target) -> "CheckResult":
    import torch

    from fxdp.checking import check

    try:
        return check(net, *target.args, **target.kwargs)
    except RuntimeError as error:
        if isinstance(error, (FxdpError, torch.OutOfMemoryError)):
            raise
        note = f"Backward fails on one device too, so only forward was compared: {describe(error, target.path)}."
    with torch.no_grad():  # forward is known to work
        result = check(net, *target.args, **target.kwargs)
    return replace(result, notes=(*result.notes, note))
