"""The price of whole-batch BatchNorm: a training step with the default, beside one with sync_batchnorm=False.

It uses all visible GPUs, 128 rows and bf16 autocast. Each row has a process of its own, so that its first steps are
cold. The processes warm up side by side and are timed in turns.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

import fxdp

ROWS = 128


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512), classes: int = 10) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self._block, (3, *widths), widths))
        self.up = nn.ModuleList(
            self._block(wide + narrow, narrow) for wide, narrow in zip(widths[:0:-1], widths[-2::-1], strict=True)
        )
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _block(given: int, width: int) -> nn.Module:
        halves = [
            (nn.Conv2d(n, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True))
            for n in (given, width)
        ]
        return nn.Sequential(*halves[0], *halves[1])

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skip], 1))
        return self.head(x)


# By name: the model, the side of its images, and the shape of one sample's labels.
MODELS = {
    "resnet50": (torchvision.models.resnet50, 224, ()),
    "mobilenet-v3": (torchvision.models.mobilenet_v3_large, 224, ()),
    "unet": (UNet, 128, (128, 128)),
}


def measure(name: str, is_synced: bool, all_ready: Any, turn: Any) -> dict[str, float]:
    build, side, labels = MODELS[name]
    devices = range(torch.cuda.device_count())
    x, y = torch.randn(ROWS, 3, side, side, device=0), torch.randint(10, (ROWS, *labels), device=0)
    net = fxdp.parallelize(build(), sync_batchnorm=is_synced)
    optimizer = torch.optim.SGD(net.parameters(), 1e-4, momentum=0.9)

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = F.cross_entropy(net(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        for device in devices:
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    try:
        first_steps = seconds(3)
    finally:
        all_ready.wait()
    with turn:
        step = statistics.median(seconds(5) / 5 for _ in range(5))
    memory = max(map(torch.cuda.max_memory_reserved, devices))
    return {
        "step_ms": 1e3 * step,
        "memory_gb": memory / 1e9,
        "first_steps_s": first_steps,
        "replays": fxdp.report(net).graph_replays,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; default: all")
    rows = [(name, is_synced) for name in parser.parse_args().models or MODELS for is_synced in (False, True)]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(len(rows)) as pool:
        shared = manager.Barrier(len(rows)), manager.Lock()
        found = pool.starmap(measure, [(*row, *shared) for row in rows], chunksize=1)
    for (name, _), apart, whole in zip(rows[::2], found[::2], found[1::2], strict=True):
        figures = {key: [round(apart[key], 2), round(whole[key], 2)] for key in whole}
        print(json.dumps({"model": name, "devices": torch.cuda.device_count(), **figures}))


if __name__ == "__main__":
    main()
