"""Train published architectures under fxdp, nn.DataParallel and torch.fx.symbolic_trace, and compare with one device.

Each model is small, has random weights and takes two steps in train mode, with dropout off, on 5 rows split over two
virtual devices. fxdp is given no option; a loss that nn.DataParallel returns is averaged, as is customary.
Outputs, gradients and buffers are compared. The exit status is 1 unless every model equals one device under fxdp.
"""

import argparse
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Collection, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from tabulate import tabulate

import fxdp

TARGET_SPREAD = 0.95
TARGET_SHARE_OF_MODELS = 0.85
TARGET_SPREAD_IN_PARTS = 0.8
SPREAD_TOLERANCE = 0.02  # between the report and the devices' counters, which leave out a few operators
CONTENDERS = {"fxdp": "fxdp", "stock": "nn.DataParallel", "symbolic_trace": "symbolic_trace"}

Results = dict[str, dict[str, Any]]


def main(argv: Sequence[str] | None = None) -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # before torch is imported: virtual devices take the GPUs' place
    from benchmarks.architectures import ARCHITECTURES
    from benchmarks.contenders import SAME, examine
    from benchmarks.machine import versions

    options = parse(argv, ARCHITECTURES)
    installed = {**versions(), "timm": metadata.version("timm")}
    results: Results = {}
    with fxdp.virtual_devices(2) as devices:
        for index, name in enumerate(options.models, 1):
            print(f"[{index}/{len(options.models)}] {name}: ", end="", file=sys.stderr, flush=True)
            start = time.perf_counter()
            result = results[name] = examine(ARCHITECTURES[name], devices)
            result["seconds"] = round(time.perf_counter() - start, 1)
            print(f"{progress(result['fxdp'])} ({result['seconds']} s)", file=sys.stderr, flush=True)
            if options.json:
                options.json.write_text(json.dumps({"versions": installed, "models": results}, indent=2) + "\n")
    print(table(results), summary(results), sep="\n\n")
    return int(any(result["fxdp"]["verdict"] != SAME for result in results.values()))


def parse(argv: Sequence[str] | None, names: Collection[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.coverage", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(names)}; default: all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all findings here, after each model")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.models if name not in names]:
        parser.error(f"no model is called {', '.join(unknown)}: choose from {', '.join(names)}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"cannot write {options.json}: create the folder {options.json.parent} first")
    options.models = options.models or list(names)
    return options


def progress(found: dict[str, Any]) -> str:
    if "error" in found:
        return f"{found['verdict']} {found['error'].splitlines()[0]}"
    return f"{found['form']} form, {percent(found['measured_spread'])} spread, {found['verdict']}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def table(results: Results) -> str:
    lines = [
        [
            name,
            result["library"],
            result["fxdp"].get("form", "-"),
            percent(result["fxdp"].get("spread")),
            percent(result["fxdp"].get("measured_spread")),
            *(result[contender]["verdict"] for contender in CONTENDERS),
        ]
        for name, result in results.items()
    ]
    return tabulate(lines, ["model", "library", "form", "spread", "measured", *CONTENDERS.values()], tablefmt="github")


def summary(results: Results) -> str:
    from benchmarks.contenders import DIFFERS, SAME, VERDICTS

    total = len(results)
    counts = {key: Counter(result[key]["verdict"] for result in results.values()) for key in CONTENDERS}
    tally = [[label, *(counts[key][verdict] for verdict in VERDICTS)] for key, label in CONTENDERS.items()]
    ours = {name: result["fxdp"] for name, result in results.items() if "form" in result["fxdp"]}
    spreads = {name: min(found["spread"], found["measured_spread"]) for name, found in ours.items()}
    whole = {name: found for name, found in ours.items() if found["form"] == "graph"}
    spread = sum(spreads[name] >= TARGET_SPREAD for name in whole)
    idle = [name for name in ours if name not in whole and spreads[name] < TARGET_SPREAD_IN_PARTS]
    misreported = [name for name, x in whole.items() if abs(x["spread"] - x["measured_spread"]) > SPREAD_TOLERANCE]
    targets = [
        ("every model equals one device", f"{counts['fxdp'][SAME]} of {total}", counts["fxdp"][SAME] == total),
        (
            f"{TARGET_SHARE_OF_MODELS:.0%} are in graph form with {TARGET_SPREAD:.0%} of their multiply-adds spread",
            f"{spread} of {total} ({spread / total:.0%})",
            spread / total >= TARGET_SHARE_OF_MODELS,
        ),
        (
            f"a model that is not captured whole has {TARGET_SPREAD_IN_PARTS:.0%} of them spread",
            f"exceptions: {', '.join(idle) or 'none'}",
            not idle,
        ),
        ("the reported spread is the measured one", f"exceptions: {', '.join(misreported) or 'none'}", not misreported),
    ]
    outcomes = [[target, found, "met" if is_met else "MISSED"] for target, found, is_met in targets]
    with_batchnorm = sum(
        result["has_batchnorm"] and result["stock"]["verdict"] == DIFFERS for result in results.values()
    )
    return "\n\n".join(
        [
            tabulate(tally, ["", *VERDICTS], tablefmt="github"),
            f"{with_batchnorm} of the models that differ under nn.DataParallel have BatchNorm, "
            "which it does not synchronise. Where a model returns a loss, the mean over uneven shards differs too.",
            tabulate(outcomes, ["target for fxdp", "found", ""], tablefmt="github"),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
