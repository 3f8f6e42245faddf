"""A model with several inputs, and one with no tensor input.

Stock DataParallel cuts up every tensor, whether or not it holds the batch, and runs a call with no tensor once per
device. Neither raises an error: the results just have the wrong shape.
"""

import torch
from torch import Tensor, nn

WIDTH = 8


class Matcher(nn.Module):
    """Scores each padded sentence against a set of prototypes that the whole batch shares."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(50, WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens: Tensor, mask: Tensor, prototypes: Tensor, temperature: float) -> Tensor:
        sentences = (self.embedding(tokens) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.project(sentences) @ prototypes.t() / temperature


class Painter(nn.Module):
    """Paints a square picture from its pixels' coordinates, given nothing but its size."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(2, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, size: int = 6) -> Tensor:
        axis = torch.linspace(-1, 1, size, device=self.first.weight.device)
        coordinates = torch.stack(torch.meshgrid(axis, axis, indexing="ij"), dim=-1)
        return self.last(self.first(coordinates).tanh())


generator = torch.Generator().manual_seed(0)
example_inputs = (
    torch.randint(50, (7, 5), generator=generator),
    torch.arange(5) < torch.randint(1, 6, (7, 1), generator=generator),
    torch.randn(4, WIDTH, generator=generator),
    2.0,
)
model = Matcher()  # the one that `python -m fxdp report` takes, unless told several_inputs.py:Painter

if __name__ == "__main__":
    from comparison import compare, two_devices

    with two_devices() as devices:
        compare(Matcher, example_inputs, devices)
        compare(Painter, (6,), devices)
