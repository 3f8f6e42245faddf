"""What islands cost where nothing is worth spreading: a hand-written recurrent cell in a loop, beside one device."""

import copy
import statistics
import time
import warnings

import torch
from torch import Tensor, nn

import fxdp

STEPS, ROWS, WIDTH = 100, 64, 256


class Cell(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.from_input, self.from_state = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, 4 * WIDTH)

    def forward(self, x: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        enter, keep, new, leave = (self.from_input(x) + self.from_state(hidden)).chunk(4, 1)
        cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
        return leave.sigmoid() * cell.tanh(), cell


class Loop(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = Cell()

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        hidden = cell = x.new_zeros(len(x), WIDTH)
        for step in range(int(lengths.max())):  # which ends a capture
            hidden, cell = self.cell(x[:, step], hidden, cell)
        return hidden


def main() -> None:
    warnings.simplefilter("ignore", fxdp.FxdpWarning)
    model = Loop().cuda()
    subjects = {"one device": copy.deepcopy(model), "fxdp": fxdp.parallelize(model)}
    x, lengths = torch.randn(ROWS, STEPS, WIDTH, device=0), torch.full((ROWS,), STEPS, device=0)
    times: dict[str, list[float]] = {name: [] for name in subjects}
    for _ in range(30):
        for name, subject in subjects.items():
            start = time.perf_counter()
            subject(x, lengths).sum().backward()
            torch.cuda.synchronize()
            times[name].append(1e3 * (time.perf_counter() - start))
    print(", ".join(f"{name}: {statistics.median(found):.1f} ms" for name, found in times.items()))


if __name__ == "__main__":
    main()
