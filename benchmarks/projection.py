"""A projection, not a measurement: the training step with one GPU per replica, joined by NVLink or PCIe.

Measured: each row's host time, one replica's kernel time (the row "kernels"), and bytes.
Assumed: the links' bandwidths, and that

- a step takes as long as the slower of its host and its GPUs, and backward is two thirds of the kernel time;
- host time is what it was with the replicas on one GPU. That may overstate stock's, whose backward would have one
  thread per GPU;
- links have no latency and do not contend, and transfers do not slow kernels;
- fxdp sends weights along a chain, bucket by bucket, during forward, and sums gradients back along it during
  backward, so each link carries the parameters once each way;
- stock does the same with no overlap, and also gathers the outputs and scatters their gradients;
- DDP runs eagerly, one process per GPU, with a ring all-reduce during backward.
"""

import argparse
from dataclasses import dataclass

from tabulate import tabulate

from benchmarks.results import CellResults, Results, figure

FORWARD_SHARE = 1 / 3
FXDP_BUCKET_BYTES = 64 * 2**20
DDP_BUCKET_BYTES = 25 * 2**20
BANDWIDTHS = {"NVLink": 300.0, "PCIe": 25.0}  # GB/s each way: below the peaks of NVLink 4 (450) and PCIe 4 x16 (32)


@dataclass(frozen=True)
class Costs:
    """Milliseconds of one replica's kernels, and of moving each thing over one link."""

    gpus: int
    kernels: float
    parameters: float
    shard_input: float
    shard_output: float
    fxdp_bucket: float
    ddp_bucket: float


def costs(cell: CellResults, kernel_ms: float, gigabytes_per_second: float) -> Costs:
    parameters = cell["parameter_bytes"]
    moved = [parameters, cell["input_bytes_per_replica"], cell["output_bytes_per_replica"]]
    moved += [min(parameters, FXDP_BUCKET_BYTES), min(parameters, DDP_BUCKET_BYTES)]
    return Costs(cell["replicas"], kernel_ms, *(size / (1e6 * gigabytes_per_second) for size in moved))


def fxdp_gpu_ms(cost: Costs) -> float:
    hops = cost.gpus - 1
    one_bucket = hops * cost.fxdp_bucket  # nothing hides the first bucket out, or the last one back
    all_buckets = cost.parameters + (hops - 1) * cost.fxdp_bucket
    passes = [share * cost.kernels for share in (FORWARD_SHARE, 1 - FORWARD_SHARE)]
    return hops * cost.shard_input + sum(max(kernels + one_bucket, all_buckets) for kernels in passes)


def stock_gpu_ms(cost: Costs) -> float:
    return cost.kernels + 2 * cost.parameters + (cost.gpus - 1) * (cost.shard_input + 2 * cost.shard_output)


def ddp_gpu_ms(cost: Costs) -> float:
    ring = 2 * (cost.gpus - 1) / cost.gpus
    backward = (1 - FORWARD_SHARE) * cost.kernels
    return FORWARD_SHARE * cost.kernels + max(backward + ring * cost.ddp_bucket, ring * cost.parameters)


# Each column: the row that gives its host time, and its time on the GPUs.
COLUMNS = {
    "fxdp": ("fxdp", fxdp_gpu_ms),
    "stock": ("stock", stock_gpu_ms),
    "stock-threads": ("stock-threads", stock_gpu_ms),
    "eager DDP": ("shard", ddp_gpu_ms),
}


def project(cell: CellResults, cost: Costs) -> dict[str, float | None]:
    steps: dict[str, float | None] = {}
    for name, (row, gpu_ms) in COLUMNS.items():
        host_ms = figure(cell, row, "host_ms")
        steps[name] = None if host_ms is None else max(host_ms, gpu_ms(cost))
    return steps


def render(results: Results, bandwidths: dict[str, float]) -> str:
    """The projection as a table; empty if no model has the row "kernels"."""
    kernel_ms = {cell["model"]: figure(cell, "kernels") for cell in results["cells"] if figure(cell, "kernels")}
    lines = []
    for cell in results["cells"]:
        if cell["model"] in kernel_ms and cell["replicas"] > 1:
            for link, bandwidth in bandwidths.items():
                steps = project(cell, costs(cell, kernel_ms[cell["model"]], bandwidth))
                lines.append([cell["model"], cell["replicas"], link, *steps.values()])
    if not lines:
        return ""
    assumed = " and ".join(f"{link} at {bandwidth:g} GB/s" for link, bandwidth in bandwidths.items())
    return (
        "A projection, not a measurement: milliseconds per training step with one GPU per replica, from measured host "
        f"time, kernel time and bytes. It assumes {assumed} each way; `benchmarks/projection.py` lists its other "
        "assumptions.\n\n"
    ) + tabulate(lines, ["model", "GPUs", "link", *COLUMNS], tablefmt="github", floatfmt=".1f", missingval="-")


def add_options(parser: argparse.ArgumentParser) -> None:
    for link, default in BANDWIDTHS.items():
        text = f"the bandwidth each way that the projection assumes; default: {default:g}"
        parser.add_argument(f"--{link.lower()}", type=bandwidth, default=default, metavar="GB/S", help=text)


def bandwidth(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"a bandwidth must be above 0, got {text}")
    return float(text)


def chosen_bandwidths(options: argparse.Namespace) -> dict[str, float]:
    return {link: getattr(options, link.lower()) for link in BANDWIDTHS}
