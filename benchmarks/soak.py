"""Train for many steps, with changing shapes and switches between training and evaluation, and watch what grows.

It fails if memory, threads or traces still grow in the last quarter, or if deleting the net does not free them.
Two replicas run on the GPUs where there are any, else on the CPU. Without two GPUs, a pipeline has virtual devices.
"""

import argparse
import gc
import random
import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn

import fxdp
from fxdp.runtime.cuda_graphs import workspace

WORDS, WIDTH = 200, 32
FORMS = ("graph", "eager", "pipeline")
ROWS, LENGTHS = (16, 16, 16, 9, 5), range(4, 40)
EVALUATION_EVERY, EVALUATION_STEPS = 100, 10
SLACK_MIB = 16  # allocators round up, and keep some of what they are given back


class Usage(NamedTuple):
    host_mib: float
    device_mib: float
    threads: int
    traces: int
    graph_mib: float


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(WORDS, WIDTH), nn.BatchNorm1d(WIDTH)
        self.mix, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WORDS)
        self.calls = 0

    def forward(self, words: Tensor) -> Tensor:
        self.calls += 1
        x = self.norm(self.embed(words).transpose(1, 2)).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(*self.mix(x)[:, None].chunk(3, -1))[:, 0]
        return self.head(F.dropout(x, 0.1, self.training)).transpose(1, 2)


def usage(net: nn.Module | None) -> Usage:
    gc.collect()
    host_kib = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmRSS" in line).split()[1]
    reserved = sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
    report = None if net is None else fxdp.report(net)
    counts = (report.traces, report.graph_bytes / 2**20) if report else (0, 0)
    return Usage(int(host_kib) / 2**10, reserved / 2**20, threading.active_count(), *counts)


def soak(devices: Sequence[torch.device], capture: str, steps: int) -> dict[str, Usage]:
    torch.manual_seed(0)
    generator, model = random.Random(0), Tagger()
    options = {"pipeline": True, "microbatches": 3} if capture == "pipeline" else {"capture": capture}
    net = fxdp.parallelize(model, devices, criterion=nn.CrossEntropyLoss(), **options)
    optimizer, samples = torch.optim.Adam(model.parameters(), 1e-3), {}
    for step in range(1, steps + 1):
        net.train(step % EVALUATION_EVERY >= EVALUATION_STEPS)
        words = torch.randint(WORDS, (generator.choice(ROWS), generator.choice(LENGTHS)), device=devices[0])
        with torch.set_grad_enabled(net.training):
            loss = net(words, target=words)
        if net.training:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if step % max(steps // 8, 1) == 0:
            samples[f"step {step}"] = usage(net)
    report = fxdp.report(net)
    print(f"capture={capture}: last loss {loss.item():.4f}, {model.calls} calls, {report.graph_replays} replays")
    print(f"Its calls by form: {dict(report.calls)}")
    return samples


def growth(before: Usage, after: Usage, fields: Sequence[str]) -> list[str]:
    changes = {field: getattr(after, field) - getattr(before, field) for field in fields}
    return [f"{field} by {change:g}" for field, change in changes.items() if change > SLACK_MIB * ("mib" in field)]


def after_deletion() -> Usage:
    """The usage with no net alive, without the workspaces that cuBLAS keeps for each stream that it has seen."""
    gc.collect()
    if not torch.cuda.is_initialized():
        return usage(None)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    pinned = {pool.id for pool in workspace.POOLS.values()}
    held = sum(part["total_size"] for part in torch.cuda.memory_snapshot() if part["segment_pool_id"] not in pinned)
    return usage(None)._replace(device_mib=held / 2**20)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="default: 10000")
    parser.add_argument("--capture", nargs="+", choices=FORMS, default=FORMS)
    options = parser.parse_args(argv)
    if options.steps < 8:
        parser.error("--steps must be at least 8")
    count = torch.cuda.device_count()
    devices = [torch.device("cuda", index % count) if count else torch.device("cpu") for index in range(2)]
    faults = []
    for capture in options.capture:
        start = after_deletion()
        with fxdp.virtual_devices(2) if capture == "pipeline" and count < 2 else nullcontext(devices) as used:
            samples = soak(used, capture, options.steps)
        *_, earlier, _, last = samples.values()
        samples["deleted"] = after_deletion()
        print(tabulate([[name, *sample] for name, sample in samples.items()], ["", *Usage._fields], floatfmt=".1f"))
        faults += [f"{capture}: the last quarter grew {text}" for text in growth(earlier, last, Usage._fields)]
        left = growth(start, samples["deleted"], ["device_mib", "threads"])
        faults += [f"{capture}: the deleted net left {text}" for text in left]
    print("\n".join(faults) or "Everything levelled off, and deleting the net freed it.")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
