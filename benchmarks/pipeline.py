"""Times a Llama of 1.4 billion parameters under a device map, as the plain model and as a pipeline.

A step is forward, backward, clipping and fused AdamW in bf16, on 16 rows of 1,024 tokens. A case is named as in
`full-4`, `lora-2` or `lora-4-eager`: what is trained, on how many devices, and whether CUDA graphs are turned off. LoRA
comes with dropout and checkpointing. Each case has a process of its own. They trace side by side, and then take turns.
"""

import argparse
import fcntl
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import IO, Any

import accelerate
import torch
import transformers as hf
from tabulate import tabulate

import fxdp
from benchmarks.machine import Machine, open_machine, versions
from benchmarks.recipes import with_lora
from benchmarks.scripts import total_ms

CASES = ["full-4", "lora-4", "full-2", "lora-2", "full-4-eager", "lora-4-eager"]
WARM_UP_STEPS, RUNS, STEPS_PER_RUN = 4, 3, 2


def llama_under_a_map(machine: Machine, is_tiny: bool) -> Any:
    """The layers are divided so that the devices have about equal work. The head counts as the layers it outweighs."""
    width, depth, vocabulary = (16, 4, 32) if is_tiny else (2048, 19, 32000)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": max(width // 128, 2)}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=depth, vocab_size=vocabulary)
    torch.manual_seed(0)
    with torch.device("cpu") if is_tiny else machine.first:
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32 if is_tiny else torch.bfloat16)
    each = (depth + vocabulary / (16 * width)) / len(machine.devices)
    places = {"model.embed_tokens": 0, "model.rotary_emb": -1, "model.norm": -1, "lm_head": -1}
    places |= {f"model.layers.{number}": int((number + 0.5) / each) for number in range(depth)}
    return accelerate.dispatch_model(model, {name: str(machine.devices[at]) for name, at in places.items()})


def measure(step: Callable[[], float], warm_up_steps: int, machine: Machine) -> dict[str, float]:
    gpus = [device for device in machine.devices if device.type == "cuda"]
    machine.empty_cache()
    machine.reset_peak_memory()
    warm_up_s = total_ms(step, warm_up_steps, machine) / 1e3
    ms = statistics.median(total_ms(step, STEPS_PER_RUN, machine) for _ in range(RUNS)) / STEPS_PER_RUN
    peak = max(map(torch.cuda.max_memory_reserved, gpus), default=0)
    return {"warm_up_s": warm_up_s, "ms": ms, "peak_gb": peak / 1e9, "loss": float(step())}


def run_case(name: str, is_tiny: bool, lock: IO) -> dict[str, Any]:
    trained, count, *is_eager = name.split("-")
    with open_machine(int(count), cpu=is_tiny) as machine:
        model = llama_under_a_map(machine, is_tiny)
        tokens = torch.randint(model.config.vocab_size, (16, 4 if is_tiny else 1024)).to(machine.first)
        model = with_lora(model) if trained == "lora" else model
        weights = [weight for weight in model.train().parameters() if weight.requires_grad]
        # The rate is zero, so that both rows end with the same loss.
        optimizer = torch.optim.AdamW(weights, 0.0, fused=not is_tiny)
        batch = {"input_ids": tokens, "labels": tokens}

        def step(net: Any) -> Any:
            (loss := net(**batch).loss).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        start = time.perf_counter()
        net = fxdp.parallelize(model, machine.devices, example_inputs=batch, cuda_graphs=not is_eager)
        trace_s = time.perf_counter() - start
        machine.empty_cache()
        fcntl.flock(lock, fcntl.LOCK_EX)
        found: dict[str, Any] = measure(partial(step, net), WARM_UP_STEPS, machine)
        found["warm_up_s"] += trace_s
        report = fxdp.report(net)
        found |= {"form": report.form, "replays": report.graph_replays, "traces": report.traces}
        found["rows"] = [row[1:] for row in report.rows if row[0] == "pipeline"]
        del net
        return {"hardware": machine.hardware()[0], "fxdp": found, "plain": measure(partial(step, model), 1, machine)}


def table(cases: dict[str, Any]) -> str:
    def row(name: str, ours: dict[str, Any], plain: dict[str, Any]) -> list[Any]:
        memory = ours["peak_gb"] / plain["peak_gb"] if plain["peak_gb"] else None
        return [name, ours["form"], plain["ms"], ours["ms"], ours["ms"] / plain["ms"], memory, ours["warm_up_s"]]

    headers = ["case", "form", "plain, ms", "fxdp, ms", "fxdp / plain", "memory / plain", "warm-up, s"]
    rows = [row(name, found["fxdp"], found["plain"]) for name, found in cases.items()]
    return tabulate(rows, headers, "github", floatfmt=["", "", ".0f", ".0f", ".2f", ".2f", ".0f"], missingval="-")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=CASES, help=f"default: {' '.join(CASES)}")
    parser.add_argument("--cpu", action="store_true", help="try a tiny model on virtual devices")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    parser.add_argument("--lock", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.lock:
        lock = options.lock.open("w")  # stays open, so that the next case begins only once this one's memory is free
        print(json.dumps(run_case(options.cases[0], options.cpu, lock)), flush=True)
        return 0
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(options.cases)) as threads:
        command = [sys.executable, "-m", __spec__.name, f"--lock={folder}/lock", *["--cpu"] * options.cpu]
        start = partial(subprocess.run, stdout=subprocess.PIPE)
        workers = {threads.submit(start, [*command, name]): name for name in options.cases}
        found, cases = dict[str, Any](), dict[str, Any]()
        for worker in as_completed(workers):
            if not worker.result().returncode:
                found[workers[worker]] = json.loads(worker.result().stdout.splitlines()[-1])
            cases = {name: found[name] for name in options.cases if name in found}
            if options.json:  # at once, so that a run that is cut short leaves what it has
                options.json.write_text(json.dumps({"versions": versions(), "cases": cases}, indent=2) + "\n")
    print(table(cases))
    return int(len(cases) < len(workers))


if __name__ == "__main__":
    sys.exit(main())
