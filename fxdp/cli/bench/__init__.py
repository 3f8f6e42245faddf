"""``bench``: the user's model under fxdp, stock DataParallel and one device."""

import argparse
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from fxdp.cli import running
from fxdp.cli.target import add_target_options, count_of, load_target

if TYPE_CHECKING:
    from fxdp.cli.bench.steps import Timing

DESCRIPTION = """Time a step of a model (forward and backward; with --eval, inference) under fxdp with replicas
and as a pipeline, under stock nn.DataParallel and on one device, each on the whole batch. Give a batch of the size that
you train with. The file is executed, as by an import, so name only files that you trust."""


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser = subparsers.add_parser("bench", help="time a model beside stock and one device", description=DESCRIPTION)
    add_target_options(parser, running.DEVICES_BY_DEFAULT)
    running.add_parallel_options(parser)
    steps = partial(count_of, "steps", 20)
    parser.add_argument(
        "--steps", type=steps, metavar="N", help="how many steps to time (default: 3 to 30, for about 3 s)"
    )
    parser.set_defaults(run=run)
    return parser


def run(options: argparse.Namespace) -> int:
    from fxdp.cli.bench.steps import FXDP, Bench

    with running.best_devices(options.devices) as choice:
        running.autocast(options, choice)  # refused before any work, if it cannot be had
        target = load_target(options, choice.devices)
        bench = Bench(target, choice, options)
        running.say(*running.heading(target, choice))
        running.say(f"Step: {'inference' if options.eval else 'forward and backward'}", "")
        timings = {}
        with target.running(len(choice.devices)):
            for number, name in enumerate(bench.contenders(), 1):
                print(f"[{number}/{bench.count}] {name} ...", file=sys.stderr, flush=True)
                timing = timings[name] = bench.time(name)
                print(f"      {'fails' if timing.error else f'{timing.median:.1f} ms'}", file=sys.stderr, flush=True)
    print(_table(timings, timings[FXDP]))
    running.say(*_remarks(timings, choice))
    if (error := timings[FXDP].error) and options.verbose:
        raise error
    return int(error is not None)


def _table(timings: dict[str, "Timing"], ours: "Timing") -> str:
    rows = []
    for name, timing in timings.items():
        if timing.error:
            rows.append([name, "fails", "", "", ""])
            continue
        spread = f"{min(timing.steps):.1f} to {max(timing.steps):.1f}"
        ratio = "" if ours.error else f"{timing.median / ours.median:.2f}"
        rows.append([name, f"{timing.median:.1f}", spread, ratio, f"{timing.warm_up / 1e3:.1f}"])
    headers = ["", "ms per step", "range", "over fxdp", "warm-up, s"]
    return tabulate(rows, headers, disable_numparse=True, colalign=["left", *["right"] * 4]) + "\n"


def _remarks(timings: dict[str, "Timing"], choice: running.DeviceChoice) -> list[str]:
    from fxdp.cli.bench.causes import better_way, verdict
    from fxdp.cli.bench.steps import FXDP, ONE_DEVICE
    from fxdp.cli.report.verdicts import crash

    crashes = {name: crash(timing.error).detail for name, timing in timings.items() if timing.error}
    if len(crashes) == len(timings):
        advice = "If backward is at fault, --eval times forward alone."
        return [f"Even on one device, the model {crashes[ONE_DEVICE]}", advice]
    lines = [] if crashes.keys() & {FXDP, ONE_DEVICE} else [verdict(timings[FXDP], timings[ONE_DEVICE], choice)]
    lines += better_way(timings)
    lines += [f"{name}{', fxdp' * name.startswith('as ')} {detail}" for name, detail in crashes.items()]
    lines += [timing.remark for timing in timings.values() if timing.remark]
    if not choice.gpus:
        lines.append("These times are from the CPU, and say nothing about GPUs.")
    elif choice.gpus < len(choice.devices):
        lines.append(
            "Replicas share a GPU, so these times show the cost on the host. They show neither the gain from more "
            "GPUs nor the cost of copies between them."
        )
    return [*lines, "Only times were compared. For the results, run the check command."]
