"""Times whole training scripts with one line changed, beside one device, stock, and a floor under eager DDP.

Rows, in milliseconds per optimizer step, with bf16 autocast, dropout and clipping:
  one        the whole batch on one device
  stock      nn.DataParallel
  fxdp       fxdp.parallelize(model), with no option
  shard      one device's rows on one device, which each eager DDP rank pays at least
  second     the warm-up of a second model of the same architecture, which then stands in for the first
On a split card there are two more:
  card       the whole batch on the unsplit card. The partitions share its memory bandwidth, so they cannot beat it
  fxdp_slow  fxdp with weights and gradients through NCCL, which is held to the speed of PCIe; other copies are not

With --compile, fxdp has compile=True, and shard and card have torch.compile(mode="reduce-overhead"). Each of these
rows then has a process of its own and an empty cache on disk. The row cached repeats fxdp's with the cache filled.

Each recipe has a process of its own, so that its warm-up is cold. A few warm up side by side, and are timed in turns.
"""

import argparse
import fcntl
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any, cast

import huggingface_hub.constants
import torch
from torch import nn

import fxdp
from benchmarks.machine import Machine, open_machine, versions
from benchmarks.recipes import Recipe, recipes
from benchmarks.scripts_summary import table
from fxdp.cli.bench.timing import time_once
from fxdp.devices import transport
from fxdp.devices.links import send_all
from fxdp.runtime.cuda_graphs.replay import describe_failure

PCIE_GBS = 25
WARM_UP_STEPS, VARYING_WARM_UP_STEPS, BASELINE_WARM_UP_STEPS = 6, 300, 2
RUNS, RUN_MS, MOST_STEPS = 3, 300, 6
WORKER_LIMIT_S = 900
COMPILED_RECIPES = ["resnet50", "llama", "t5", "llama_lora", "bert_any_length"]
ROWS, COMPILED_ROWS = ["shard", "one", "fxdp", "second", "stock"], ["fxdp", "shard"]


def make_step(recipe: Recipe, net: nn.Module, rows: int, machine: Machine) -> Callable[[], None]:
    weights = [weight for weight in net.parameters() if weight.requires_grad]
    optimizer = recipe.optimizer(weights) if recipe.optimizer else None
    fixed = send_all(recipe.batch(rows), machine.first)

    def step() -> None:
        for _ in range(recipe.accumulation):
            batch = send_all(recipe.batch(rows), machine.first) if recipe.varies else fixed
            autocast = torch.autocast("cuda", torch.bfloat16) if machine.half_precision else nullcontext()
            with autocast, torch.set_grad_enabled(optimizer is not None):
                loss = recipe.loss(net, batch)
            if optimizer:
                loss.backward()
        if optimizer:
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return step


def total_ms(step: Callable[[], None], count: int, machine: Machine) -> float:
    """The time of ``count`` steps with no wait between them, as in a training loop."""

    def run() -> None:
        for _ in range(count):
            step()

    return time_once(run, machine.synchronize).wall_ms


def step_ms(step: Callable[[], None], machine: Machine) -> float:
    random.seed(1)
    count = max(1, min(MOST_STEPS, int(RUN_MS / total_ms(step, 1, machine))))
    return statistics.median(total_ms(step, count, machine) / count for _ in range(RUNS))


def warm_up(
    recipe: Recipe, row: str, count: int, machine: Machine, compiles: bool
) -> tuple[Callable[[], None], dict[str, Any]]:
    """One row's warm step, and what is known of it before it is timed."""
    gpus = [device for device in machine.devices if device.type == "cuda"]
    machine.synchronize()  # which also starts CUDA
    machine.empty_cache()
    machine.reset_peak_memory()
    before = list(map(torch.cuda.memory_reserved, gpus))
    with machine.first if gpus else nullcontext():  # a large model is slow to initialize on the CPU
        net = recipe.build().to(machine.first)
    random.seed(0)
    is_fxdp = row in ("fxdp", "second", "cached")
    rows, start = recipe.rows * (1 if row == "shard" else count), time.perf_counter()
    if recipe.trainer:
        torch.manual_seed(0)  # the work depends on the lengths of the texts
        step = recipe.trainer(net, recipe.batch(rows), machine.devices if is_fxdp else [machine.first])
    else:
        if is_fxdp:
            net = fxdp.parallelize(net, machine.devices, compile=compiles)
        elif compiles:
            net = cast(nn.Module, torch.compile(net, mode="reduce-overhead"))
        elif row == "stock":
            net = nn.DataParallel(net, [device.index for device in machine.devices])
        step = make_step(recipe, net, rows, machine)
    steps = VARYING_WARM_UP_STEPS if recipe.varies and gpus else WARM_UP_STEPS
    total_ms(step, steps if is_fxdp or compiles else BASELINE_WARM_UP_STEPS, machine)
    found: dict[str, Any] = {"warm_up_s": time.perf_counter() - start}
    if gpus:
        found["peak_gb"] = (
            max(torch.cuda.max_memory_reserved(gpu) - held for gpu, held in zip(gpus, before, strict=True)) / 1e9
        )
    if is_fxdp:
        found |= {"form": (report := fxdp.report(net)).form, "replays": report.graph_replays}
    return step, found


def measure(
    recipe: Recipe, rows: Sequence[str], options: argparse.Namespace, machine: Machine, lock: IO
) -> dict[str, dict[str, Any]]:
    """Warm the rows up under a shared lock, and time them under an exclusive one, which finds the devices idle."""
    if recipe.varies:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which would cripple the baselines
    steps, found = {}, {}
    fcntl.flock(lock, fcntl.LOCK_SH)
    for row in rows:
        timed = "fxdp" if row == "second" else row  # as in a cross-validation, the second model replaces the first
        steps.pop(timed, None)
        gc.collect()
        try:
            steps[timed], found[row] = warm_up(recipe, row, options.devices, machine, options.compile)
        except Exception as error:
            found[row] = {"error": describe_failure(error)}
    machine.empty_cache()
    fcntl.flock(lock, fcntl.LOCK_UN)
    fcntl.flock(lock, fcntl.LOCK_EX)
    for row, step in steps.items():
        machine.empty_cache()
        found.setdefault(row, {})["ms"] = step_ms(step, machine)
    if "fxdp" in steps and "SPLIT_CARD" in os.environ:
        os.environ |= {"SPLIT_CARD_LINK_GBS": str(PCIE_GBS), transport.SWITCH: "1"}
        found["fxdp_slow"] = {"ms": step_ms(steps["fxdp"], machine)}
    return found


def work(options: argparse.Namespace) -> None:
    """Measure one recipe in this process, and print the rows."""
    warnings.simplefilter("ignore")
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each trainer
    recipe = recipes(is_tiny=options.cpu)[options.recipes[0]]
    # Stock has no generate, and TRL refuses it.
    has_stock = recipe.optimizer and not (recipe.trainer or recipe.is_quantized)
    rows = [row for row in options.rows if row != "stock" or has_stock]
    with open_machine(options.devices, cpu=options.cpu) as machine, options.lock.open("w") as lock:
        found = measure(recipe, rows, options, machine, lock)
        print(json.dumps({"hardware": machine.hardware()[0], "rows": found}), flush=True)
        os._exit(0)  # with the lock held, so that freeing the devices does not overlap the next worker's timing


def start_worker(name: str, rows: Sequence[str], options: argparse.Namespace, folder: str) -> subprocess.Popen:
    command = [sys.executable, "-m", __spec__.name, name, f"--devices={options.devices}", f"--lock={folder}/lock"]
    command += ["--cpu"] * options.cpu + ["--compile"] * options.compile
    env = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD" or "card" not in rows}
    if options.compile:
        cache = f"{folder}/{name}-{'fxdp' if 'cached' in rows else rows[0]}"
        env |= {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": f"{cache}/triton"}
    return subprocess.Popen([*command, "--rows", *rows], stdout=subprocess.PIPE, text=True, env=env)


def rounds_of_workers(options: argparse.Namespace) -> list[list[Sequence[str]]]:
    """The rows of each of a recipe's processes. The processes of one round run side by side."""
    card = [["card"]] * ("SPLIT_CARD" in os.environ)
    if options.compile:
        return [[*([row] for row in options.rows), *card], [["cached"]] * ("fxdp" in options.rows)]
    return [[options.rows, *card]]


def collect(worker: subprocess.Popen) -> dict[str, Any]:
    """What a worker has measured; no rows if it failed, which it has reported itself, or did not end."""
    try:
        printed = worker.communicate(timeout=WORKER_LIMIT_S)[0]
    except subprocess.TimeoutExpired:
        worker.kill()
        return {"rows": {}}
    return {"rows": {}} if worker.returncode else json.loads(printed.splitlines()[-1])


def run_all(options: argparse.Namespace) -> dict[str, Any]:
    results: dict[str, Any] = {"versions": versions(), "devices": options.devices, "recipes": {}}
    results |= {"split_card": os.environ.get("SPLIT_CARD_MODE"), "compile": options.compile}
    for first in range(0, len(options.recipes), options.at_once):
        with tempfile.TemporaryDirectory() as folder:
            names = options.recipes[first : first + options.at_once]
            for jobs in rounds_of_workers(options):
                for name, worker in [(n, start_worker(n, rows, options, folder)) for n in names for rows in jobs]:
                    results["recipes"].setdefault(name, {}).update((found := collect(worker)).pop("rows"))
                    results |= found
                    if options.json:  # at once, so that a run that is cut short leaves what it has
                        options.json.write_text(json.dumps(results, indent=2) + "\n")
    return results


def main(arguments: Sequence[str] | None = None) -> int:
    names = list(recipes())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"of {', '.join(names)}; default: all")
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, "card", "cached"])
    parser.add_argument("--compile", action="store_true", help="time compile=True beside a floor under compiled DDP")
    parser.add_argument("--devices", type=int, help="how many (default: all GPUs, or two with --cpu)")
    parser.add_argument("--at-once", type=int, default=5, help="how many recipes warm up side by side (default: 5)")
    parser.add_argument("--cpu", action="store_true", help="try tiny models on virtual devices")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    parser.add_argument("--lock", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.lock:
        work(options)
        return 0
    if unknown := set(options.recipes) - set(names):
        parser.error(f"there is no recipe {', '.join(sorted(unknown))}. Choose from {', '.join(names)}")
    if not options.cpu and torch.cuda.device_count() < max(options.devices or 2, 2):
        parser.error("there are too few GPUs. Run it on a split card, or pass --cpu")
    options.recipes = options.recipes or (COMPILED_RECIPES if options.compile else names)
    options.rows = options.rows or (COMPILED_ROWS if options.compile else ROWS)
    options.devices = options.devices or (2 if options.cpu else torch.cuda.device_count())
    results = run_all(options)
    print(table(results))
    return int("fxdp" in options.rows and any("ms" not in rows.get("fxdp", {}) for rows in results["recipes"].values()))


if __name__ == "__main__":
    sys.exit(main())
